"""Listeners: code that follows a fit from the caller's process."""

from paralleltrain.listeners.base import Event, Listener
from paralleltrain.listeners.logs import PerformanceListener, ScoreIterationListener

__all__ = ["Event", "Listener", "PerformanceListener", "ScoreIterationListener"]

"""Serve a model to many threads of one process."""

from paralleltrain.inference.builder import InferenceMode
from paralleltrain.inference.server import ParallelInference

__all__ = ["InferenceMode", "ParallelInference"]

"""Optimizers for embedding tables. They are ordinary torch optimizers, and need no wrapper."""

from paralleltrain.optim.optimizers import FTRL, LazyAdam

__all__ = ["FTRL", "LazyAdam"]

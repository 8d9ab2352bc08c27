"""Serve a model to many threads of one process."""

from paralleltrain.inference.server import InferenceMode, ParallelInference

__all__ = ["InferenceMode", "ParallelInference"]

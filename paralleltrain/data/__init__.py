"""Getting batches to a fit: prefetching, folders of ready-made minibatches, and IDX files."""

from paralleltrain.data.folders import ExistingMiniBatchDataSetIterator, save_minibatches
from paralleltrain.data.idx import read_idx
from paralleltrain.data.prefetching import AsyncDataSetIterator

__all__ = [
    "AsyncDataSetIterator",
    "ExistingMiniBatchDataSetIterator",
    "read_idx",
    "save_minibatches",
]

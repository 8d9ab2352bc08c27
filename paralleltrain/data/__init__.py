"""Getting batches to a fit: prefetching, minibatch folders, IDX files and a sampler."""

from paralleltrain.data.factory import FactoryDataset
from paralleltrain.data.folders import ExistingMiniBatchDataSetIterator, save_minibatches
from paralleltrain.data.idx import read_idx
from paralleltrain.data.prefetching import AsyncDataSetIterator
from paralleltrain.data.sampling import FrameBalancedSampler

__all__ = [
    "AsyncDataSetIterator",
    "ExistingMiniBatchDataSetIterator",
    "FactoryDataset",
    "FrameBalancedSampler",
    "read_idx",
    "save_minibatches",
]

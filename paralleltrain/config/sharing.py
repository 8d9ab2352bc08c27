"""Whether the synchronous mode's workers can share the weights, or share out their step."""

import itertools
from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.config.placement import Placement
from paralleltrain.embeddings.ids import tables_in
from paralleltrain.job.job import Job
from paralleltrain.optim.elementwise import is_elementwise
from paralleltrain.optim.groups import parameters_in
from paralleltrain.serialization.tensors import dense_strides, is_dense
from paralleltrain.sync.stepping.slices import settings_row


def can_share_weights(job: Job, optimizers: Sequence[Optimizer], placement: Placement) -> bool:
    """That takes one host's CPUs, the built-in step, and an update that our kernels know."""
    is_local = placement.shared_memory and placement.listening is None
    if not is_local or set(placement.devices) != {"cpu"}:
        return False
    if job.train_step or job.scaler or tables_in(job.named_roots()):
        return False
    trained = [each for each in parameters_in(*optimizers) if each.requires_grad]
    return (
        all(settings_row(each, group) for each in optimizers for group in each.param_groups)
        and {each.dtype for each in trained} in ({torch.float32}, {torch.float64})
        and len(set(map(id, trained))) == len(trained)
        and all(type(each) is nn.Parameter and each.is_cpu and each.numel() for each in trained)
    )


def can_shard_optimizers(job: Job, optimizers: Sequence[Optimizer]) -> bool:
    """On devices. That takes the built-in step, and weights that can be cut anywhere."""
    if job.train_step or tables_in(job.named_roots()) or not all(map(is_elementwise, optimizers)):
        return False
    trained = [each for each in parameters_in(*optimizers) if each.requires_grad]
    if not (trained and all(map(_can_be_cut, trained))):
        return False
    extents = sorted((each.data_ptr(), each.data_ptr() + each.nbytes) for each in trained)
    return all(first[1] <= second[0] for first, second in itertools.pairwise(extents))


def _can_be_cut(weight: torch.Tensor) -> bool:
    is_plain = type(weight) is nn.Parameter and is_dense(weight) and weight.is_floating_point()
    return is_plain and weight.numel() > 0 and weight.stride() == dense_strides(weight)

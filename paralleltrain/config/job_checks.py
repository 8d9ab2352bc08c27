"""The checks that a job can be trained."""

from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.config.placement import Placement
from paralleltrain.config.sharing import can_share_weights
from paralleltrain.embeddings.ids import tables_in
from paralleltrain.errors import NotEnoughMemoryError
from paralleltrain.job.job import Job
from paralleltrain.optim.groups import optimizers_in, parameters_in
from paralleltrain.serialization import pickling
from paralleltrain.serialization.tensors import count_not_finite, is_dense
from paralleltrain.system.resources import require_memory

# What a worker holds after importing torch and taking a step, less the code that workers share.
_PROCESS_BYTES = 200_000_000


def check_model(job: Job) -> None:
    for root in job.modules():
        checks.has_values(root)
        for name, tensor in (*root.named_parameters(), *root.named_buffers()):
            if tensor.requires_grad and not is_dense(tensor):
                raise ValueError(f"{name} is not a dense tensor. Make it dense, or freeze it.")
            if tensor.requires_grad and tensor.dtype is torch.float16 and job.scaler is not None:
                raise ValueError(
                    f"{name} is float16, in which a scaled gradient cannot be unscaled. Keep "
                    "trained weights in float32: precision('fp16') casts them as it computes."
                )


def check_optimizers(job: Job, optimizer: Any) -> None:
    """The job takes in what they train outside the model."""
    job.adopt(parameters_in(*optimizers_in(optimizer)))
    for each in optimizers_in(optimizer):
        if isinstance(each, torch.optim.LBFGS) and not job.is_exact:
            raise ValueError(
                "LBFGS keeps a history of one replica's own steps, which averaging makes wrong. "
                "Use the default training mode, or another optimizer."
            )
        if isinstance(each, torch.optim.LBFGS) and job.scaler is not None:
            raise ValueError("LBFGS cannot scale its loss, as 'fp16' needs. Use precision('bf16').")
        if isinstance(each, torch.optim.LBFGS) and job.train_step and job.batches_per_step > 1:
            raise ValueError(
                "LBFGS evaluates a step's batches many times, which a train_step cannot do under "
                "accumulate, as it gets one batch at a time. Use loss(f), or leave accumulate out."
            )
        held = parameters_in(each)
        if foreign := len(job.lacks(held)):
            raise ValueError(
                f"{foreign} of the {len(held)} parameters in the {type(each).__name__} optimizer "
                "do not belong to the model, and neither the loss nor a step refers to them. "
                "Create the optimizer from this model's parameters(), after any change to its "
                "layers. If you have replaced a layer since build(), remove its old parameters "
                "from the optimizer's param_groups, or build another wrapper."
            )


def check_own_step(job: Job) -> None:
    """Refuse what a train_step, which calls backward itself, would leave undone."""
    if job.train_step is None:
        return
    if job.precision == "fp16" and not pickling.contents_of(job, strict=False).scalers:
        raise ValueError(
            "precision('fp16') needs loss scaling, and a train_step calls backward itself. Use a "
            "torch.amp.GradScaler in it, or precision('bf16'), which needs none."
        )


def check_finite(job: Job, optimizer: Any) -> None:
    """Sync rules subtract weights from weights, which only works for finite ones."""
    names, placed = job.parameter_names(), set(map(id, job.placed_tables().values()))
    for each in optimizers_in(optimizer):
        held = parameters_in(each)
        for parameter in (p for p in held if not nn.parameter.is_lazy(p) and id(p) not in placed):
            if parameter.requires_grad and count_not_finite(parameter):
                raise ValueError(
                    f"{names[id(parameter)]} holds values that are not finite, which only plain "
                    "averaging can train. Use large finite ones, or freeze it."
                )


def check_devices(job: Job, placement: Placement) -> None:
    if job.is_exact and len({torch.device(each).type for each in placement.devices}) > 1:
        raise ValueError(
            f"The devices {sorted(set(placement.devices))} are of different kinds. The synchronous "
            "mode gives each an equal part of a batch, so the slowest would set the pace. Name one "
            "kind, or let them average, with averaging_frequency(n)."
        )


def lacks_memory(job: Job, optimizer: Any, placement: Placement) -> bool:
    try:
        check_memory(job, optimizer, placement)
    except NotEnoughMemoryError:
        return True
    return False


def check_memory(job: Job, optimizer: Any, placement: Placement, rule_copies: int = 0) -> None:
    """Refuse a job that would certainly get a worker killed for lack of memory.

    Args:
        rule_copies: The copies of the weights that a sync rule keeps for each worker.
    """
    placed = set(map(id, job.placed_tables().values()))
    workers, cpu_workers = placement.workers, placement.devices.count("cpu")

    def size(tensor: torch.Tensor) -> int:
        has_size = (
            is_dense(tensor) and not nn.parameter.is_lazy(tensor) and id(tensor) not in placed
        )
        return tensor.numel() * tensor.element_size() if has_size else 0

    parameters = job.parameters()
    trained = sum(size(parameter) for parameter in parameters if parameter.requires_grad)
    moments = sum(
        size(parameter) * (2 if "betas" in group else bool(group.get("momentum")))
        for each in optimizers_in(optimizer)
        for group in each.param_groups
        for parameter in group["params"]
        if parameter.requires_grad
    )
    shipped = sum(map(size, (*parameters, *job.model.buffers())))
    replicas = 0 if placement.flat_buffers_on_device else workers
    # The host's replicas, two staged copies, the driver's moments, and CPU workers' gradients.
    tables = {n: each for n, each in tables_in(job.named_roots()).items() if size(each)}
    dense = trained - sum(size(each) for each in tables.values() if each.requires_grad)
    state = (trained + moments) * (replicas + 2) + moments + dense * cpu_workers
    state += (replicas + 2 * workers) * rule_copies * dense  # The worker's own, and two staged.
    if job.is_exact and can_share_weights(job, optimizers_in(optimizer), placement):
        state = moments + trained * workers
    needed, purpose = (
        shipped + state + workers * _PROCESS_BYTES,
        f"Training this model on {workers} worker(s)" if workers else "Holding this model's state",
    )
    if 2 * sum(map(size, tables.values())) <= shipped:
        return require_memory(needed, purpose)
    name, largest = max(tables.items(), key=lambda each: size(each[1]))
    require_memory(
        needed,
        f"{purpose}, each with a replica of {name} ({len(largest):,} x {largest.shape[1]:,}),",
        "Keep one copy of it, with table_placement(embeddings.HostDeviceMix()).",
    )

"""The driver's tables as a placement sees them, and the checks that they can be placed."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.config.placement import Placement
from paralleltrain.embeddings import ids
from paralleltrain.embeddings.access import SHORTAGE_ADVICE, Spec, sizes_in_words
from paralleltrain.embeddings.on_disk import is_on_disk
from paralleltrain.embeddings.placements import ParameterServer
from paralleltrain.job.job import Job
from paralleltrain.optim.updates import ROW_UPDATES, update_name
from paralleltrain.system.resources import require_memory


class Table(NamedTuple):
    spec: Spec
    weight: nn.Parameter
    optimizer: Optimizer | None
    #: What each part of the optimizer's state begins as.
    initial: dict[str, float]

    def parts(self, make: Callable[[torch.Tensor, float], torch.Tensor]) -> list[torch.Tensor]:
        """The weights and the optimizer's state, which `make(weight, value)` adds if it is new."""
        if self.optimizer is None or not self.initial:
            return [self.weight]
        state = self.optimizer.state[self.weight]
        state.setdefault("step", torch.tensor(0.0) if self.spec.update == "Adagrad" else 0)
        for name, value in self.initial.items():
            if name not in state:
                state[name] = make(self.weight, value)
            if (state[name].shape, state[name].dtype) != (self.weight.shape, self.weight.dtype):
                raise ValueError(
                    f"The table {self.spec.name} no longer has the shape and dtype of its "
                    f"optimizer's {name}. Make a new optimizer, or clear that one's state."
                )
        return [self.weight, *(state[name] for name in self.initial)]


def tables_of(job: Job, optimizers: Sequence[Optimizer]) -> list[Table]:
    """Raises ValueError for one that cannot be placed."""
    tables = []
    for name, weight in job.placed_tables().items():
        _check_weight(name, weight, job)
        holders = ids.groups_holding(weight, optimizers) if weight.requires_grad else []
        if len(holders) > 1:
            raise ValueError(f"The table {name} is in {len(holders)} optimizers. Put it in one.")
        optimizer, group = holders[0] if holders else (None, {})
        update = None if optimizer is None else _checked_update(name, optimizer, group)
        initial = ROW_UPDATES[update].initial_values(group) if update else {}
        spec = Spec(name, weight.shape[0], weight.shape[1], weight.dtype, update)
        tables.append(Table(spec, weight, optimizer, initial))
    return tables


def check_tables(job: Job, optimizers: Sequence[Optimizer], where: Placement) -> None:
    """Refuse table settings that would have no effect, and tables that will not fit."""
    placement, roots = job.table_placement, job.named_roots()
    if job.row_averaging != "all" and placement is not None:
        raise ValueError(
            "row_averaging is for replicated tables, and a table_placement merges gradients "
            "instead. Leave one of them out."
        )
    if job.row_averaging != "all" and not ids.followed_tables(roots, optimizers):
        raise ValueError(
            "row_averaging needs an nn.Embedding or nn.EmbeddingBag with sparse=True, tied to no "
            f"other layer, and trained by one of {', '.join(ROW_UPDATES)}. The model has none."
        )
    if placement is not None and job.is_exact:
        raise ValueError(
            "A table_placement updates rows once a round, by each worker's own gradients, which "
            "SYNCHRONOUS cannot follow. Use TrainingMode.AVERAGING, or add full_batch(False)."
        )
    if placement is None:
        return
    if where.is_headless:
        raise ValueError(
            "table_placement needs a worker beside the driver, as a round that is lost on other "
            "hosts could not be undone in the table. Leave it out, or local_workers=False. On Ray, "
            "run the script on a GPU, as `ray job submit --entrypoint-num-gpus 1` does."
        )
    if not (tables := tables_of(job, optimizers)):
        raise ValueError(
            "table_placement has no table to place. Give sparse=True to each nn.Embedding or "
            "nn.EmbeddingBag that it is meant for."
        )
    if getattr(placement, "hosts", None) == "remote" and where.listening is None:
        raise ValueError(
            "ParameterServer(hosts='remote') needs other hosts. Add listen(...) or cluster(...), "
            "or leave hosts out."
        )
    size = sum(_new_bytes(each, placement, where.workers) for each in tables)
    require_memory(size, f"Placing {sizes_in_words([t.spec for t in tables])}", SHORTAGE_ADVICE)


def _new_bytes(table: Table, placement: Any, workers: int) -> int:
    spec = table.spec
    copies: float = spec.parts
    if isinstance(placement, ParameterServer):
        # The servers of "all" hosts check their own shares, once it is known how many there are.
        copies = spec.parts * (placement.hosts == "local")
        copies += 0 if is_on_disk(table.weight) else spec.parts - 1
    cached = min(placement.vocab_cache_size or 0, spec.rows) / spec.rows
    return int(spec.part_bytes * (copies + workers * cached * spec.parts))


def _check_weight(name: str, weight: torch.Tensor, job: Job) -> None:
    roots = job.named_roots()
    modules = [m for _, m in ids.named_modules(roots) if ids.is_table(m) and m.weight is weight]
    if weight.dtype not in (torch.float32, torch.float64):
        problem = f"it is {weight.dtype}. Keep it in float32, and set precision() for the rest"
    elif not weight.is_cpu:
        problem = f"it is on {weight.device}. Keep it on the CPU: workers move the other layers"
    elif not weight.numel():
        problem = "it is empty. Give it sparse=False"
    elif other := ids.other_use(weight, roots):
        problem = f"it is also {other}, which needs the whole of it. Give it sparse=False"
    elif any(each.max_norm is not None or each.scale_grad_by_freq for each in modules):
        problem = "it has max_norm or scale_grad_by_freq. Leave that out, or give it sparse=False"
    else:
        return
    raise ValueError(f"The table {name} cannot be placed, as {problem}.")


def _checked_update(name: str, optimizer: Optimizer, group: dict[str, Any]) -> str:
    kind = type(optimizer).__name__
    if (update := update_name(optimizer)) is None:
        raise ValueError(
            f"The table {name} cannot be placed, as {kind} does not step single rows. Give it to "
            "torch's SparseAdam, Adagrad or SGD, or to paralleltrain.optim's LazyAdam or FTRL. "
            "optimizer() takes a dict of several."
        )
    for setting in filter(group.get, ROW_UPDATES[update].refused):
        raise ValueError(
            f"The table {name} cannot be placed, as {kind}'s {setting} moves rows that no batch "
            f"has touched. Put the table in a parameter group with {setting}=0, and keep "
            "any scheduler from changing that, as by cycle_momentum=False."
        )
    return update

"""Placed tables on a worker: lookups, and the row gradients that wait for the round's end."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.compat.compiled import may_have_compiled
from paralleltrain.compat.optimizer_steps import has_pre_hooks
from paralleltrain.compat.tensor_internals import sparse_parts
from paralleltrain.embeddings import row_kernels
from paralleltrain.embeddings.access import RowStep, Spec, Store
from paralleltrain.embeddings.ids import groups_holding, is_table, named_modules
from paralleltrain.embeddings.proxy import TableProxy
from paralleltrain.embeddings.row_kernels import merged
from paralleltrain.errors import NotFiniteError
from paralleltrain.job.job import Job
from paralleltrain.metrics.accumulator import CACHE_HIT_RATE, MetricAccumulator
from paralleltrain.metrics.late import now
from paralleltrain.optim.updates import plain_settings
from paralleltrain.serialization.tensors import count_not_finite
from paralleltrain.state.model_state import Key, ModelState, staged_key
from paralleltrain.sync.group import Group
from paralleltrain.transport.collective import Collective
from paralleltrain.worker.embeddings.cache import Cache
from paralleltrain.worker.embeddings.tables import Tables


def bind_tables(
    job: Job, device: torch.device, read: Callable[[int, torch.Tensor], torch.Tensor]
) -> None:
    for number, weight in enumerate(job.placed_tables().values()):
        assert isinstance(weight, TableProxy)
        row_kernels.compile_for(weight.dtype)
        weight.bind(functools.partial(read, number), device)
    if may_have_compiled():
        for module in (each for _, each in named_modules(job.named_roots()) if is_table(each)):
            module.forward = torch.compiler.disable(module.forward)


@dataclass
class _Trained:
    spec: Spec
    key: Key
    weight: torch.Tensor
    optimizer: Optimizer
    group: dict[str, Any]
    #: The running step's ids and gradients.
    taken: list[list[torch.Tensor]] = field(default_factory=list)
    #: Those of the round's earlier steps, each with its step's weight.
    pending: list[list[Any]] = field(default_factory=list)
    #: As they were at the first of these.
    settings: dict[str, Any] | None = None


class PlacedTables(Tables):
    """A table takes one step in each round, on the weighted mean of all its steps' gradients."""

    # A table's steps can be taken back by one round only.
    needs_every_snapshot = True

    def __init__(
        self,
        job: Job,
        optimizers: Sequence[Optimizer],
        store: Store,
        collective: Collective,
        device: torch.device,
        is_first: bool,
    ) -> None:
        self._store, self._collective, self._specs = store, collective, store.access.specs
        self._cache = (
            Cache(store, collective, device, is_first) if store.access.cache_rows else None
        )
        read = self._cache.read if self._cache else lambda table, ids: store.read(table, ids)[0]
        bind_tables(job, device, read)
        self._weights = list(job.placed_tables().values())
        self._trained: dict[int, _Trained] = {}
        #: Optimizers whose hooks have yet to see the gradients of their next step.
        self._awaited: set[Optimizer] = set()
        for optimizer in optimizers:
            if has_pre_hooks(optimizer):
                self._awaited.add(optimizer)
                optimizer.register_step_pre_hook(self._after_hooks)
                optimizer.register_step_post_hook(lambda each, *_: self._awaited.add(each))
            for state in (optimizer.state.get(each, {}) for each in self._weights):
                for name in [name for name, each in state.items() if isinstance(each, TableProxy)]:
                    del state[name]

    def follow(self, state: ModelState, saved: Mapping[Key, Any]) -> None:
        for number, (spec, weight) in enumerate(zip(self._specs, self._weights, strict=True)):
            if spec.update is not None:
                key = staged_key(state, weight)
                ((optimizer, group),) = groups_holding(weight, state.optimizers)
                table = self._trained[number] = _Trained(spec, key, weight, optimizer, group)
                if kept := saved.get(key):
                    table.pending, table.settings = list(kept["steps"]), kept["settings"]

    def _after_hooks(self, optimizer: Optimizer, *_: Any) -> None:
        self._awaited.discard(optimizer)
        self.take_gradients(optimizer)

    def take_gradients(self, optimizer: Optimizer) -> None:
        """Just before it steps, which then leaves its tables out."""
        if optimizer in self._awaited:
            return
        for table in self._trained.values():
            if table.optimizer is optimizer and (gradient := table.weight.grad) is not None:
                table.weight.grad = None
                indices, rows = sparse_parts(gradient)
                table.taken.append([indices[0].cpu(), rows.cpu()])
                table.settings = table.settings or plain_settings(table.group)
                if count_not_finite(table.taken[-1][1]):
                    raise NotFiniteError(
                        f"The gradient of {table.spec.name} is not finite. Nothing was shared from "
                        "this step. Lower the learning rate, or look for a bad batch."
                    )

    def end_step(self, weight: float) -> None:
        weight = now(weight)
        for table in self._trained.values():
            table.pending += [[*each, weight] for each in table.taken if weight]
            table.taken = []

    def open_round(self) -> dict[Key, Any]:
        """The pending gradients, and their rows as they are before the round's step."""
        values = {}
        for number, table in self._trained.items():
            if table.pending:
                ids = row_kernels.distinct(torch.cat([each[0] for each in table.pending]))[0]
                rows = self._store.read(number, ids, table.spec.parts)
                kept = {"steps": table.pending, "settings": table.settings}
                values[table.key] = {**kept, "ids": ids, "rows": rows}
        return values

    def end_round(self, number: int, weight: float, totals: MetricAccumulator) -> None:
        """Lookups must wait until every worker is known to have returned from this."""
        own = [each.settings if each.pending else None for each in self._trained.values()]
        weights, *by_table = zip(
            *Group(self._collective, 0).all_gather([weight, *own]), strict=True
        )
        steps = {}
        for (position, table), each in zip(self._trained.items(), by_table, strict=True):
            if settings := next(filter(None, each), None):
                settings["step"] = _count_step(table)
                ids, gradient = _weighted(table, sum(weights))
                steps[position] = RowStep(ids, gradient, settings)
            table.pending, table.settings = [], None
        if steps:
            self._store.update(number, steps)
        if (cache := self._cache) is not None:
            cache.update(steps)
            totals.record(CACHE_HIT_RATE, cache.hits, cache.wanted)
            cache.hits = cache.wanted = 0
        totals.bytes_sent, self._store.bytes_sent = self._store.bytes_sent, 0


def _count_step(table: _Trained) -> int:
    """Every worker counts, so that the count is saved like any optimizer's."""
    state = table.optimizer.state.get(table.weight, {})
    if "step" in state:
        state["step"] += 1
    return int(state.get("step", 0))


def _weighted(table: _Trained, total: float) -> Sequence[torch.Tensor]:
    steps = [(ids, rows * (weight / total)) for ids, rows, weight in table.pending]
    if not steps:
        spec = table.spec
        return torch.empty(0, dtype=torch.int64), torch.empty(0, spec.width, dtype=spec.dtype)
    return steps[0] if len(steps) == 1 else merged(steps)

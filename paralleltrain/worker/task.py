"""An evaluation or a prediction on a worker."""

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from paralleltrain.compat.modules import own_parameters
from paralleltrain.input.indices import Fetcher
from paralleltrain.job.job import Job
from paralleltrain.job.tasks import Task, encoded
from paralleltrain.metrics.late import Late, now
from paralleltrain.serialization.tensors import quick_checksums
from paralleltrain.state.model_state import Key, ModelState
from paralleltrain.state.reachable.host_tensors import lending_host_tensors
from paralleltrain.state.reachable.walk import places_in
from paralleltrain.worker.inputs import StepInputs
from paralleltrain.worker.side_effects import SideEffects


class Loan:
    """The replica's weights that a task uses. Its layers, and so their modes, are its own."""

    _open: "Loan | None" = None

    def __init__(self, replica: Job | None = None) -> None:
        roots = nn.ModuleList(replica.modules() if replica else ())
        self._modules = list(roots.modules())[1:]
        self._lent: list[torch.Tensor] = []
        self._sums: list[object] = []

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """Around the loading of a pickle, in which `borrow` stands for some parameters."""
        Loan._open = self
        try:
            yield
        finally:
            Loan._open = None
        self._sums = quick_checksums(self._lent)

    @staticmethod
    def borrow(key: Key, requires_grad: bool, value: torch.Tensor | None) -> nn.Parameter:
        """A `value` replaces the replica's."""
        loan = Loan._open
        assert loan is not None
        parameter = own_parameters(loan._modules[key[1]])[key[2]]
        assert parameter is not None
        weight = parameter.data
        loan._lent.append(weight if value is None else weight.copy_(value))
        return nn.Parameter(weight, requires_grad)

    @property
    def was_written_to(self) -> bool:
        return quick_checksums(self._lent) != self._sums


class RunningTask:
    """Only its results come back, so a batch that changes anything raises NotSplitError."""

    def __init__(
        self,
        job: Job,
        task: Task,
        fetcher: Fetcher | None,
        variables: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        self._job, self._task, self._fetcher, self._device = job, task, fetcher, device
        state, others = ModelState(job, [], [], device), {"metrics": task, **variables}
        places = places_in(job, state, others, is_training=False)
        self._side_effects = SideEffects(places)
        self._host_tensors = lending_host_tensors(places, device)
        self._batches, self._layout = 0, job.fast_layout()
        self._results: deque[tuple[int, list[Any]]] = deque()

    def run(self, inputs: StepInputs, is_followed: bool) -> list[tuple[int, list[bytes]]]:
        """Results by position. If it `is_followed` at once, a device's may come with the next."""
        job, position = self._job, inputs.position
        inputs.load(self._fetcher, self._device, job.splitter)
        results = []
        for batch, samples in inputs:
            with torch.no_grad(), self._layout, self._host_tensors:
                results.append(encoded(self._task(job, batch, samples)))
        self._batches += 1
        self._side_effects.check(thorough=self._batches.bit_count() == 1)
        self._results.append((position, results))
        kept = is_followed and any(isinstance(each, Late) for each in results)
        done = [self._results.popleft() for _ in range(len(self._results) - kept)]
        return [(position, list(map(now, results))) for position, results in done]

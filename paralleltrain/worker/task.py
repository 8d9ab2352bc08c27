"""An evaluation or a prediction on a worker."""

from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.input.indices import Fetcher
from paralleltrain.job.job import Job
from paralleltrain.job.tasks import Task
from paralleltrain.serialization import wire
from paralleltrain.state.model_state import ModelState
from paralleltrain.state.reachable.walk import places_in
from paralleltrain.worker.inputs import StepInputs
from paralleltrain.worker.side_effects import SideEffects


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
        self._side_effects = SideEffects(places_in(job, state, others, is_training=False))
        self._batches, self._layout = 0, job.fast_layout()

    def run(self, inputs: StepInputs) -> list[bytes]:
        job = self._job
        inputs.load(self._fetcher, self._device, job.splitter)
        results = []
        for batch, samples in inputs:
            with torch.no_grad(), self._layout:
                result = self._task(job, batch, samples)
            results.append(wire.encode(result))  # Now, as a model may reuse its output's memory.
        self._batches += 1
        self._side_effects.check(thorough=self._batches.bit_count() == 1)
        return results

"""The Builder's `metrics`, from the outputs that the built-in step has computed anyway."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.job.job import Job
from paralleltrain.job.losses.calls import LossWatcher
from paralleltrain.job.precision import widened
from paralleltrain.job.steps import StepResult
from paralleltrain.metrics import functions, targets
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.metrics.late import read_later, together

_NOTHING = contextlib.nullcontext()


class TrainingMetrics:
    """A named metric is a sum and a count, which add up over workers' parts as they are.

    A function may need the whole batch, so it goes the way of the loss, as one of its metrics.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self.names = {key: each for key, each in job.metrics.items() if isinstance(each, str)}
        self._functions = {key: each for key, each in job.metrics.items() if key not in self.names}
        #: Whether the loss compares each position's scores with the next label, once that is known.
        self._is_shifted: bool | None = None
        if self.names and job.loss is None:
            self._is_shifted = targets.is_causal(job.model)

    def watching_loss(self, output: Any, target: Any) -> contextlib.AbstractContextManager[None]:
        """Around the loss, which is given these."""
        if self.names and self._is_shifted is None and _are_sequences(output, target):
            return self._finding_shift(target)
        return _NOTHING

    def beside(self, loss: Any, output: Any, target: Any) -> Any:
        """What the loss has returned, with the functions' values among its metrics."""
        result = loss if isinstance(loss, StepResult) else StepResult(loss)
        metrics = dict(result.metrics or {})
        for name in metrics.keys() & self._job.metrics.keys():
            raise ValueError(f"The loss reports {name!r} too. Leave it out of metrics(...).")
        if not self._functions:
            return loss
        with torch.no_grad():
            output = widened(output, self._job.precision)
            for key, each in self._functions.items():
                value = each(output, target)
                is_many = getattr(value, "ndim", 0)
                metrics[key] = (
                    torch.as_tensor(value, dtype=torch.float64).mean() if is_many else value
                )
        return StepResult(result.loss, result.weight, metrics)

    @torch.no_grad()
    def record(self, output: Any, target: Any, totals: MetricAccumulator) -> None:
        """The named ones, of this process's own rows."""
        scores, found = functions.scores_in(output), {}
        if self._is_shifted and _are_sequences(scores, target):
            scores, target = targets.next_tokens(scores, target)
        for key, name in self.names.items():
            total, count = functions.measure(name, scores, target, self._job.loss)
            count = count if torch.is_tensor(count) else torch.full_like(total, count)
            found[key] = read_later(torch.stack([total, count]))
        totals.when_read(_record, totals, together(found))

    @contextlib.contextmanager
    def _finding_shift(self, target: torch.Tensor) -> Any:
        with LossWatcher(len(target)) as watcher:
            yield
        self._is_shifted = targets.were_shifted(target, watcher.labels)


def _are_sequences(output: Any, target: Any) -> bool:
    return (getattr(functions.scores_in(output), "ndim", 0), getattr(target, "ndim", 0)) == (3, 2)


def _record(totals: MetricAccumulator, found: Mapping[str, list[float]]) -> None:
    for key, (total, count) in found.items():
        totals.record(key, total, count)

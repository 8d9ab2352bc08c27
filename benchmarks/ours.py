"""paralleltrain in the race. Its time is that of a whole call to `fit`."""

import contextlib
import copy
import io
import time
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks import tasks
from benchmarks.runs import Outcome, Run
from paralleltrain import Listener, ParallelWrapper


class _Scorer(Listener):
    def __init__(self, run: Run, batches_per_step: int) -> None:
        self._run, self._batches_per_step = run, batches_per_step
        self.every_batches = run.marks.start * batches_per_step
        self.outcome = Outcome()
        self.began = time.perf_counter()

    def on_round_end(self, event: Any) -> None:
        self.every_batches = self._run.marks.step * self._batches_per_step
        self.note(event.model, event.batches)
        if self.outcome.score >= self._run.target:
            event.wrapper.stop_fit()

    def note(self, model: torch.nn.Module, batches: int) -> None:
        run, outcome = self._run, self.outcome
        outcome.seconds += time.perf_counter() - self.began
        if (
            steps := -(-batches // self._batches_per_step)
        ) > outcome.steps and run.rate is not None:
            score = tasks.score(run.task, model, tasks.data_for(run.task, run.source)[1])
            outcome.curve.append([steps, outcome.seconds, round(score, 4)])
        outcome.steps, self.began = steps, time.perf_counter()


def builder_for(run: Run, averages: bool = True) -> ParallelWrapper.Builder:
    model = tasks.make_model(run.task, run.seed, tuned=True)
    optimizer = run.optimizer(model, tuned=run.rate is not None)
    builder = ParallelWrapper.Builder(model).optimizer(optimizer).loss(tasks.loss_for(run.task))
    if (scheduler := run.scheduler(optimizer, run.workers if averages else 1)) is not None:
        builder.scheduler(scheduler, "step")
    if averages:
        builder.workers(run.workers).devices(["cpu"]).averaging_frequency(run.period)
    return builder


def loader_for(run: Run, batches_per_step: int | None = None) -> DataLoader:
    """By default, a step has a batch for each worker."""
    data, generator = tasks.data_for(run.task, run.source)[0], torch.Generator()
    size = run.samples_per_step // (batches_per_step or run.workers)
    return DataLoader(data, size, shuffle=True, generator=generator.manual_seed(run.seed))


def train(run: Run, averages: bool = True) -> Outcome:
    """A wrapper's second fit, from the state that its first began with."""
    per_step = run.workers if averages else 1
    with builder_for(run, averages).build() as wrapper, contextlib.redirect_stderr(io.StringIO()):
        objects = [each for each in (wrapper.model, wrapper.optimizer, wrapper.scheduler) if each]
        states = [copy.deepcopy(each.state_dict()) for each in objects]
        # Until each worker has touched most pages of the data, as a warm peer has.
        steps = 200 if run.task == "small" and not run.source.quick else 2
        wrapper.fit(loader_for(run, per_step), epochs=None, max_batches=steps * per_step)
        for each, state in zip(objects, states, strict=True):
            each.load_state_dict(state)
        loader = loader_for(run, per_step)
        time.sleep(0 if run.source.quick else 0.1)  # Until this process's threads stop spinning.
        scorer = _Scorer(run, per_step)
        wrapper.set_listeners(*[scorer] * bool(run.marks))
        result = wrapper.fit(loader, epochs=None, max_batches=run.steps * per_step)
        scorer.note(wrapper.model, result.batches)
    return scorer.outcome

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
    def __init__(self, run: Run) -> None:
        self._run = run
        self.every_batches = run.marks.start * run.workers
        self.outcome = Outcome()
        self.began = time.perf_counter()

    def on_round_end(self, event: Any) -> None:
        self.every_batches = self._run.marks.step * self._run.workers
        self.note(event.model, event.batches)
        if self.outcome.score >= self._run.target:
            event.wrapper.stop_fit()

    def note(self, model: torch.nn.Module, batches: int) -> None:
        run, outcome = self._run, self.outcome
        outcome.seconds += time.perf_counter() - self.began
        if (steps := -(-batches // run.workers)) > outcome.steps and run.rate is not None:
            score = tasks.score(run.task, model, tasks.data_for(run.task, run.source)[1])
            outcome.curve.append([steps, outcome.seconds, round(score, 4)])
        outcome.steps, self.began = steps, time.perf_counter()


def builder_for(run: Run) -> ParallelWrapper.Builder:
    model = tasks.make_model(run.task, run.seed, tuned=True)
    optimizer = run.optimizer(model, tuned=run.rate is not None)
    builder = ParallelWrapper.Builder(model).optimizer(optimizer).loss(tasks.loss_for(run.task))
    if (scheduler := run.scheduler(optimizer, run.workers)) is not None:
        builder.scheduler(scheduler)
    return builder.workers(run.workers).devices(["cpu"]).averaging_frequency(run.period)


def loader_for(run: Run) -> DataLoader:
    data, generator = tasks.data_for(run.task, run.source)[0], torch.Generator()
    size = tasks.batch_size(run.task)
    return DataLoader(data, size, shuffle=True, generator=generator.manual_seed(run.seed))


def train(run: Run) -> Outcome:
    """A wrapper's second fit, from the state that its first began with."""
    with builder_for(run).build() as wrapper, contextlib.redirect_stderr(io.StringIO()):
        objects = [each for each in (wrapper.model, wrapper.optimizer, wrapper.scheduler) if each]
        states = [copy.deepcopy(each.state_dict()) for each in objects]
        _warm_up(wrapper, run)
        for each, state in zip(objects, states, strict=True):
            each.load_state_dict(state)
        loader = loader_for(run)
        time.sleep(0 if run.source.quick else 0.1)  # Until this process's threads stop spinning.
        scorer = _Scorer(run)
        wrapper.set_listeners(*[scorer] * bool(run.marks))
        result = wrapper.fit(loader, epochs=None, max_batches=run.steps * run.workers)
        scorer.note(wrapper.model, result.batches)
    return scorer.outcome


def _warm_up(wrapper: ParallelWrapper, run: Run) -> None:
    """Until each worker has touched most pages of the data, as a warm peer has."""
    steps = 200 if run.task == "small" and not run.source.quick else 2
    wrapper.fit(loader_for(run), epochs=None, max_batches=steps * run.workers)

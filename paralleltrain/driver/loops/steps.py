"""Calls to `step` that follow each other. Each is a segment of one step."""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence
from typing import Any

import torch

from paralleltrain.driver.driver import Driver
from paralleltrain.driver.plan import Plan
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.driver.synchronous.given import GivenBatches
from paralleltrain.errors import DataError
from paralleltrain.input.batches import leaves_of
from paralleltrain.input.seeds import derive_seed
from paralleltrain.job.steps import StepResult
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.optim import views

logger = logging.getLogger("paralleltrain")


class Steps:
    """The user's code between two steps runs as a listener's does, so its changes are noticed."""

    def __init__(self, driver: Driver, seed: int) -> None:
        self._driver, self._state = driver, driver.state
        self._settings, counters = driver.plan.settings, driver.state.counters
        self.is_open = True
        seed, splitter = derive_seed(seed, "steps"), driver.state.job.splitter
        self._cursor = GivenBatches(seed, counters.all_batches, self._settings.accumulate, splitter)
        # On a device, the state's counters are a few steps behind.
        self._samples = counters.total.samples
        self._counted = MetricAccumulator()
        self._between = contextlib.ExitStack()
        #: Each of the Builder's schedulers, with its count after the last step.
        self._scheduled: list[tuple[Any, int]] = []
        self._state.attributes.begin_fit()
        self._state.ended_saved = False

    def take(self, batches: Sequence[Any]) -> StepResult:
        cursor = self._cursor
        try:
            self._check_schedulers()
            views.begin_training(self._state.optimizers)
            self._between.close()
            plan = SegmentPlan(
                max_batches=math.inf,
                max_samples=math.inf,
                should_stop=lambda: False,
                on_round=self._note,
                pause_after=1,
                samples_before=self._samples,
            )
            self._samples += cursor.offer(batches)
            while cursor.is_waiting:  # A death, or a change of where steps run, gives them back.
                self._driver.train(cursor, plan)
            self._between.enter_context(self._driver.noticing_changes())
            per_step = self._driver.plan.scheduling.per_step
            self._scheduled = [(each, getattr(each, "last_epoch", 0)) for each in per_step]
        except BaseException:
            self.end()
            raise
        if cursor.late is None:
            return _result_of(self._counted)
        return _LateResult(cursor.late.latest)

    def end(self) -> None:
        self.is_open = False
        with self._between:
            self._cursor.confirm()

    def _check_schedulers(self) -> None:
        for each, count in self._scheduled:
            if getattr(each, "last_epoch", 0) == count + 1:
                raise ValueError(
                    f"Your loop has stepped the Builder's {type(each).__name__}, which step has "
                    "done already. Remove scheduler.step() from the loop, or scheduler(...) from "
                    "the Builder."
                )

    def _note(self, totals: MetricAccumulator) -> None:
        if totals.batches:
            self._counted = totals
            if self._settings.report_score_after_averaging:
                rounds = self._state.counters.rounds
                logger.info("Averaged score after round %d: loss %.6g", rounds, totals.loss)


class _LateResult(StepResult):
    """It waits for the device when it is first read."""

    def __init__(self, totals: MetricAccumulator) -> None:
        vars(self)["_totals"] = totals

    @functools.cached_property
    def _read(self) -> StepResult:
        (totals := vars(self)["_totals"]).settle()
        return _result_of(totals)

    loss = property(lambda self: self._read.loss)
    weight = property(lambda self: self._read.weight)
    metrics = property(lambda self: self._read.metrics)

    def __repr__(self) -> str:
        return repr(self._read)

    def __reduce__(self) -> Any:
        return StepResult, (self.loss, self.weight, self.metrics)


def _result_of(totals: MetricAccumulator) -> StepResult:
    means = totals.means()
    return StepResult(means.pop("loss", math.nan), totals.weights().get("loss", 0.0), means)


def check_settings(
    plan: Plan, is_exact: bool, listeners: Sequence[Any], checkpoints: Sequence[Any]
) -> None:
    """Refuse what needs a fit's epochs, its position in the data, or rounds of several steps."""
    if not is_exact:
        raise ValueError(
            "step needs the synchronous mode, in which one batch makes one step of the one model. "
            "Leave out training_mode, full_batch(False) and settings of averaging, such as "
            "averaging_frequency, or use iterate, which works in every mode."
        )
    if checkpoints:
        raise ValueError(
            "step cannot write checkpoints(...), as it does not know where your loop is in its "
            "data. Leave that out and use torch.save between steps, or use iterate."
        )
    if listeners:
        raise ValueError(
            f"step calls no listeners, as it has no epochs and no end, but the wrapper has a "
            f"{type(listeners[0]).__name__}. Do its work in your loop and remove it, with "
            "set_listeners(), or use iterate."
        )
    for each in (*plan.scheduling.per_epoch, *plan.scheduling.on_plateau):
        raise ValueError(
            f"step does not know when an epoch ends, so it cannot step the Builder's scheduler, a "
            f"{type(getattr(each, 'scheduler', each)).__name__}. Leave scheduler(...) out and step "
            "it in your loop, or use iterate."
        )


def check_batches_of_step(batches: Sequence[Any], accumulate: int, is_first: bool) -> None:
    if len(batches) > accumulate == 1:
        raise TypeError(
            f"step takes one batch, not {len(batches)} arguments. Pass step((inputs, targets)), or "
            "set accumulate(n) to make one step on n batches."
        )
    # A loop that gives them one by one would never accumulate.
    if len(batches) > accumulate or (is_first and len(batches) < accumulate):
        raise ValueError(
            f"With accumulate({accumulate}), step takes all {accumulate} batches of a step at "
            f"once, as in step(*batches), but got {len(batches)}. Only a later step may have fewer."
        )
    for leaf in leaves_of(batches):
        if isinstance(leaf, torch.Tensor) and leaf.grad_fn is not None:
            raise DataError(
                "The batch has been computed with gradients, which a step cannot send back to "
                "where it came from. Detach it, or make that computation a part of the model."
            )

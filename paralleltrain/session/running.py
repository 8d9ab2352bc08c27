"""`training_session`, which turns its arguments into one fit of a ParallelWrapper."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paralleltrain import checks
from paralleltrain.builder import Builder
from paralleltrain.checkpoint import checkpoint
from paralleltrain.errors import CheckpointError
from paralleltrain.listeners import Listener
from paralleltrain.results import FitResult
from paralleltrain.session import actions, schedules
from paralleltrain.session.configs import (
    CheckpointConfig,
    CrossValidationConfig,
    Frequency,
    TestConfig,
)
from paralleltrain.session.learners import Trainer
from paralleltrain.session.reporting import armed_profilers
from paralleltrain.session.sources import Sweeps, as_source, check_streams

logger = logging.getLogger("paralleltrain")


@dataclass(frozen=True, kw_only=True)
class SessionResult:
    """What `train()` returns. An error is the mean of the metric, or without one of the loss.

    Attributes:
        fit: What this call trained. Its epochs are sweeps.
        cross_validation_errors: In order, those before a restored checkpoint included.
        test_error: None without a TestConfig.
    """

    fit: FitResult
    cross_validation_errors: list[float]
    test_error: float | None


@dataclass(frozen=True)
class TrainingSession:
    """What `training_session` returns."""

    _trainer: Trainer
    _source: Any
    _sizes: schedules.Schedule
    _streams: Mapping[str, Any]
    _progress: Frequency
    _max_samples: int | None
    _checkpoints: CheckpointConfig | None
    _validation: CrossValidationConfig | None
    _test: TestConfig | None

    def train(self) -> SessionResult:
        """Train until `max_samples`, the source's last sweep, or a callback's False."""
        trainer, saved = self._trainer, self._saved_listeners()
        totals = self._totals(saved)
        earlier = totals.earlier["samples"]
        if self._max_samples is not None and earlier >= self._max_samples:
            raise ValueError(
                f"The trainer has seen {earlier:,} samples, and max_samples is its total. Raise it "
                f"from {self._max_samples:,}."
            )
        data, sweeps = self._source._batches(
            self._streams, lambda *place: self._sizes.at(*totals.over_all(*place)), True
        )
        tested = self._test._batches(self._streams) if self._test else None
        validation = None
        if self._validation and not self._validation._frequency.is_off:
            validation = actions.SessionCrossValidation(
                self._validation, self._streams, trainer._writers
            )
        listeners = [
            *actions.without_epochs(trainer._writers, saved),
            *self._actions(sweeps, validation),
            totals,
        ]
        with self._builder(totals, sweeps, listeners).build() as wrapper:
            result = wrapper.fit(
                data,
                self._source._max_sweeps,
                max_samples=self._max_samples and self._max_samples - earlier,
                resume=self._checkpoints is not None,
            )
            scores = None if tested is None else wrapper.evaluate(tested)
        self._note_end(totals, result, bool(validation and validation.has_stopped))
        if scores is not None:
            actions.tell(trainer._writers, "test", scores, totals.batches)
        return SessionResult(
            fit=result,
            cross_validation_errors=validation.errors if validation else [],
            test_error=None if scores is None else actions.error_in(scores),
        )

    def _saved_listeners(self) -> dict[str, Any]:
        """Their states in the checkpoint that will be resumed, if there is one."""
        saving = self._checkpoints
        saved = checkpoint.newest_outline(saving._listener.directory) if saving else None
        if saving is None or saved is None:
            return {}
        if not saving._restore:
            raise CheckpointError(
                f"{saving._listener.directory} holds checkpoints, which restore=False would push "
                "out. Remove them, or use another directory."
            )
        return {"SessionTotals": {}} | saved["listeners"]

    def _totals(self, saved: Mapping[str, Any]) -> actions.SessionTotals:
        """What the trainer had seen when this run began, which a checkpoint of it remembers."""
        if saved:
            return actions.SessionTotals(**saved["SessionTotals"])
        trainer = self._trainer
        return actions.SessionTotals(trainer.total_number_of_samples_seen, trainer._sweeps_begun)

    def _note_end(
        self, totals: actions.SessionTotals, result: FitResult, has_stopped: bool
    ) -> None:
        trainer = self._trainer
        is_within_sweep = totals.samples > sum(each["samples"] for each in result.history)
        seen = totals.over_all(totals.samples, len(result.history) + is_within_sweep)
        trainer.total_number_of_samples_seen, trainer._sweeps_begun = seen
        is_one_shot = isinstance(self._source._data, Iterator) and self._source._max_sweeps is None
        if is_one_shot and not has_stopped and seen[0] < (self._max_samples or 0):
            logger.warning(
                "Training ended after %d samples, as an iterator gives only one sweep. To repeat "
                "the source, pass a list, a DataLoader or a mapping of tensors.",
                seen[0],
            )

    def _actions(self, sweeps: Sweeps, validation: Listener | None) -> list[Listener]:
        found: list[Listener] = [*armed_profilers()]
        if self._trainer._writers and not self._progress.is_off:
            found += actions.SessionSummaries(self._progress, self._trainer._writers).listeners()
        if validation:
            found.append(validation)
        if self._checkpoints:
            found += [self._checkpoints._listener, actions.SessionSweep(sweeps)]
        return found

    def _builder(
        self, totals: actions.SessionTotals, sweeps: Sweeps, listeners: list[Any]
    ) -> Builder:
        trainer, learners = self._trainer, self._trainer._learners

        def follow_schedules(_: Any, samples_before: int, samples: int) -> None:
            for learner in learners:
                learner._set(*totals.over_all(samples_before, sweeps.current), samples)

        builder = Builder(trainer.model).loss(trainer._criterion).full_batch(True).progress(False)
        optimizers = {str(number): each.optimizer for number, each in enumerate(learners)}
        builder.optimizer(optimizers if len(learners) > 1 else learners[0].optimizer)
        builder.listeners(*listeners)
        if trainer._configure:
            trainer._configure(builder)
        if any(each._has_schedules for each in learners):
            if builder._config.scheduler is not None:
                raise ValueError(
                    "configure sets a scheduler, and a learner has schedules of its own. Give the "
                    "Trainer a plain optimizer, or leave the scheduler out."
                )
            builder.scheduler(follow_schedules, interval="sample")
        for learner in learners:
            learner._prepare()
        return builder


def training_session(
    trainer: Trainer,
    mb_source: Any,
    mb_size: Any,
    model_inputs_to_streams: Mapping[str, Any],
    progress_frequency: Any = None,
    max_samples: int | None = None,
    checkpoint_config: CheckpointConfig | None = None,
    cv_config: CrossValidationConfig | None = None,
    test_config: TestConfig | None = None,
) -> TrainingSession:
    """Make a session, whose `train()` does the work and returns a SessionResult.

    Args:
        mb_source: A MinibatchSource; or what makes one, for a single sweep.
        mb_size: The global size, which the workers share, or a schedule of sizes.
        model_inputs_to_streams: For each argument of the model, and "labels", a stream's name.
        progress_frequency: The spacing of the writers' summaries, in samples or `(n, DataUnit)`.
            None gives one at the end, and 0 none.
        max_samples: The total for the trainer, restored samples included.
    """
    given = {
        "trainer": (trainer, Trainer),
        "checkpoint_config": (checkpoint_config, CheckpointConfig),
        "cv_config": (cv_config, CrossValidationConfig),
        "test_config": (test_config, TestConfig),
    }
    for name, (value, kind) in given.items():
        if not isinstance(value, kind) and (value is not None or kind is Trainer):
            raise TypeError(f"{name} takes a session.{kind.__name__}, not {type(value).__name__}.")
    source = as_source(mb_source, max_sweeps=1)
    sizes = schedules.as_schedule(
        "mb_size", mb_size, schedules.minibatch_size_schedule, schedules.SIZE
    )
    return TrainingSession(
        trainer,
        source,
        sizes,
        check_streams("model_inputs_to_streams", model_inputs_to_streams),
        Frequency.of("progress_frequency", progress_frequency),
        checks.count_or_none("max_samples", max_samples),
        checkpoint_config,
        cv_config,
        test_config,
    )

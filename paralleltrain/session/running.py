"""`training_session`, which turns its arguments into one fit of a ParallelWrapper."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from paralleltrain import checks
from paralleltrain.builder import Builder
from paralleltrain.errors import CheckpointError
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
from paralleltrain.storage.directory import Directory


@dataclass(frozen=True, kw_only=True)
class SessionResult:
    """An error is the mean of the metric over all samples, or without one of the loss.

    Attributes:
        fit: What this call trained. Its epochs are sweeps.
        cross_validation_errors: In order, those before a restored checkpoint included.
    """

    fit: FitResult
    cross_validation_errors: list[float]
    test_error: float | None


@dataclass(frozen=True)
class TrainingSession:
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
        trainer, saving = self._trainer, self._checkpoints
        # With checkpoints the wrapper counts from the run's beginning itself.
        earlier = 0 if saving else trainer.total_number_of_samples_seen
        if self._max_samples is not None and earlier >= self._max_samples:
            raise ValueError(
                f"The trainer has seen {earlier:,} samples, and max_samples is its total. Raise it "
                f"from {self._max_samples:,}."
            )
        if saving and not saving._restore and Directory(saving._listener.directory, 1, None).newest:
            raise CheckpointError(
                f"{saving._listener.directory} holds checkpoints, which restore=False would push "
                "out. Remove them, or use another directory."
            )
        data, sweeps = self._source._batches(
            self._streams, lambda samples, sweep: self._sizes.at(earlier + samples, sweep), True
        )
        tested = self._test._batches(self._streams) if self._test else None
        validation = None
        if self._validation and not self._validation._frequency.is_off:
            validation = actions.SessionCrossValidation(
                self._validation, self._streams, trainer._writers
            )
        with self._builder(earlier, sweeps, validation).build() as wrapper:
            record = _Totals(trainer, earlier)
            wrapper.set_listeners(*wrapper.listeners, record)
            result = wrapper.fit(
                data,
                self._source.max_sweeps,
                max_samples=self._max_samples and self._max_samples - earlier,
                resume=saving is not None,
            )
            scores = None if tested is None else wrapper.evaluate(tested)
        if scores is not None:
            actions.tell(trainer._writers, "test", scores, record.batches)
        return SessionResult(
            fit=result,
            cross_validation_errors=validation.errors if validation else [],
            test_error=None if scores is None else actions.error_in(scores),
        )

    def _builder(self, earlier: int, sweeps: Sweeps, validation: Any) -> Builder:
        trainer, learners = self._trainer, self._trainer._learners

        def follow_schedules(_: Any, samples_before: int, samples: int) -> None:
            for learner in learners:
                learner._set(earlier + samples_before, sweeps.current, samples)

        builder = Builder(trainer.model).loss(trainer._criterion).full_batch(True).progress(False)
        builder.optimizer({str(number): each.optimizer for number, each in enumerate(learners)})
        for learner in learners:
            learner._prepare()
        if any(each._has_schedules for each in learners):
            builder.scheduler(follow_schedules, interval="sample")
        builder.listeners(*map(actions.without_epochs, trainer._writers), *armed_profilers())
        if trainer._writers and not self._progress.is_off:
            builder.listeners(actions.SessionSummaries(self._progress, trainer._writers))
        builder.listeners(
            *filter(None, (validation, self._checkpoints and self._checkpoints._listener))
        )
        if trainer._configure:
            trainer._configure(builder)
        return builder


class _Totals:
    def __init__(self, trainer: Trainer, earlier: int) -> None:
        self._trainer, self._earlier = trainer, earlier
        self.batches = 0

    def on_fit_end(self, event: Any) -> None:
        self._trainer.total_number_of_samples_seen = self._earlier + event.samples
        self.batches = event.total_batches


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
    """Returns the session. Call its `train()`.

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

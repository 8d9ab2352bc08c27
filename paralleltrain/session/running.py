"""`training_session`, which turns its arguments into one fit of a ParallelWrapper."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paralleltrain import checks
from paralleltrain.checkpoint import locations
from paralleltrain.errors import CheckpointError
from paralleltrain.listeners import CheckpointListener
from paralleltrain.listeners.trigger import Trigger
from paralleltrain.results import FitResult
from paralleltrain.session import actions, scoring
from paralleltrain.session.actions import SessionTotals
from paralleltrain.session.learners import Trainer, builder_for
from paralleltrain.session.reporting import started_profiler
from paralleltrain.session.schedules import SIZE, Schedule, as_schedule, parse_frequency
from paralleltrain.session.scoring import CrossValidationConfig, TestConfig
from paralleltrain.session.sources import as_source, check_streams, minibatches
from paralleltrain.system import urls

logger = logging.getLogger("paralleltrain")


class CheckpointConfig:
    """The wrapper's checkpoints, of which one is always taken at the end.

    Args:
        filename: The directory for them, which may be a URL.
        restore: Go on from the newest, if there is one.
        preserve_all: Keep them all, and not only the newest.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        frequency: Any = None,
        restore: bool = True,
        preserve_all: bool = False,
    ) -> None:
        every = parse_frequency("frequency", frequency) or Trigger()
        self._restore = checks.flag("restore", restore)
        urls.folder_or_url("filename", filename)
        self._listener = CheckpointListener(
            filename,
            every_samples=every.samples,
            every_batches=every.batches,
            every_epochs=every.epochs,
            keep=None if checks.flag("preserve_all", preserve_all) else 1,
        )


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
    _sizes: Schedule
    _streams: Mapping[str, Any]
    _progress: Trigger | None
    _max_samples: int | None
    _checkpoints: CheckpointConfig | None
    _validation: CrossValidationConfig | None
    _test: TestConfig | None

    def train(self) -> SessionResult:
        """Train until `max_samples`, the source's last sweep, or a callback's False."""
        trainer, writers = self._trainer, self._trainer.progress_writers
        totals = self._earlier_totals()
        earlier = totals.earlier["samples"]
        if self._max_samples is not None and earlier >= self._max_samples:
            raise ValueError(
                f"The trainer has seen {earlier:,} samples, and max_samples is its total. Raise it "
                f"from {self._max_samples:,}."
            )

        sizes = self._sizes  # Through `self`, the data would refer to the model.

        def size_at(samples: int, sweep: int) -> int:
            return sizes.at(*totals.over_all(samples, sweep))

        data, sweeps = minibatches(self._source, self._streams, size_at, True)
        tested = self._test._batches(self._streams) if self._test else None
        listeners = [*map(actions.without_epochs, writers), *started_profiler.values()]
        if writers and self._progress:
            listeners += actions.SessionSummaries(self._progress, writers).listeners()
        validation = None
        if self._validation and self._validation._frequency:
            validation = scoring.SessionCrossValidation(self._validation, self._streams, writers)
            listeners.append(validation)
        if self._checkpoints:
            listeners += [self._checkpoints._listener, actions.SessionSweep(sweeps)]
        listeners.append(totals)
        builder = builder_for(trainer, listeners, lambda n: totals.over_all(n, sweeps.current))
        with builder.build() as wrapper:
            result = wrapper.fit(
                data,
                self._source.max_sweeps,
                max_samples=self._max_samples and self._max_samples - earlier,
                resume=self._checkpoints is not None,
            )
            scores = None if tested is None else wrapper.evaluate(tested)
        validated = validation.state_dict() if validation else {}
        self._note_end(totals, result, validated.get("has stopped", False))
        if scores is not None:
            scoring.write_scores(writers, "test", scores, totals.batches)
        return SessionResult(
            fit=result,
            cross_validation_errors=list(validated.get("errors", ())),
            test_error=None if scores is None else scoring.error_in(scores),
        )

    def _earlier_totals(self) -> SessionTotals:
        """What the trainer had seen when this run began, which a checkpoint of it remembers."""
        trainer, saving = self._trainer, self._checkpoints
        saved = locations.newest_outline(saving._listener.directory) if saving else None
        if saving is None or saved is None:
            return SessionTotals(trainer.total_number_of_samples_seen, trainer.sweeps_begun)
        if not saving._restore:
            raise CheckpointError(
                f"{saving._listener.directory} holds checkpoints, which restore=False would push "
                "out. Remove them, or use another directory."
            )
        return SessionTotals(**saved["listeners"].get("SessionTotals", {}))

    def _note_end(self, totals: SessionTotals, result: FitResult, has_stopped: bool) -> None:
        trainer = self._trainer
        is_within_sweep = totals.samples > sum(each["samples"] for each in result.history)
        seen = totals.over_all(totals.samples, len(result.history) + is_within_sweep)
        trainer.total_number_of_samples_seen, trainer.sweeps_begun = seen
        has_run_out = isinstance(self._source._data, Iterator) and self._source.max_sweeps is None
        if has_run_out and not has_stopped and seen[0] < (self._max_samples or 0):
            logger.warning(
                "Training ended after %d samples, as an iterator gives only one sweep. To repeat "
                "the source, pass a list, a DataLoader or a mapping of tensors.",
                seen[0],
            )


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
    for name, config, kind in (
        ("checkpoint_config", checkpoint_config, CheckpointConfig),
        ("cv_config", cv_config, CrossValidationConfig),
        ("test_config", test_config, TestConfig),
    ):
        if config is not None:
            checks.instance(name, config, kind)
    return TrainingSession(
        checks.instance("trainer", trainer, Trainer),
        as_source(mb_source, max_sweeps=1),
        as_schedule("mb_size", mb_size, SIZE),
        check_streams("model_inputs_to_streams", model_inputs_to_streams),
        parse_frequency("progress_frequency", progress_frequency),
        checks.count_or_none("max_samples", max_samples),
        checkpoint_config,
        cv_config,
        test_config,
    )

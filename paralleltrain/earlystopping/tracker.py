"""The listener that does early stopping's work within one fit."""

import copy
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from paralleltrain.earlystopping.conditions import is_better
from paralleltrain.earlystopping.configuration import EarlyStoppingConfiguration
from paralleltrain.earlystopping.result import EarlyStoppingListener, TerminationReason
from paralleltrain.errors import CheckpointError, DivergedError
from paralleltrain.listeners import Event, Listener

logger = logging.getLogger("paralleltrain")


@dataclass
class History:
    """All that a checkpoint keeps of early stopping. The names are part of its format."""

    score: str
    losses: dict[int, float] = field(default_factory=dict)
    scores: dict[int, float] = field(default_factory=dict)
    best_epoch: int = -1
    #: Kept here as well as by the saver, which may be ahead of the checkpoint.
    best_weights: dict[str, Any] | None = None
    seconds: float = 0.0
    training_seconds: float = 0.0
    scoring_seconds: float = 0.0
    #: The iteration condition that has ended the run, as text.
    ended_by: str | None = None

    @property
    def best_score(self) -> float:
        return self.scores.get(self.best_epoch, math.nan)


# Checkpoints know a listener by the name of its class.
class EarlyStopping(Listener):
    needs_weights = False

    def __init__(self, config: EarlyStoppingConfiguration, listener: EarlyStoppingListener) -> None:
        self._config = config
        self._listener = listener
        calculator = config.score_calculator
        self.history = History(
            f"{'lowest' if calculator.minimize else 'highest'} {calculator.name}"
        )
        self.ending: tuple[TerminationReason, str] | None = None
        self._clock = time.monotonic()
        self._trained_seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        self._tick()
        return vars(self.history)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["score"] != self.history.score:
            raise CheckpointError(
                f"The checkpoint's run looked for the {state['score']}, and this one for the "
                f"{self.history.score}. Use the same score_calculator, or another directory."
            )
        self.history = History(**state)

    def on_fit_start(self, event: Event) -> None:
        history, config = self.history, self._config
        self._trained_seconds = event.training_seconds
        if history.best_weights is not None:
            config.model_saver.save(
                "best", history.best_weights, history.best_epoch, history.best_score
            )
        self._listener.on_start(config, event.model)
        # A finished run stays finished, unless its conditions have been changed.
        if history.ended_by in [repr(each) for each in config.iteration_termination_conditions]:
            self._end(
                event, TerminationReason.ITERATION_TERMINATION_CONDITION, str(history.ended_by)
            )
        elif history.losses:
            self._check_epoch_conditions(event)
        if self.ending is None:
            history.ended_by = None

    def on_round_end(self, event: Event) -> None:
        self._tick()
        self.history.training_seconds += event.training_seconds - self._trained_seconds
        self._trained_seconds = event.training_seconds
        # A round whose batches all have weight 0 has no loss.
        loss = 0.0 if event.max_loss is None else event.max_loss
        if self.ending is None and (condition := self._iteration_condition(loss)) is not None:
            self.history.ended_by = condition
            self._end(event, TerminationReason.ITERATION_TERMINATION_CONDITION, condition)

    def on_epoch_end(self, event: Event) -> None:
        history, config = self.history, self._config
        epoch = len(history.losses)
        history.losses[epoch] = event.loss
        if self.ending is not None:
            return
        is_scored = epoch % config.evaluate_every_n_epochs == 0
        if is_scored:
            self._score(epoch, event)
        self.save_latest(event.model, history.scores.get(epoch, math.nan))
        if is_scored:
            self._listener.on_epoch(epoch, history.scores[epoch], config, event.model)
        self._check_epoch_conditions(event)

    def save_latest(self, model: nn.Module, score: float) -> None:
        if self._config.save_last_model:
            epoch = len(self.history.losses) - 1
            self._config.model_saver.save("latest", _weights_of(model), epoch, score)

    def note_divergence(self, error: DivergedError) -> None:
        if self.ending is not None:
            return
        cause = error.args[0]
        if (condition := self._iteration_condition(math.nan)) is None:
            logger.warning("Early stopping has ended, as training diverged. %s", cause)
            self.ending = TerminationReason.ERROR, cause
        else:
            self.ending = TerminationReason.ITERATION_TERMINATION_CONDITION, f"{condition}: {cause}"

    def _score(self, epoch: int, event: Event) -> None:
        history, calculator = self.history, self._config.score_calculator
        began = time.perf_counter()
        score = _as_score(calculator.calculate_score(event.wrapper))
        history.scoring_seconds += time.perf_counter() - began
        is_best = is_better(score, history.best_score, calculator.minimize)
        history.scores[epoch] = score
        if is_best:
            history.best_epoch, history.best_weights = epoch, _weights_of(event.model)
            self._config.model_saver.save("best", history.best_weights, epoch, score)
        logger.info(
            "Epoch %d: %s %.6g%s", epoch, calculator.name, score, ", the best so far" * is_best
        )

    def _check_epoch_conditions(self, event: Event) -> None:
        history, minimize = self.history, self._config.score_calculator.minimize
        for condition in self._config.epoch_termination_conditions:
            if condition.terminate(len(history.losses) - 1, dict(history.scores), minimize):
                return self._end(
                    event, TerminationReason.EPOCH_TERMINATION_CONDITION, repr(condition)
                )

    def _iteration_condition(self, loss: float) -> str | None:
        conditions = self._config.iteration_termination_conditions
        return next((repr(c) for c in conditions if c.terminate(loss, self.history.seconds)), None)

    def _end(self, event: Event, reason: TerminationReason, details: str) -> None:
        self.ending = reason, details
        event.wrapper.stop_fit()

    def _tick(self) -> None:
        now = time.monotonic()
        self.history.seconds, self._clock = self.history.seconds + now - self._clock, now


def _weights_of(model: nn.Module) -> dict[str, Any]:
    return {
        name: each.to("cpu", copy=True) if isinstance(each, torch.Tensor) else copy.deepcopy(each)
        for name, each in model.state_dict().items()
    }


def _as_score(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"The score must be one number, not {value!r}.") from None

"""`EarlyStoppingParallelTrainer`."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from paralleltrain import checks
from paralleltrain.checkpoint import weights
from paralleltrain.earlystopping.configuration import EarlyStoppingConfiguration
from paralleltrain.earlystopping.result import (
    EarlyStoppingListener,
    EarlyStoppingResult,
    TerminationReason,
)
from paralleltrain.earlystopping.tracker import EarlyStopping
from paralleltrain.errors import DivergedError
from paralleltrain.optim import views
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.serialization.copying import copy_model
from paralleltrain.wrapper import ParallelWrapper

_RAN_OUT = "The data ran out, as an iterator can be read only once. Pass a DataLoader or a list."


class EarlyStoppingParallelTrainer:
    """Trains the wrapper's model on `data`, epoch after epoch, until a condition holds.

    The wrapper keeps its mode, listeners and checkpoints, and stays open afterwards.
    """

    def __init__(
        self,
        config: EarlyStoppingConfiguration,
        wrapper: ParallelWrapper,
        data: Iterable[Any],
        listener: EarlyStoppingListener | None = None,
    ) -> None:
        self._config = checks.instance("config", config, EarlyStoppingConfiguration)
        self._wrapper = checks.instance("wrapper", wrapper, ParallelWrapper)
        self._data = data
        listener = EarlyStoppingListener() if listener is None else listener
        self._listener = checks.instance("listener", listener, EarlyStoppingListener)

    def fit(
        self, *, resume: bool = False, validation: Iterable[Any] | None = None
    ) -> EarlyStoppingResult:
        """Each call is a new search, from the model as it is or from the newest checkpoint.

        Args:
            resume: Go on from the wrapper's newest checkpoint, if there is one, with its scores.
            validation: As in the wrapper's `fit`, for a plateau scheduler or listeners.
        """
        wrapper = self._wrapper
        found = wrapper.run_on_rank_zero("early stopping", lambda: self._search(resume, validation))
        best_model = copy_model(wrapper.model)
        if (best_weights := found.pop("best_weights")) is not None:
            weights.load_into(best_model, best_weights)
        reason = TerminationReason(found.pop("termination_reason"))
        result = EarlyStoppingResult(
            termination_reason=reason, best_model=best_model.eval(), **found
        )
        if wrapper.rank == 0:
            self._listener.on_completion(result)
        return result

    def _search(self, resume: bool, validation: Iterable[Any] | None) -> dict[str, Any]:
        """The result, as plain values that can travel to a cluster's other ranks."""
        wrapper, own_listeners = self._wrapper, self._wrapper.listeners
        tracker = EarlyStopping(self._config, self._listener)
        wrapper.set_listeners(*own_listeners, tracker)
        fallback = None
        try:
            fallback = wrapper.fit(self._data, None, validation=validation, resume=resume).fallback
        except DivergedError as error:
            tracker.note_divergence(error)
        finally:
            wrapper.set_listeners(*(each for each in wrapper.listeners if each is not tracker))
        history = tracker.history
        has_run_out = isinstance(self._data, Iterator) and history.losses
        stopped = TerminationReason.STOPPED, _RAN_OUT if has_run_out else "stop_fit was called."
        reason, details = tracker.ending or stopped
        if reason is not TerminationReason.EPOCH_TERMINATION_CONDITION:
            with views.evaluating(optimizers_in(wrapper.optimizer)):
                tracker.save_latest(wrapper.model, math.nan)
        return {
            "termination_reason": reason.value,
            "termination_details": details,
            "best_weights": history.best_weights,
            "best_model_epoch": history.best_epoch,
            "best_model_score": history.best_score,
            "total_epochs": len(history.losses),
            "score_name": self._config.score_calculator.name,
            "score_vs_epoch": history.scores,
            "loss_vs_epoch": history.losses,
            "training_seconds": history.training_seconds,
            "scoring_seconds": history.scoring_seconds,
            "fallback": fallback,
        }

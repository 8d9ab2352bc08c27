"""Short fits on copies of a Builder's objects, all from the same start and on the same batches."""

import itertools
import math
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import LambdaLR

from paralleltrain.config.optimizers import make_optimizer
from paralleltrain.config.wrapper_config import WrapperConfig
from paralleltrain.errors import DivergedError, NotPicklableError, NotSplitError
from paralleltrain.input import positions
from paralleltrain.listeners import Event, Listener
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.serialization import pickling
from paralleltrain.wrapper import ParallelWrapper

#: The first ones compile kernels and lay out memory.
UNTIMED_ROUNDS, LEAST_ROUNDS = 2, 5
_WARM_UP, _TAIL = 0.1, 1 / 3


class Trial(NamedTuple):
    settings: dict[str, Any]
    batches_per_second: float
    samples_per_second: float
    #: The mean over the last third; infinite if training diverged.
    loss: float


class FallbackError(Exception):
    """The job trains in the user's process whatever the settings. Its message says why."""


class _Recorder(Listener):
    """Keeps the events of the fit's start and of its rounds, and stops it after `seconds`."""

    needs_weights = False

    def __init__(self, seconds: float, expects_workers: bool) -> None:
        self._seconds, self._expects_workers = seconds, expects_workers

    def on_fit_start(self, event: Event) -> None:
        self.events = [event]

    def on_round_end(self, event: Event) -> None:
        self.events.append(event)
        if self._expects_workers and not event.wrapper.worker_pids:
            event.wrapper.stop_fit()
        if len(self.events) > LEAST_ROUNDS:
            timed = event.training_seconds - self.events[UNTIMED_ROUNDS].training_seconds
            if timed >= self._seconds:
                event.wrapper.stop_fit()


class Trials:
    """Workers stay from one trial to the next, for as long as their placement does."""

    def __init__(self, config: WrapperConfig, data: Any) -> None:
        self._config, self._data = config, data
        self._order = positions.order_state(data)
        self._wrapper: ParallelWrapper | None = None
        #: Whether networks may train against each other, so that a lower loss says nothing.
        self.is_adversarial = False

    def run(self, settings: dict[str, Any], seconds: float, batches: int | None = None) -> Trial:
        """Train for about so long, or else for exactly `batches`. Raises FallbackError."""
        is_exact = self._config.chosen().is_exact
        try:
            config = _copy_for_a_trial(self._config, settings)
        except NotPicklableError as error:
            if is_exact:
                raise FallbackError(str(error)) from error
            raise
        self.is_adversarial = config.is_adversarial(config.optimizer)
        limit = seconds if batches is None else math.inf
        recorder = _Recorder(limit, expects_workers=is_exact and config.names_workers)
        builder = ParallelWrapper.Builder.from_config(config).listeners(recorder)
        if not is_exact:  # There, only speed counts, and any rate will do.
            steps = (batches or 0) / config.chosen().accumulate
            builder.scheduler(_warm_ups(config.optimizer, steps))
        wrapper = self._wrapper = builder.build(reuse=self._wrapper)
        try:
            result = wrapper.fit(self._data, epochs=None, max_batches=batches)
        except DivergedError:
            return Trial(settings, 0.0, 0.0, math.inf)
        except NotSplitError as error:  # A copy of another framework's step is like a worker's.
            raise FallbackError(error.reason) from None
        finally:
            positions.set_order_state(self._data, self._order)
        if result.fallback is not None:
            raise FallbackError(result.fallback)
        return _summary(settings, recorder.events, is_exact)

    def close(self) -> None:
        if self._wrapper is not None:
            self._wrapper.close()


def _copy_for_a_trial(config: WrapperConfig, settings: dict[str, Any]) -> WrapperConfig:
    """With copies of what is trained, and without scheduler, listeners and checkpoints."""
    with config.job(config.chosen()).naming_what_fails_to_pickle(optimizer=config.optimizer):
        model, optimizer, functions = pickling.copied(
            (config.model, config.optimizer, config.functions)
        )
    quiet = {"progress": False, "report_score_after_averaging": False, "warm_start": 0}
    mode = {"training_mode": config.chosen().training_mode}
    return WrapperConfig(
        model,
        make_optimizer(optimizer, model),
        functions=functions,
        settings={"seed": 0} | config.given() | quiet | mode | settings,
        parts=config.parts,
        table_placement=config.table_placement,
        split=config.split,
    )


def _warm_ups(optimizer: Any, steps: float) -> dict[int, LambdaLR]:
    """In place of the user's schedule, of which a trial would see only the very beginning."""
    for group in (group for each in optimizers_in(optimizer) for group in each.param_groups):
        group["initial_lr"] = group.get("max_lr", group.get("initial_lr", group["lr"]))
    rising = max(steps * _WARM_UP, 1)
    return {
        number: LambdaLR(each, lambda step: min((step + 1) / rising, 1.0))
        for number, each in enumerate(optimizers_in(optimizer))
    }


def _summary(settings: dict[str, Any], events: list[Event], is_exact: bool) -> Trial:
    rounds = list(itertools.pairwise(events))
    # Workers check the split at steps 2, 4, 8..., which a long fit hardly notices.
    timed = [r for r in rounds[UNTIMED_ROUNDS:] if not is_exact or r[1].rounds.bit_count() > 1]

    def total(name: str) -> float:
        return sum(getattr(end, name) - getattr(start, name) for start, end in timed or rounds[-1:])

    seconds = max(total("training_seconds"), 1e-9)
    tail = [
        (each.samples - before.samples, each.loss)
        for before, each in rounds
        if each.batches > events[-1].batches * (1 - _TAIL) and not math.isnan(each.loss)
    ]
    samples = sum(count for count, _ in tail)
    loss = sum(count * each for count, each in tail) / samples if samples else math.inf
    return Trial(settings, total("batches") / seconds, total("samples") / seconds, loss)

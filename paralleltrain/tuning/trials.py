"""Short fits on copies of a Builder's objects, all from the same start and on the same batches."""

import bisect
import itertools
import math
from collections.abc import Sequence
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
# For a trial whose length is not known beforehand.
_WARM_UP_STEPS = 20


class Trial(NamedTuple):
    settings: dict[str, Any]
    batches_per_second: float
    samples_per_second: float
    #: The mean over the last third; infinite if training diverged.
    loss: float
    #: After each round, the batches so far, and what `loss` would have been had it ended there.
    curve: Sequence[tuple[int, float]] = ()

    @property
    def seconds(self) -> float:
        return self.curve[-1][0] / self.batches_per_second if self.curve else 0.0

    def seconds_to(self, loss: float) -> float:
        """At its steady speed, which leaves out the slow first rounds."""
        batches = next((count for count, each in self.curve if each <= loss), math.inf)
        return batches / self.batches_per_second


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

    @property
    def is_following(self) -> bool:
        """Whether this is a rank other than 0, which is told what rank 0 has measured."""
        return self._wrapper is not None and self._wrapper.rank != 0

    def run(
        self, settings: dict[str, Any], seconds: float, batches: int | None = None, notice: str = ""
    ) -> Trial:
        """Train for about so long, or else for exactly `batches`. Raises FallbackError."""
        try:
            config = _copy_for_a_trial(self._config, settings)
        except NotPicklableError as error:
            if self._config.chosen().is_exact:
                raise FallbackError(str(error)) from error
            raise
        is_exact = config.chosen().is_exact
        self.is_adversarial = config.is_adversarial(config.optimizer)
        limit = seconds if batches is None else math.inf
        expects_workers = is_exact and config.names_workers and not config.is_distributed
        recorder = _Recorder(limit, expects_workers)
        builder = ParallelWrapper.Builder.from_config(config).listeners(recorder)
        if config.is_distributed:
            builder.scheduler(_warm_ups(config.optimizer, _WARM_UP_STEPS))
        elif not is_exact:  # There, only speed counts, and any rate will do.
            steps = (batches or 0) / config.chosen().accumulate
            builder.scheduler(_warm_ups(config.optimizer, steps * _WARM_UP))
        if config.is_distributed:
            self.close()
        wrapper = self._wrapper = builder.build(reuse=self._wrapper)

        def measure() -> list[Any] | str:
            """A Trial's figures, or why the job falls back."""
            if notice:
                print(notice, flush=True)
            try:
                result = wrapper.fit(self._data, epochs=None, max_batches=batches)
            except DivergedError:
                return [0.0, 0.0, math.inf]
            except NotSplitError as error:  # A copy of another framework's step is like a worker's.
                return error.reason
            finally:
                positions.set_order_state(self._data, self._order)
            return result.fallback or _figures(recorder.events, is_exact)

        if isinstance(measured := wrapper.run_on_rank_zero("tune", measure), str):
            raise FallbackError(measured)
        return Trial(settings, *measured)

    def close(self) -> None:
        if self._wrapper is not None:
            self._wrapper.close(keep_hosts=True)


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
        listening=config.listening,
        cluster=config.cluster,
    )


def _warm_ups(optimizer: Any, rising: float) -> dict[int, LambdaLR]:
    """In place of the user's schedule, of which a trial would see only the very beginning."""
    for group in (group for each in optimizers_in(optimizer) for group in each.param_groups):
        group["initial_lr"] = group.get("max_lr", group.get("initial_lr", group["lr"]))
    return {
        number: LambdaLR(each, lambda step: min((step + 1) / max(rising, 1), 1.0))
        for number, each in enumerate(optimizers_in(optimizer))
    }


def _figures(events: list[Event], is_exact: bool) -> list[Any]:
    rounds = list(itertools.pairwise(events))
    # Workers check the split at steps 2, 4, 8..., which a long fit hardly notices.
    timed = [r for r in rounds[UNTIMED_ROUNDS:] if not is_exact or r[1].rounds.bit_count() > 1]

    def total(name: str) -> float:
        return sum(getattr(end, name) - getattr(start, name) for start, end in timed or rounds[-1:])

    seconds = max(total("training_seconds"), 1e-9)
    speeds = total("batches") / seconds, total("samples") / seconds
    curve = _curve(rounds)
    return [*speeds, curve[-1][1] if curve else math.inf, curve]


def _curve(rounds: Sequence[tuple[Event, Event]]) -> list[tuple[int, float]]:
    batches = [end.batches for _, end in rounds]
    samples, sums, curve = [0], [0.0], []
    for start, end in rounds:
        count = 0 if math.isnan(end.loss) else end.samples - start.samples
        samples.append(samples[-1] + count)
        sums.append(sums[-1] + (count * end.loss if count else 0))
        first = min(bisect.bisect(batches, end.batches * (1 - _TAIL)), len(sums) - 1)
        in_tail = samples[-1] - samples[first]
        curve.append((end.batches, (sums[-1] - sums[first]) / in_tail if in_tail else math.inf))
    return curve

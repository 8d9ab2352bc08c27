"""Opening passes over the data, and fitting each segment to how the data may be read."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from paralleltrain.driver.plan import Plan
from paralleltrain.driver.segment import SegmentPlan
from paralleltrain.driver.workers import Workers
from paralleltrain.errors import SideEffectError
from paralleltrain.input.cursor import Cursor
from paralleltrain.input.dependence import Dependence
from paralleltrain.input.indices import has_fixed_order
from paralleltrain.input.positions import DataPosition
from paralleltrain.input.references import Snapshot
from paralleltrain.input.seeds import ContinuedRandom, PrivateRandom, derive_seed
from paralleltrain.listeners.base import hooks_named
from paralleltrain.state.train_state import TrainState

#: A collate_fn is taken to make at most so many times more of any batch than of the first.
_MOST_GROWTH = 8


class Reading:
    """Where a method takes `workers`, they are those that train or soon will, if any."""

    def __init__(self, state: TrainState, plan: Plan) -> None:
        self._state, self._passes, self._settings = state, state.passes, plan.settings
        self._loaders = plan.loading_processes
        self._passes.random = ContinuedRandom() if plan.settings.seed is None else None
        self._is_first_of_call = True
        self._dependence: Dependence | None = None
        self._listener_ids: list[int] = []

    @property
    def fallback(self) -> str | None:
        """Why this call's data needs a plain loop, if it does."""
        found = self._dependence
        if found is None or not self._state.job.is_exact:
            return None
        if found.path_to_model is not None:
            return (
                f"The data refers to the model or its optimizer, as {found.path_to_model}, so each "
                "batch may depend on the step before it. If it does not, leave that reference out."
            )
        if found.written_for_step is not None:
            return (
                f"The data changes {found.written_for_step}, which the step can read. Put that "
                "value in the batch instead."
            )
        return None

    def writes_for_step(self, cursor: Cursor, group: int) -> bool:
        """Before a segment on workers. While that is in doubt, it reads the next round to see."""
        if (found := self._dependence) is None:
            return False
        found.look()
        if found.is_watched and not cursor.index_lists:
            cursor.background = False
            found.written_by(lambda: cursor.read_ahead(1, lambda: None))
            rest = functools.partial(cursor.read_ahead, self._batches_in_round(group), lambda: None)
            if not self._state.job.is_exact and (path := found.written_by(rest)):
                raise SideEffectError(
                    f"The data changes {path} from batch to batch, and the step can read that. "
                    "Put that value in the batch instead, or use the default training mode."
                )
        return found.written_for_step is not None

    def watch(self) -> Snapshot | None:
        """What the training data shares with the run."""
        return None if self._dependence is None else self._dependence.watch()

    def begin_call(self) -> None:
        self._is_first_of_call, self._dependence = True, None

    def pass_over(
        self,
        data: Any,
        seed: int,
        listeners: Sequence[Any],
        workers: Workers | None,
        forget_dataset: Callable[[], None],
    ) -> Cursor:
        """The unfinished pass over `data`, or a new one."""
        state, passes = self._state, self._passes
        if (cursor := passes.find(data)) is None:
            if passes.epochs.begin_pass(data, self._is_first_of_call):
                forget_dataset()
            seed = derive_seed(seed, "pass", state.passes_begun)
            random = passes.random.for_pass() if passes.random else None
            cursor = self._begin_pass(data, seed, random, workers)
            state.passes_begun += 1
        self._is_first_of_call = False
        cursor.probe()
        ids = list(map(id, listeners))
        if self._dependence is None or ids != self._listener_ids:
            if self._dependence is not None:
                forget_dataset()
            self._dependence, self._listener_ids = self._dependence_of(data, listeners), ids
        self._dependence.begin_pass()
        return cursor

    def resume_pass(
        self, data: Any, workers: Workers | None, start: DataPosition, random: PrivateRandom | None
    ) -> Cursor:
        cursor = self._begin_pass(data, start.seed, random, workers, start)
        if workers:
            workers.forget_dataset()  # Listeners are yet to be told that the fit starts.
        return cursor

    def _begin_pass(
        self,
        data: Any,
        seed: int,
        random: PrivateRandom | None,
        workers: Workers | None,
        start: DataPosition | None = None,
    ) -> Cursor:
        cursor = self._open(data, seed, not workers or workers.share(data), random, start)
        self._passes.add(cursor)
        return cursor

    @contextlib.contextmanager
    def for_task(self, data: Any, seed: int, index_lists: bool) -> Iterator[Cursor]:
        continued = self._passes.random
        with (
            continued.for_task() if continued else contextlib.nullcontext() as random,
            contextlib.closing(self._open(data, seed, index_lists, random)) as cursor,
        ):
            cursor.probe()
            yield cursor

    def fitted(self, cursor: Cursor, segment: SegmentPlan, group: int | None) -> SegmentPlan:
        """The segment, cut short where reading must wait for it. `group` counts its workers."""
        if group is not None and (dependence := self._dependence) is not None:
            cursor.loads_in_driver = dependence.is_loaded_in_driver
            may_be_lost = segment.is_checkpointed and not cursor.can_store_buffer
            is_fixed = cursor.index_lists and has_fixed_order(cursor.data)
            cursor.reads_ahead = is_fixed or (dependence.allows_reading_ahead and not may_be_lost)
            if dependence.pauses_each_round or may_be_lost:
                segment = dataclasses.replace(segment, pause_after=1)
        elif self._dependence is not None and self._dependence.meets_passing:
            segment = dataclasses.replace(segment, may_report_late=False)
        cursor.counts_loaded = False
        if segment.max_samples == math.inf or not (sizes := cursor.collated_sizes()):
            return segment
        # Far from the limit, indices stand for samples. Near it, the driver loads and counts.
        indices, samples = sizes
        safe = segment.max_samples / (_MOST_GROWTH * max(samples / indices, 1))
        cursor.counts_loaded = safe < 2 * indices * self._batches_in_round(group or 1)
        most = min(segment.pause_after_samples, math.inf if cursor.counts_loaded else safe / 2)
        return dataclasses.replace(segment, pause_after_samples=most)

    def _batches_in_round(self, group: int) -> int:
        turns = 1 if self._settings.full_batch else group
        return turns * self._settings.averaging_frequency * self._settings.accumulate

    def _dependence_of(self, data: Any, listeners: Sequence[Any]) -> Dependence:
        state, job = self._state, self._state.job
        hooks: dict[bool, list[Any]] = {True: [], False: []}
        for each in listeners:
            waits = bool(getattr(each, "needs_weights", True))
            hooks[waits] += hooks_named("on_round_end", [each])
            hooks[True] += hooks_named("on_checkpoint", [each])
        trained = [*job.modules(), *state.optimizers, *state.schedulers]
        steps = [job.train_step, job.loss_step, job.loss, job.batch_weight, job.model]
        steps += [job.transform_batch, *job.metrics.values()]
        return Dependence(data, trained, steps, hooks[True], hooks[False])

    def _open(
        self,
        data: Any,
        seed: int,
        index_lists: bool,
        random: PrivateRandom | None,
        start: DataPosition | None = None,
    ) -> Cursor:
        splitter = self._state.job.splitter
        if splitter and self._state.job.is_exact and splitter.marks is None:
            splitter = None  # It refuses batches that this process can still train on.
        return Cursor(
            data,
            seed,
            index_lists=index_lists,
            random=random,
            start=start,
            splitter=splitter,
            loaders=self._loaders,
        )

"""Keeping the workers' replicas up to date with the `TrainState`."""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from paralleltrain.compat.openmp import on_one_thread
from paralleltrain.compat.tensor_internals import write_count
from paralleltrain.config.job_checks import check_finite
from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.launch.pool import Pool
from paralleltrain.optim.views import with_views
from paralleltrain.protocol import messages
from paralleltrain.protocol.runtime_env import RuntimeEnv
from paralleltrain.protocol.synchronous import SynchronousMemory
from paralleltrain.serialization import pickling
from paralleltrain.state.frozen import is_frozen
from paralleltrain.state.hyperparameters import is_constant, read_settings
from paralleltrain.state.layout import SnapshotId
from paralleltrain.state.model_state import BUFFER, OPTIMIZER, PARAMETER, STRATEGY, Key, only
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.state.reachable.detector import ChangeDetector
from paralleltrain.state.reachable.places import checksum
from paralleltrain.state.snapshots import SnapshotStore
from paralleltrain.state.structure import structure_digest
from paralleltrain.state.train_state import TrainState
from paralleltrain.state.values import same_value
from paralleltrain.worker.spec import ReplicaUpdate, TrainingSpec
from paralleltrain.worker.strategies.base import Strategy
from paralleltrain.worker.task import Loan


class _Built(NamedTuple):
    """What the replicas were built from."""

    strategy: Strategy
    memory: SynchronousMemory | None
    digest: bytes | None


class _Outline(NamedTuple):
    """Of the job: all but the values of its tensors and large arrays."""

    stream: bytes
    #: The tensors that no snapshot has, and the large arrays.
    tensors: list[torch.Tensor]
    buffers: list[memoryview]
    #: While this finds no change, the outline holds, and is not made again.
    detector: ChangeDetector | None


class Replicas:
    """Sends only the values that the user has changed, or else has the replicas built anew."""

    def __init__(
        self, state: TrainState, pool: Pool, store: SnapshotStore, tables: TableManager
    ) -> None:
        self._state, self._pool, self._store, self._tables = state, pool, store, tables
        self._built: _Built | None = None
        #: The user may have changed something since the last segment.
        self.is_stale = True
        #: The last round that they trained since they were last sent anything.
        self.snapshot: SnapshotId | None = None
        self._can_take_update = self._runs_users_code = False
        #: The weights to which a task has given the user's values of that moment.
        self._overwritten: set[Key] = set()
        self._checksums: dict[tuple[int, int, int], object] = {}
        self._outline: _Outline | None = None
        self._environment: RuntimeEnv | None = None

    def forget(self) -> None:
        """They must be built anew."""
        self._built, self.snapshot, self.is_stale = None, None, True
        self._outline = None

    def are_current(self, strategy: Strategy) -> bool:
        """Whether they are up to date, and use this strategy."""
        is_changed = self.is_stale or self._overwritten
        return not is_changed and self._built is not None and self._built.strategy is strategy

    def check(self) -> bool:
        """Before `load`: whether the job differs from what they were built from in values only.

        Meanwhile the workers check their own copies.
        """
        self._can_take_update = False
        if self._built is None or self._built.digest is None:
            return False
        if self.snapshot is not None:
            self._pool.send_now(messages.CheckReplica())
        is_same = self._built.digest == self._digest()
        self._can_take_update = self.snapshot is not None and all(self._pool.answers())
        return is_same

    def load(
        self,
        strategy: Strategy,
        memory: SynchronousMemory | None,
        lr_factor: float,
        is_checkpointed: bool,
        has_same_structure: bool,
    ) -> list[OpenRound]:
        """Bring them up to date, and return the open rounds that they go on from, if any."""
        state = self._state
        if strategy.owns_weights:
            check_finite(state.job, state.optimizer)
        reopened = state.take_reopened()
        now = self._built
        if not has_same_structure or now is None or now[:2] != (strategy, memory):
            now = _Built(strategy, memory, self._digest())
        if not reopened and now == self._built and (update := self._update(now)):
            packed = pickling.dump_shared(update, with_variables=False)
            ref = self._pool.objects.put("changes", *packed)
            command = messages.UpdateReplica(RuntimeEnv.capture(), ref, is_checkpointed)
            self._pool.send_now(command)
        else:
            self._build(now, lr_factor, reopened, is_checkpointed)
        self._built, self.snapshot, self.is_stale = now, None, False
        self._checksums, self._overwritten = {}, set()
        self._outline = self._environment = None
        return reopened or []

    def lend(self) -> tuple[dict[int, tuple[Any, ...]], bool]:
        """For a task: by their ids, what stands for the weights that it takes from the replicas.

        Also returns whether the workers must drop those, as they will be built anew in any case.
        """
        state, built, has_devices = self._state, self._built, self._pool.has_devices
        if built is None or self.snapshot is None or built.strategy.shares_weights:
            return {}, has_devices and built is None
        changed: set[Key] = set()
        may_differ = self.is_stale or self._runs_users_code or with_views(state.optimizers)
        if may_differ or self._overwritten or built.digest is None:
            if not has_devices:  # Comparing would take as long as copying.
                return {}, False
            if built.digest is None or built.digest != self._digest():
                if drops := self.is_stale:
                    self.forget()
                return {}, drops
            changed = self._changed_keys(PARAMETER) | self._overwritten
        # Under a rule, each worker's weights may differ from the agreed ones.
        owned = state.model_state.weights() if built.strategy.owns_weights else {}
        lent = {
            key: each
            for key, each in only(state.model_state.scan(), PARAMETER).items()
            if key not in owned and type(each) is nn.Parameter
            if has_devices or (each.requires_grad and each.nbytes >= pickling.SHARED_BUFFER_BYTES)
        }
        self._overwritten = changed & lent.keys()
        values = {key: _on_host(lent[key]) for key in self._overwritten}
        return {
            id(each): (Loan.borrow, (key, each.requires_grad, values.get(key)))
            for key, each in lent.items()
        }, False

    @contextlib.contextmanager
    def noticing_changes(self) -> Iterator[None]:
        """Around user code that runs between segments: what it changes reaches the workers."""
        self.is_stale |= self.snapshot is None
        before = None if self.is_stale else self._fingerprint(reads_all=False)
        was_running, self._runs_users_code = self._runs_users_code, True
        try:
            yield
        finally:
            self._runs_users_code = was_running
        if self.is_stale or not self._pool.is_open:
            return
        is_changed = self._fingerprint(reads_all=True) != before or self._changed_keys()
        if is_changed or self._tables.has_stale_copies():
            self.is_stale, self._state.open_rounds = True, None

    def _build(
        self,
        built: _Built,
        lr_factor: float,
        reopened: list[OpenRound] | None,
        is_checkpointed: bool,
    ) -> None:
        state, job, tables = self._state, self._state.job, self._tables
        if reopened:
            tables.reopen(state.model_state, [each.values for each in reopened])
        tables.refresh(self._pool)
        spec = TrainingSpec(
            job=job,
            optimizer=state.optimizer,
            strategy=built.strategy,
            lr_factor=lr_factor,
            scalers=state.model_state.scalers,
            worker_states=state.per_worker.get(),
            has_own_optimizers=state.per_worker.has_optimizers,
            open_rounds=reopened,
            is_first=not state.counters.all_batches,
        )
        moments = state.model_state.optimizer_state() if built.strategy.shards_optimizer else {}
        on_host = {id(each): (torch.as_tensor, (_on_host(each),)) for each in moments.values()}
        state.modules_needed = list(dict.fromkeys(state.modules_needed + spec.slow_imports))
        with job.naming_what_fails_to_pickle(optimizer=state.optimizer):
            packed = pickling.dump_shared(spec, {**on_host, **tables.proxies()})
        ref = self._pool.objects.put("model", *packed, job.frozen_addresses())
        access, environment = tables.access(is_for_training=True), RuntimeEnv.capture()
        fields = access, built.memory, spec.slow_imports, is_checkpointed
        self._pool.post_to_all(messages.LoadTraining(environment, ref, *fields))

    def _update(self, built: _Built) -> ReplicaUpdate | None:
        """None if the replicas cannot take one."""
        if built.digest is None or self.snapshot is None or not self._can_take_update:
            return None
        model_state, per_worker = self._state.model_state, self._state.per_worker
        current, changed = model_state.scan(), self._changed_keys() | self._overwritten
        tensors = {key: current[key] for key in changed if key[0] != OPTIMIZER}
        strategy_states = None
        if built.strategy.owns_weights and only(tensors, PARAMETER):
            # Each worker's weights may differ from the agreed ones, and then move by as much.
            tensors |= model_state.weights()
            strategy_states = [only(each, STRATEGY) for each in per_worker.get()]
        is_optimizer_changed = any(key[0] == OPTIMIZER for key in changed)
        moments = only(current, OPTIMIZER) if is_optimizer_changed else {}
        moments = {key: _on_host(each) for key, each in moments.items()}
        settings = read_settings(self._state.optimizers)
        return ReplicaUpdate(
            strategy=built.strategy,
            tensors={key: _on_host(each) for key, each in tensors.items()},
            optimizer_state=moments if is_optimizer_changed else None,
            strategy_states=strategy_states,
            local_state=model_state.local_state(),
            local_states=per_worker.local(),
            settings={key: value for key, value in settings.items() if is_constant(value)},
            modes=[module.training for module in model_state.modules],
        )

    def _changed_keys(self, *kinds: str) -> set[Key]:
        """What differs from the last snapshot, of these kinds or all. No frozen tensor does."""
        assert self.snapshot is not None
        current, committed = self._state.model_state.scan(), dict(self._store.read(self.snapshot))
        is_shared = self._built is not None and self._built.strategy.shares_weights
        keys = committed.keys() | (() if is_shared else only(current, OPTIMIZER))
        keys = {key for key in keys if key[0] in kinds or not kinds}
        with on_one_thread():
            return {key for key in keys if not same_value(current.get(key), committed.get(key))}

    def _digest(self) -> bytes | None:
        state = self._state
        if state.job.table_placement:  # Their lookups are bound to a store that each call opens.
            return None
        tensors = only(state.model_state.scan(), PARAMETER, BUFFER)
        tensors = {key: each for key, each in tensors.items() if not is_frozen(key, each)}
        storages = {each.untyped_storage().data_ptr() for each in tensors.values()}
        tracked = {
            id(each): (
                key,
                each.data_ptr(),
                each.shape,
                each.stride(),
                each.dtype,
                each.requires_grad,
            )
            for key, each in tensors.items()
        }
        parts = state.job, state.optimizers, state.model_state.irregular_state()
        return structure_digest(
            parts, state.model_state, tracked, with_variables=True, storages=storages
        )

    def _fingerprint(self, reads_all: bool) -> Any:
        """Quicker than a digest, as it reads only what no snapshot has.

        Args:
            reads_all: Otherwise a tensor that torch has not written to keeps its last checksum.
        """
        if (outline := self._current_outline(reads_all)) is None:
            return None
        unread = {(id(each), each.data_ptr(), write_count(each)): each for each in outline.tensors}
        last = {} if reads_all else self._checksums
        with on_one_thread():
            self._checksums = {k: last[k] if k in last else checksum(v) for k, v in unread.items()}
        arrays = list(map(zlib.crc32, outline.buffers))
        if reads_all or outline.detector is None or self._environment is None:
            self._environment = RuntimeEnv.capture()
        return outline.stream, outline.detector, self._checksums, arrays, self._environment

    def _current_outline(self, is_after_users_code: bool) -> _Outline | None:
        last, job, model_state = self._outline, self._state.job, self._state.model_state
        if last and last.detector and not last.detector.has_changed(is_after_users_code):
            return last
        optimizers = model_state.stateful_optimizers
        # Steps carry the hyperparameters.
        groups = [[group["params"] for group in each.param_groups] for each in optimizers]
        parts = job, groups, [each.state for each in optimizers], model_state.irregular_state()
        try:
            stream, contents = pickling.fingerprint_and_contents(parts)
        except Exception:  # The next load says what does not pickle.
            return None
        everything, held = model_state.scan(with_placed=True), model_state.scan()
        known = {id(v) for key, v in everything.items() if key not in held or not is_frozen(key, v)}
        # In the other modes, a needless update could change the bits.
        detector = None
        if job.is_exact and (last is None or last.detector is not None):
            detector = ChangeDetector(job, optimizers, known)
        unread = [each for each in contents.tensors if id(each) not in known]
        is_useful = detector is not None and detector.is_complete
        outline = _Outline(stream, unread, contents.large_buffers, detector if is_useful else None)
        self._outline = outline if is_useful else _Outline(b"", [], [], None)
        return outline


def _on_host(value: Any) -> Any:
    """A tensor from the driver's device would arrive on the worker's, beside what it replaces."""
    return value.detach().cpu() if isinstance(value, torch.Tensor) else value

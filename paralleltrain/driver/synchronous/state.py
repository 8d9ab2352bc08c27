"""What the driver sets aside, and takes back, for a group of synchronous workers."""

from paralleltrain.compat.tensor_internals import gradient_hooks
from paralleltrain.config.sharing import can_shard_optimizers, can_share_weights
from paralleltrain.driver.synchronous.weights import LentWeights, trained_entries
from paralleltrain.embeddings.ids import tables_in
from paralleltrain.errors import NotPicklableError, NotSplitError
from paralleltrain.launch.pool import Pool
from paralleltrain.protocol.synchronous import ChangeStore, SynchronousMemory
from paralleltrain.serialization import pickling, wire
from paralleltrain.state.hyperparameters import write_settings
from paralleltrain.state.layout import Entry, SnapshotId, flat_buffer_size
from paralleltrain.state.model_state import PARAMETER, only
from paralleltrain.state.train_state import TrainState
from paralleltrain.worker.strategies.base import Strategy
from paralleltrain.worker.strategies.device_sharded import DeviceSharded
from paralleltrain.worker.strategies.replicated import Replicated
from paralleltrain.worker.strategies.sharded import Sharded

# Only what is written of it takes memory. LBFGS keeps some 200 copies of the weights there.
_CHANGES_BYTES, _CHANGES_COPIES = 1 << 26, 256


def obstacle_in(state: TrainState) -> NotSplitError | None:
    """What the driver can see for itself to keep a job from the workers."""
    job = state.job
    try:
        with job.naming_what_fails_to_pickle(optimizer=state.optimizer):
            pickling.fingerprint((job, state.optimizer))
    except NotPicklableError as error:
        return NotSplitError(str(error))
    for parameter in job.parameters():
        if any(gradient_hooks(parameter)):
            return NotSplitError(
                f"{job.parameter_names()[id(parameter)]} has a gradient hook, which on a worker "
                "would see only a part's gradient. Change gradients in a train_step instead."
            )
    return None


class SynchronousState:
    """Chooses between one copy of the weights and replicas, and keeps the memory for either.

    Args:
        shared_rows: The most workers that share one host's memory, or 0.
    """

    def __init__(self, state: TrainState, pool: Pool, shared_rows: int, may_share: bool) -> None:
        self._state, self._pool, self._file = state, pool, pool.file
        self._rows, self._may_share = 0 if pool.has_devices else shared_rows, may_share
        self._replicated, self._sharded = Replicated(pool.has_devices), Sharded()
        self._device_sharded = DeviceSharded()
        self._memory: SynchronousMemory | None = None
        self._weights: LentWeights | None = None

    def prepare(self, has_same_structure: bool) -> tuple[Strategy, SynchronousMemory]:
        """For the user's objects as they are now. The workers must be idle."""
        if not has_same_structure and (obstacle := obstacle_in(self._state)):
            raise obstacle
        state, memory = self._state, self._memory
        if not self._can_share(has_same_structure):
            entries = self._gradient_entries()
            if memory is None or memory.weights or memory.entries != entries:
                self.free()
                size = self._rows * flat_buffer_size(entries)
                is_unused_here = self._pool.is_headless
                gradients = self._file.allocate(size, is_unused_here) if self._rows > 1 else None
                memory = SynchronousMemory(
                    self._allocate_changes(entries), None, entries, gradients
                )
            self._memory = memory
            may_shard = self._may_share and self._pool.has_devices and self._pool.size > 1
            if may_shard and can_shard_optimizers(state.job, state.optimizers):
                return self._device_sharded, memory
            return self._replicated, memory
        if memory is None or self._weights is None or not self._weights.fits():
            self.free()
            self._weights = LentWeights(state, self._pool)
            memory = SynchronousMemory(self._allocate_changes(()), self._weights.layout)
        self._memory = memory
        self._weights.take_in()
        return self._sharded, memory

    def begin_segment(self) -> None:
        if self._weights is not None:
            self._weights.take_in()

    def commit(self, snapshot: SnapshotId) -> None:
        if self._weights is not None:
            self._weights.commit(snapshot.half)

    def salvage_changes(self, snapshot: SnapshotId) -> None:
        """Take what the workers would have reported at the segment's end."""
        assert self._memory is not None
        settings, local = wire.decode(self._memory.changes.read(self._file.fd, snapshot.half))
        write_settings(self._state.optimizers, settings)
        self._state.model_state.set_local_state(local)

    def free(self) -> None:
        """The user's tensors get their own memory back."""
        if self._weights is not None:
            self._weights.close()
        if self._memory is not None:
            for block in filter(None, (self._memory.changes.block, self._memory.gradients)):
                self._file.release(block)
        self._memory = self._weights = None

    def _can_share(self, has_same_structure: bool) -> bool:
        job, optimizers = self._state.job, self._state.optimizers
        if not (self._may_share and can_share_weights(job, optimizers, self._pool.placement)):
            return False
        if has_same_structure and self._weights is not None and self._weights.fits():
            return True
        aliased = set(map(id, pickling.aliased_in(job)))
        return aliased.isdisjoint(map(id, trained_entries(self._state)[1]))

    def _gradient_entries(self) -> tuple[Entry, ...]:
        tables = set(map(id, tables_in(self._state.job.named_roots()).values()))
        parameters = only(self._state.model_state.scan(), PARAMETER).items()
        return tuple(
            Entry.of(key, each)
            for key, each in parameters
            if each.requires_grad and id(each) not in tables
        )

    def _allocate_changes(self, entries: tuple[Entry, ...]) -> ChangeStore:
        size = _CHANGES_BYTES + _CHANGES_COPIES * flat_buffer_size(entries)
        return ChangeStore(self._file.allocate(2 * size, is_sparse=True))

"""The interface between a worker's replica and the way in which replicas stay in step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.diagnostics.timing import PhaseTimer
from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.protocol.synchronous import SynchronousMemory
from paralleltrain.state.layout import as_tensor
from paralleltrain.state.model_state import Key, ModelState
from paralleltrain.sync.flat_buffers import Contribution, FlatBuffer, shares_of
from paralleltrain.sync.group import Group
from paralleltrain.transport.collective import Collective
from paralleltrain.worker.finite import FiniteCheck
from paralleltrain.worker.on_device.shards import OptimizerShards


@dataclass(frozen=True)
class Context:
    """What a strategy works with on its worker."""

    optimizers: Sequence[Optimizer]
    #: The parameters that those train, and of them the ones that `owns_weights` is about: all but
    #: sparse embedding tables, which are exchanged row by row.
    weights: Mapping[Key, torch.Tensor]
    dense_weights: Mapping[Key, torch.Tensor]
    collective: Collective
    #: Where flat buffers lie if they can; None for the host.
    device: torch.device | None
    status: WorkerStatus
    timer: PhaseTimer
    finite: FiniteCheck
    #: Must be told of a gradient that did not come from this worker's own backward pass.
    note_gradient: Callable[[Key, torch.Tensor], None]
    state: ModelState
    model_device: torch.device
    #: The shared file, and in the synchronous mode what the driver has set aside in it.
    fd: int
    memory: SynchronousMemory | None
    #: The hyperparameters and local state that this segment's steps have changed, as a message.
    encode_changes: Callable[[], bytes]
    #: The optimizers' state, if the strategy `shards_optimizer`.
    shards: OptimizerShards | None


@dataclass(slots=True)
class RoundEnd:
    """The end of a round, which every worker reaches, even one that has had no batch."""

    collective: Collective
    #: What each worker has trained in the round, by rank.
    contributions: Sequence[Contribution]
    #: The flat buffers of the weights, if the strategy `owns_weights`, and of all other state.
    owned: Sequence[FlatBuffer]
    others: Sequence[FlatBuffer]
    #: The half of the snapshot store that the buffers' `snapshot` arrays lie in.
    half: int
    #: The round has no batches, and only serves to share what has been held back.
    is_flush: bool
    metrics: MetricAccumulator
    #: For `snapshot`: of the state that is in no flat buffer, and on which replicas must agree.
    checksum: int = 0
    #: For a strategy that `shares_weights`: theirs in the new moving average, which it keeps up.
    ema_share: float = 0.0

    @property
    def weights(self) -> list[torch.Tensor]:
        """`owned` as one flat tensor for each dtype. Change them in place."""
        if not self.owned:
            raise TypeError("Only a strategy that sets owns_weights = True gets round.weights.")
        return [as_tensor(each.values).view(each.dtype) for each in self.owned]

    @property
    def share(self) -> float:
        """This worker's part of what all have trained in the round."""
        return shares_of(self.contributions, range(self.collective.size))[self.collective.rank]

    @property
    def group(self) -> Group:
        return Group(self.collective, self.share)


class Strategy(ABC):
    """How replicas stay in step. To write one, start from `Averaging`.

    A step calls `before_step`, and then `after_backward` and `optimizer_step` for each optimizer.
    Workers need not take equally many steps in a round, so these hooks can talk to other workers
    only if `join` makes up for that, as in `JointSteps`.

    At a round's end every worker calls `note_totals`, `join`, `before_exchange`, `end_round`,
    perhaps `snapshot`, and `after_exchange`.
    """

    #: The strategy keeps the trained weights in step itself, and gets them apart from other state.
    owns_weights = False
    #: Optimizer state stays with each worker, and is not among the flat buffers of a round.
    private_optimizer = False
    #: It holds updates back, and so needs a last round, with `is_flush`, to end an epoch or a fit.
    needs_flush = False
    #: The names of the tensors that each worker keeps for each weight; see `state_dict`.
    buffers: Sequence[str] = ()
    #: It calls `optimizer.step` itself, whose first call has slow imports.
    calls_optimizer = False
    #: Every replica has the same state after each step, also what no flat buffer can hold.
    are_replicas_equal = False
    #: The trained weights and their optimizer state are the driver's own, and in no snapshot.
    shares_weights = False
    #: The ids of those weights.
    shared_weights: Collection[int] = ()
    #: The replicas are equal and on devices, so their state needs no flat buffers.
    is_on_devices = False
    #: Each worker has only its share of the optimizers' state, which is in `context.shards`.
    shards_optimizer = False

    context: Context
    #: Where the owned weights' flat buffers lie; None for the host.
    device: torch.device | None = None

    @property
    def name(self) -> str:
        """A checkpoint can be resumed only under a strategy of the same name."""
        return type(self).__name__

    def regroup(
        self, states: Sequence[dict[str, torch.Tensor]], workers: int
    ) -> list[dict[str, torch.Tensor]]:
        """In the driver: from each worker's `buffers` for one weight, those of a new group."""
        return [states[rank % len(states)] for rank in range(workers)]

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        """Begin on a worker. `state` is empty, or an earlier `state_dict`: copy what you keep."""
        self.context = context

    def close(self) -> None:  # noqa: B027
        """Undo what `setup` has done to the model, as another takes over or the replica goes."""

    def state_dict(self) -> dict[Key, torch.Tensor]:
        """This worker's own state, which survives deaths and goes into checkpoints.

        `setup` must make all of it. Each of the `buffers` goes under the key
        `(STRATEGY, its name, *the weight's key)`, and other values, by `encode_notes`, under
        `(STRATEGY, a name)`.
        """
        return {}

    def before_step(self, weight: float) -> None:  # noqa: B027
        """`weight` is what the step's batches count for, usually their number of samples."""

    def weigh_step(self, weight: float) -> None:  # noqa: B027
        """Before `after_backward`: the loss is a mean over so many things, such as tokens."""

    def after_backward(self, optimizer: Optimizer) -> None:  # noqa: B027
        """The gradients for this optimizer's step are complete, and not yet clipped."""

    def optimizer_step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> Any:
        """`step` takes the optimizer's step. Only a `train_step` may pass a closure."""
        return step() if closure is None else step(closure)

    def note_totals(self, totals: MetricAccumulator) -> None:  # noqa: B027
        """This worker's, for the round that is ending. One that is resumed comes in two parts."""

    def join(self) -> bool:
        """Serve workers that are still stepping, and return whether any had to be served."""
        return False

    def before_exchange(self, steps: int) -> None:  # noqa: B027
        """The last moment to change the model or the optimizers other than through flat buffers.

        This worker has taken so many steps in the round.
        """

    @abstractmethod
    def end_round(self, round: RoundEnd) -> None:
        """Bring the flat buffers into step."""

    @abstractmethod
    def snapshot(self, round: RoundEnd) -> None:
        """Write this worker's share of the agreed values to the buffers' `snapshot` arrays.

        The driver's model and a recovery get these. They are costly, so most rounds leave this out.
        """

    @property
    def snapshots_in_exchange(self) -> bool:
        """Whether `end_round` does that for buffers on the host, and then waits for all workers."""
        return False

    def after_exchange(self, round: RoundEnd) -> None:  # noqa: B027
        """Work may now begin in the background, and use the collective until `synchronize`."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for the work in the background."""

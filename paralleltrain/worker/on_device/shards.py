"""Element-wise optimizers on one worker's share of the weights, with the state of that alone."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from paralleltrain.errors import NotSplitError
from paralleltrain.optim.elementwise import SCALAR_STATE
from paralleltrain.state.layout import Entry
from paralleltrain.state.model_state import OPTIMIZER, Key
from paralleltrain.sync.stepping import Stepper
from paralleltrain.worker.on_device.buckets import Bucket, Piece, Scratch, cut, laid_out


class Slice(NamedTuple):
    """A piece of a weight that this worker steps."""

    piece: Piece
    #: What the optimizer takes for a parameter. It lies in the weight's own memory.
    holder: torch.Tensor
    twin: Optimizer
    #: The numbers of its optimizer and of its group in that.
    group: tuple[int, int]
    #: Its place in the sums of the workers' gradients.
    gradient: torch.Tensor

    @property
    def state(self) -> dict[str, torch.Tensor]:
        return self.twin.state[self.holder]


class OptimizerShards:
    """It outlives a call with its replica, whose own optimizers keep only the hyperparameters.

    The steps are torch's own, by a twin of each optimizer that has slices for parameters. They go a
    bucket at a time, so their temporaries are small.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], rank: int, workers: int, device: torch.device
    ) -> None:
        self._optimizers, self._device = optimizers, device
        self._twins = [_twin_of(each) for each in optimizers]
        self._steppers = [Stepper(each, may_fuse=True) for each in self._twins]
        self.weights: list[torch.Tensor] = []
        #: Each has the key of its weight's optimizer state, but for the name.
        self.forms: list[Entry] = []
        groups = []
        for number, optimizer in enumerate(optimizers):
            held = [(n, p) for n, each in enumerate(optimizer.param_groups) for p in each["params"]]
            for position, (group, weight) in enumerate(held):
                if weight.requires_grad:
                    self.weights.append(weight)
                    self.forms.append(Entry.of((OPTIMIZER, number, position), weight))
                    groups.append((number, group))
        self.buckets = cut(dict(enumerate(self.forms)), workers)
        self.scratch = Scratch(self.buckets, device)
        #: For each bucket: the sum of the workers' gradients for this one's share, and its slices.
        self.sums = [
            torch.zeros(each.length // workers, dtype=each.dtype, device=device)
            for each in self.buckets
        ]
        self.slices = [
            [self._slice(each, own, groups[own.number], rank) for own in each.share(rank, workers)]
            for each in self.buckets
        ]
        #: For each bucket, the weights' memory for all its pieces.
        self.parts: list[list[torch.Tensor]] = []
        self._addresses: list[int] = []
        self.follow_weights()

    def follow_weights(self) -> None:
        """A layer may move its weights, as cuDNN's do in `flatten_parameters`."""
        if (addresses := [each.data_ptr() for each in self.weights]) == self._addresses:
            return
        for weight, form in zip(self.weights, self.forms, strict=True):
            if not form.fits(weight) or laid_out(weight, form).data_ptr() != weight.data_ptr():
                raise NotSplitError("A weight has a new layout.", NotSplitError.NEEDS_REPLICAS)
        self._addresses = addresses
        self.parts = [list(map(self._part, each.pieces)) for each in self.buckets]
        for each in self.all_slices():
            each.holder.data = self._part(each.piece)

    def all_slices(self) -> Iterator[Slice]:
        return (each for slices in self.slices for each in slices)

    def step(self, bucket: Bucket) -> None:
        """Step those of its slices whose holders have a gradient."""
        held: dict[tuple[int, int], list[torch.Tensor]] = {}
        for each in self.slices[bucket.number]:
            held.setdefault(each.group, []).append(each.holder)
        for number, twin in enumerate(self._twins):
            own = (key for key in held if key[0] == number)
            twin.param_groups = [self._group(key) | {"params": held[key]} for key in own]
            if twin.param_groups:
                self._steppers[number].step()

    def load(self, values: Mapping[Key, Any]) -> dict[Key, Any]:
        """Replace the state by this worker's share of a whole one, and return the other values."""
        by_weight: dict[Key, dict[str, torch.Tensor]] = {each.key: {} for each in self.forms}
        rest = {}
        for key, value in values.items():
            if key[:3] in by_weight:
                by_weight[key[:3]][key[3]] = value
            else:
                rest[key] = value
        for each in self.all_slices():
            each.state.clear()
            for name, value in by_weight[each.piece.form.key].items():
                each.state[name] = self._own_copy(each, name, value)
        return rest

    def entries(self) -> list[Entry]:
        """The whole tensors of which this worker has a part."""
        found = {}
        for each in self.all_slices():
            for name, value in each.state.items():
                key = (*each.piece.form.key, name)
                is_scalar = name in SCALAR_STATE
                found[key] = (
                    Entry.of(key, value) if is_scalar else each.piece.form._replace(key=key)
                )
        return list(found.values())

    def _own_copy(self, own: Slice, name: str, value: torch.Tensor) -> torch.Tensor:
        if name not in SCALAR_STATE:
            part = own.piece.of(laid_out(value, own.piece.form))
            return torch.empty_like(own.holder, requires_grad=False).copy_(part)
        group = self._group(own.group)
        # Where torch makes them. ASGD alone keeps its numbers on the device in any case.
        is_on_device = group.get("fused") or group.get("capturable") or "lambd" in group
        return value.to(self._device if is_on_device else "cpu", copy=True)

    def _slice(self, bucket: Bucket, piece: Piece, group: tuple[int, int], rank: int) -> Slice:
        holder, total = nn.Parameter(self._part(piece), False), self.sums[bucket.number]
        gradient = piece.within(total, rank * len(total))
        return Slice(piece, holder, self._twins[group[0]], group, gradient)

    def _part(self, piece: Piece) -> torch.Tensor:
        return piece.of(self.weights[piece.number].detach())

    def _group(self, key: tuple[int, int]) -> dict[str, Any]:
        return self._optimizers[key[0]].param_groups[key[1]]


def _twin_of(optimizer: Optimizer) -> Optimizer:
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), state=defaultdict(dict))
    return twin

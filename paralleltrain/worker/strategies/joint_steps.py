"""A `GradientRule` combines the workers' gradients, and all take the same optimizer step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from paralleltrain.diagnostics.timing import Phase, TimedCollective
from paralleltrain.metrics.late import now
from paralleltrain.optim.groups import parameters_in
from paralleltrain.state.hyperparameters import changes, read_settings, write_settings
from paralleltrain.state.model_state import Key
from paralleltrain.sync.flat_buffers import Contribution, FlatBuffer, shares_of
from paralleltrain.sync.group import Group, broadcast, is_same_everywhere
from paralleltrain.sync.rule import GradientRule
from paralleltrain.worker.strategies.base import Context, RoundEnd
from paralleltrain.worker.strategies.rules import RuleStrategy

_NONE, _DENSE, _SPARSE = range(3)


class _Offer(NamedTuple):
    """A worker's wish to step an optimizer."""

    optimizer: int
    weight: float
    #: For each of the optimizer's weights, the form of its gradient.
    forms: bytes
    #: The optimizer's numeric hyperparameters.
    settings: dict[Any, Any]


class JointSteps(RuleStrategy):
    """Makes every `optimizer.step()` one that all workers take, with the same gradients.

    Workers need not step equally often. One that has no batch, skips a step or waits to step
    another optimizer takes the others' step too, and adds nothing to it.
    """

    calls_optimizer = True

    def setup(self, context: Context, state: Mapping[Key, torch.Tensor]) -> None:
        super().setup(context, state)
        self._meeting = Group(TimedCollective(context.collective, context.timer, Phase.WAITING), 0)
        # Taken before a train_step's optimizers are wrapped to call `optimizer_step`.
        self._updates = [each.step for each in context.optimizers]
        self._weights = []
        for optimizer in context.optimizers:
            held = set(map(id, parameters_in(optimizer)))
            self._weights.append(
                {k: each for k, each in context.weights.items() if id(each) in held}
            )
        self._step_weight = 0.0
        #: For each worker, the steps of this round that it took without a batch of its own.
        self._joined = [0] * context.collective.size

    def before_step(self, weight: float) -> None:
        self._step_weight = weight

    def weigh_step(self, weight: float) -> None:
        self._step_weight = weight

    def optimizer_step(
        self, optimizer: Optimizer, step: Callable[..., Any], closure: Callable[[], Any] | None
    ) -> None:
        if closure is not None:
            raise TypeError(
                "optimizer.step(closure) cannot be used while gradients are combined, as in a warm "
                "start or with OneBitAccumulator. Call backward, and then optimizer.step()."
            )
        number = self.context.optimizers.index(optimizer)
        weights = self._weights[number]
        self.context.finite.check_gradients(weights.values())
        forms = bytes(_form(each.grad) for each in weights.values())
        offer = _Offer(number, now(self._step_weight), forms, self._settings(number))
        while self._take_turn(offer) != number:
            pass

    def join(self) -> bool:
        while self._take_turn(None) is not None:
            pass
        return any(self._joined)

    def end_round(self, round: RoundEnd) -> None:
        # A worker that only joined a step did not run the code around it, such as clipping the
        # weights. So all take the weights of the one that did so least.
        if any(self._joined):
            self._follow(round.owned, leader=self._joined.index(min(self._joined)))
            self._joined = [0] * len(self._joined)
        super().end_round(round)

    def _follow(self, flat_buffers: Sequence[FlatBuffer], leader: int) -> None:
        group = Group(self._collective, 0)
        for flat_buffer in flat_buffers:
            buffers = self._by_dtype[flat_buffer.dtype]
            local = buffers.replica(flat_buffer)
            if not is_same_everywhere(local, group):
                broadcast(local, leader, group)
                buffers.write_back(flat_buffer, local)

    def _take_turn(self, own: _Offer | None) -> int | None:
        """Step the first optimizer that any worker offers, and return its number."""
        gathered = self._meeting.all_gather(own and list(own))
        offers = {rank: _Offer(*each) for rank, each in enumerate(gathered) if each}
        if not offers:
            return None
        number = min(each.optimizer for each in offers.values())
        offers = {rank: each for rank, each in offers.items() if each.optimizer == number}
        self._joined = [count + (rank not in offers) for rank, count in enumerate(self._joined)]
        weights = self._weights[number]
        set_aside = []
        if self._collective.rank not in offers:  # Placed tables' too, which are not in `weights`.
            set_aside = [
                (each, each.grad) for each in parameters_in(self.context.optimizers[number])
            ]
            for each, _ in set_aside:
                each.grad = None
        with torch.no_grad():
            self._agree_on_gradients(weights, offers)
        for key, weight in weights.items():
            if weight.grad is not None:
                self.context.note_gradient(key, weight.grad)
        self._update(number, offers[min(offers)].settings)
        for weight, gradient in set_aside:
            weight.grad = gradient
        return number

    def _agree_on_gradients(
        self, weights: Mapping[Key, torch.Tensor], offers: Mapping[int, _Offer]
    ) -> None:
        rank, workers = self._collective.rank, self._collective.size
        parts = [Contribution(1, offers[r].weight if r in offers else 0) for r in range(workers)]
        group = Group(self._collective, shares_of(parts, list(offers))[rank])
        dense, sparse = {}, []
        for position, (key, weight) in enumerate(weights.items()):
            forms = {each.forms[position] for each in offers.values()}
            if _DENSE in forms:
                own = weight.grad
                dense[key] = weight.grad = (
                    torch.zeros_like(weight) if own is None else own.to_dense()
                )
            elif _SPARSE in forms:
                sparse.append(weight)
        self._combine(dense, group)
        for weight in sparse:
            own = None if weight.grad is None else weight.grad * group.share
            first, *others = (each for each in group.all_gather(own) if each is not None)
            weight.grad = sum(others, first).coalesce().to(weight.device)

    def _combine(self, gradients: Mapping[Key, torch.Tensor], group: Group) -> None:
        """Have the rule combine these dense gradients, in place."""
        assert isinstance(self._rule, GradientRule)
        for dtype, buffers in self._by_dtype.items():
            given = {key: each for key, each in gradients.items() if each.dtype == dtype}
            if not given:
                continue
            wide = [buffers.widened(key, each) for key, each in given.items()]
            states = [{n: _real(part) for n, part in buffers.buffers_of(k).items()} for k in given]
            self._call(self._rule.combine, list(map(_real, wide)), states, group)
            for gradient, combined in zip(given.values(), wide, strict=True):
                if combined is not gradient:
                    gradient.copy_(combined)

    def _update(self, number: int, settings: Mapping[Any, Any]) -> None:
        # A schedule gives each worker the rate of its own batch, but one step has one rate.
        optimizer, own = [self.context.optimizers[number]], self._settings(number)
        borrowed = changes(own, settings)
        write_settings(optimizer, borrowed)
        with self.context.timer.during(Phase.OPTIMIZER):
            self._updates[number]()
        write_settings(optimizer, {key: own[key] for key in borrowed if key in own})

    def _settings(self, number: int) -> dict[Any, Any]:
        settings = read_settings([self.context.optimizers[number]])
        return {key: value for key, value in settings.items() if _is_numeric(value)}


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _form(gradient: torch.Tensor | None) -> int:
    return _NONE if gradient is None else _SPARSE if gradient.is_sparse else _DENSE


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | torch.Tensor) and not isinstance(value, bool)

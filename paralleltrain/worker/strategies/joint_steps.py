"""Joint optimizer steps, for rules that combine gradients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from paralleltrain.diagnostics.timing import Phase, PhaseTimer, TimedCollective
from paralleltrain.optim.groups import parameters_in
from paralleltrain.state.hyperparameters import changes, read_settings, write_settings
from paralleltrain.state.model_state import Key
from paralleltrain.sync.flat_buffers import Contribution, shares_of
from paralleltrain.sync.group import Group
from paralleltrain.transport.collective import Collective
from paralleltrain.worker.finite import FiniteCheck

_NONE, _DENSE, _SPARSE = range(3)


class _Offer(NamedTuple):
    """A worker's wish to step an optimizer."""

    optimizer: int
    weight: float
    #: For each of the optimizer's weights, the form of its gradient.
    forms: bytes
    #: The optimizer's numeric hyperparameters.
    settings: dict[Any, Any]


class JointSteps:
    """Makes every `optimizer.step()` one that all workers take, with the same gradients.

    Workers need not step equally often. One that has no batch, skips a step or waits to step
    another optimizer takes the others' step too, and adds nothing to it.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        weights: Mapping[Key, torch.Tensor],
        combine: Callable[[Mapping[Key, torch.Tensor], Group], None],
        finite: FiniteCheck,
        collective: Collective,
        timer: PhaseTimer,
    ) -> None:
        self._optimizers = optimizers
        self._combine = combine
        self._finite = finite
        self._collective = TimedCollective(collective, timer, Phase.EXCHANGE)
        self._meeting = Group(TimedCollective(collective, timer, Phase.WAITING), 0)
        self._timer = timer
        self._updates = [each.step for each in optimizers]
        self._weights = []
        for number, optimizer in enumerate(optimizers):
            held = set(map(id, parameters_in(optimizer)))
            self._weights.append({key: each for key, each in weights.items() if id(each) in held})
            vars(optimizer)["step"] = partial(self._step, number)
        self._joined = [0] * collective.size
        #: Is told each gradient that the workers have agreed on.
        self.on_gradient: Callable[[Key, torch.Tensor], None] | None = None
        #: What the batch that is being trained counts for.
        self.weight = 0.0

    def finish_round(self) -> int | None:
        """Take the others' steps, until all have reached the round's end.

        A worker that only joined a step did not run the code around it, such as clipping the
        weights. If any did, this returns the one that did so least, for all to follow.
        """
        while self._take_turn(None) is not None:
            pass
        joined, self._joined = self._joined, [0] * self._collective.size
        return joined.index(min(joined)) if any(joined) else None

    def _step(self, number: int, closure: Any = None) -> None:
        if closure is not None:
            raise TypeError(
                "optimizer.step(closure) cannot be used while gradients are combined, as in a warm "
                "start or with OneBitAccumulator. Call backward, and then optimizer.step()."
            )
        weights = self._weights[number]
        self._finite.check_gradients(weights)
        forms = bytes(_form(each.grad) for each in weights.values())
        offer = _Offer(number, self.weight, forms, self._settings(number))
        while self._take_turn(offer) != number:
            pass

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
            set_aside = [(each, each.grad) for each in parameters_in(self._optimizers[number])]
            for each, _ in set_aside:
                each.grad = None
        with torch.no_grad():
            self._agree_on_gradients(weights, offers)
        if self.on_gradient is not None:
            for key, weight in weights.items():
                if weight.grad is not None:
                    self.on_gradient(key, weight.grad)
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

    def _update(self, number: int, settings: Mapping[Any, Any]) -> None:
        # A schedule gives each worker the rate of its own batch, but one step has one rate.
        optimizer, own = [self._optimizers[number]], self._settings(number)
        borrowed = changes(own, settings)
        write_settings(optimizer, borrowed)
        with self._timer.during(Phase.OPTIMIZER):
            self._updates[number]()
        write_settings(optimizer, {key: own[key] for key in borrowed if key in own})

    def _settings(self, number: int) -> dict[Any, Any]:
        settings = read_settings([self._optimizers[number]])
        return {key: value for key, value in settings.items() if _is_numeric(value)}


def _form(gradient: torch.Tensor | None) -> int:
    return _NONE if gradient is None else _SPARSE if gradient.is_sparse else _DENSE


def _is_numeric(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_numeric, value))
    return isinstance(value, int | float | torch.Tensor) and not isinstance(value, bool)

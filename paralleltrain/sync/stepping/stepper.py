"""Choosing, in each step, the quickest way that has the effect of an optimizer's own methods."""

import functools
import inspect
import logging
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from paralleltrain.compat.optimizer_steps import has_own_step, has_step_hooks, try_fused_step
from paralleltrain.sync.stepping import updates

logger = logging.getLogger("paralleltrain")

_UPDATES: dict[type, type[updates.Update]] = {
    SGD: updates.Momentum,
    Adam: updates.Adam,
    AdamW: updates.Adam,
}
_OTHER_PATHS = ("maximize", "foreach", "fused", "capturable")


def is_torchs_own(optimizer: Optimizer) -> bool:
    """Whether its step can skip torch's wrappers, which take a second to import torch._dynamo."""
    return (
        type(optimizer).__module__.startswith(("torch.optim.", "paralleltrain.optim."))
        and not optimizer.defaults.get("differentiable")
        and not has_step_hooks(optimizer)
    )


class _Known(NamedTuple):
    """A parameter whose tensors were fit for a kernel. Its update keeps their memory alive."""

    places: list[Any]
    update: updates.Update | None


class Stepper:
    """`zero_grad` and `step` for one optimizer.

    Args:
        may_fuse: The step need have the optimizer's result only up to rounding.
    """

    def __init__(self, optimizer: Optimizer, may_fuse: bool = False) -> None:
        self._optimizer, self._may_fuse = optimizer, may_fuse
        uses_kernels = not may_fuse and _suits_kernels(optimizer)
        self._kernels = _KernelStep(optimizer) if uses_kernels else None
        #: The last step has written every parameter, and seen that all are finite.
        self.saw_all_finite = False

    def zero_grad(self) -> None:
        optimizer = self._optimizer
        if type(optimizer).zero_grad is not Optimizer.zero_grad or "zero_grad" in vars(optimizer):
            return optimizer.zero_grad()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        optimizer, self.saw_all_finite = self._optimizer, False
        if has_own_step(optimizer) or not is_torchs_own(optimizer):
            optimizer.step()
        elif self._kernels is not None and self._kernels.try_step():
            self.saw_all_finite = self._kernels.saw_all_finite
        elif type(optimizer) not in _UPDATES or not try_fused_step(optimizer, self._may_fuse):
            _bare_step(optimizer)


class _KernelStep:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._kind = _UPDATES[type(optimizer)]
        self._known: dict[int, _Known] = {}
        self.saw_all_finite = False

    def try_step(self) -> bool:
        """Does nothing, and returns False, if any part of the step needs torch."""
        calls, stepped, is_whole = [], [], True
        for group in self._optimizer.param_groups:
            if (settings := _settings(self._kind, group)) is None:
                return False
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    is_whole &= not parameter.requires_grad
                elif (update := self._update_for(parameter, gradient)) is None:
                    return False
                else:
                    calls.append((update, gradient.data_ptr(), settings))
                    stepped.append(parameter)
        are_finite = [update(address, settings) for update, address, settings in calls]
        torch.autograd.graph.increment_version(stepped)
        self.saw_all_finite = is_whole and all(are_finite)
        return True

    def _update_for(self, parameter: torch.Tensor, gradient: torch.Tensor) -> updates.Update | None:
        if type(gradient) is not torch.Tensor or gradient.layout is not torch.strided:
            return None
        kind, state = self._kind, self._optimizer.state.get(parameter, {})
        try:
            tensors = [parameter, *(state[name] for name in kind.state)]
            places = [each.data_ptr() for each in tensors]
        except (KeyError, AttributeError, RuntimeError):  # torch has yet to make the state.
            return None
        places += (gradient.shape, gradient.stride(), gradient.dtype, parameter.stride())
        known = self._known.get(id(parameter))
        if known is None or known.places != places:
            update = None
            if _are_plain(parameter, gradient, dict(zip(kind.state, tensors[1:], strict=True))):
                update = kind(*(each.detach().numpy().ravel("K") for each in tensors))
            known = self._known[id(parameter)] = _Known(places, update)
        return known.update


def _bare_step(optimizer: Optimizer) -> None:
    with torch.no_grad():
        inspect.unwrap(type(optimizer).step)(optimizer)


def _suits_kernels(optimizer: Optimizer) -> bool:
    torchs_kind: Any = type(optimizer)
    kind, groups = _UPDATES.get(torchs_kind), optimizer.param_groups
    return (
        kind is not None
        # The kernels are serial, and torch's operators use every thread.
        and torch.get_num_threads() == 1
        and all(_settings(kind, group) is not None for group in groups)
        and any(each.is_cpu for group in groups for each in group["params"])
        and _kernels_match_torch(torchs_kind)
    )


def _settings(kind: type[updates.Update], group: dict[str, Any]) -> Any:
    return None if any(map(group.get, _OTHER_PATHS)) else kind.settings(group)


def _are_plain(parameter: Any, gradient: Any, state: dict[str, Any]) -> bool:
    """Whether all are float32 in one piece of host memory, laid out like the parameter."""
    return all(
        type(each) in (torch.Tensor, torch.nn.Parameter)
        and each.dtype is torch.float32
        and each.is_cpu
        and (each.is_contiguous() or each.is_contiguous(memory_format=torch.channels_last))
        and each.shape == (() if name == "step" else parameter.shape)
        and (name == "step" or each.is_contiguous() == parameter.is_contiguous())
        for name, each in (("", parameter), ("", gradient), *state.items())
    )


@functools.cache
def _kernels_match_torch(kind: type[Optimizer]) -> bool:
    """Whether torch rounds as the kernels do, which depends on its build and the processor."""
    generator = torch.Generator().manual_seed(0)
    # An odd length reaches both torch's vector code and its scalar remainder.
    start, *gradients = torch.randn(9, 255, generator=generator, dtype=torch.float32)
    group = {
        **dict.fromkeys(("nesterov", "amsgrad", "differentiable", *_OTHER_PATHS), False),
        **{"lr": 0.3, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.01, "eps": 1e-8},
        **{"betas": (0.9, 0.95), "decoupled_weight_decay": kind is AdamW},
    }
    results = []
    for uses_kernels in (False, True):
        parameter = start.clone().requires_grad_()
        # As if unpickled, since the constructor imports torch._dynamo.
        optimizer = kind.__new__(kind)
        groups = [{**group, "params": [parameter]}]
        optimizer.__setstate__({"state": defaultdict(dict), "param_groups": groups, "defaults": {}})
        kernels = _KernelStep(optimizer)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            if not (uses_kernels and kernels.try_step()):
                _bare_step(optimizer)
        results.append(parameter)
    if not (do_match := torch.equal(*results)):
        logger.warning(
            "The fused kernels for %s do not give the bits of this build of torch on this "
            "processor, so torch's own step is used, which is slower.",
            kind.__name__,
        )
    return do_match

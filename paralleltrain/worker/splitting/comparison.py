"""Whether the passes over a batch's parts have had the effect of the pass over all of it."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from paralleltrain.compat.tensor_internals import sparse_parts
from paralleltrain.job.job import Job
from paralleltrain.state.values import same_value

# A prime, so that sums that are zero by construction, as over a softmax's classes, do not line up.
_SKETCH_LENGTH = 61
_DOUBLE_EPSILON = 1e-9


class Tolerance(NamedTuple):
    """Relative. Gradients get more, as rounding can switch a ReLU or a maximum."""

    gradients: float
    values: float
    #: A tensor counts as at least this part of the largest, as it may be zero but for rounding.
    floor: float = 1e-2

    @classmethod
    def of(cls, epsilon: float, device: torch.device) -> "Tolerance":
        if epsilon > 1e-6:
            return cls(3e-2, 1e-2, 0.5)
        if epsilon < _DOUBLE_EPSILON:
            return cls(1e-8, 1e-10)
        # GPUs may multiply float32 with fewer digits.
        return cls(3e-3, 2e-5) if device.type == "cpu" else cls(1e-2, 1e-3)


class Effects(NamedTuple):
    """What one pass did. Tensors are given by their `sketch`, and everything by its name."""

    #: For each update of the weights.
    gradients: list[dict[str, torch.Tensor]]
    metrics: dict[str, float]
    tensors: dict[str, torch.Tensor]
    values: dict[str, Any]
    epsilon: float

    @property
    def is_double(self) -> bool:
        return self.epsilon < _DOUBLE_EPSILON

    @property
    def is_finite(self) -> bool:
        sketches = (each for update in self.gradients for each in update.values())
        return all(each.isfinite().all() for each in sketches)

    @property
    def is_telling(self) -> bool:
        """It is not after an overflow under loss scaling, or on rows that have no label."""
        are_finite = self.is_finite and math.isfinite(self.metrics.get("the reported loss", 0))
        return are_finite and self.largest_gradient > 0

    @property
    def largest_gradient(self) -> float:
        return max((_norm(each) for u in self.gradients for each in u.values()), default=0.0)


def sketch(tensor: torch.Tensor) -> torch.Tensor:
    """A few sums, to one of which every element adds. It is linear, and takes one pass."""
    if tensor.is_sparse:
        indices, values = sparse_parts(tensor)
        strides = torch.empty(tensor.shape, device="meta").stride()[: len(indices)]
        starts = (indices.cpu() * torch.tensor(strides)[:, None]).sum(0)
        places = starts[:, None] + torch.arange(math.prod(values.shape[1:]))
        sums = torch.zeros(_SKETCH_LENGTH, dtype=torch.float64)
        return sums.index_add_(0, places.view(-1) % len(sums), values.reshape(-1).cpu().double())
    flat = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().reshape(-1)
    whole = len(flat) - len(flat) % _SKETCH_LENGTH
    wide = torch.float32 if flat.element_size() < 4 else None
    sums = flat[:whole].view(-1, _SKETCH_LENGTH).sum(0, dtype=wide).cpu().double()
    sums[: len(flat) - whole] += flat[whole:].cpu()
    return sums


class GradientSketches:
    """Notes a pass's gradients at each update of the weights, by the parameters' names."""

    def __init__(self, job: Job) -> None:
        self._job, self._names = job, job.parameter_names()
        self._taken: dict[str, torch.Tensor] = {}
        self.updates: list[dict[str, torch.Tensor]] = []

    @contextlib.contextmanager
    def taken_early(self) -> Iterator[None]:
        """The built-in step reads no gradient, so each can go as soon as it is made."""
        with contextlib.ExitStack() as hooks:
            for each in self._job.parameters() if self._job.train_step is None else ():
                if each.requires_grad:
                    hooks.enter_context(each.register_post_accumulate_grad_hook(self._take))
            yield

    def observe(self) -> None:
        having = ((each, each.grad) for each in self._job.parameters() if each.grad is not None)
        found = self._taken | {self._names[id(p)]: sketch(g) for p, g in having}
        self.updates.append({name: found[name] for name in self._names.values() if name in found})

    def _take(self, parameter: torch.Tensor) -> None:
        assert parameter.grad is not None
        name = self._names[id(parameter)]
        self._taken[name], parameter.grad = sketch(parameter.grad) + self._taken.get(name, 0), None


def mean_gradients(parts: Sequence[Effects]) -> list[dict[str, torch.Tensor]]:
    """For passes that have not combined their gradients."""
    means = []
    for update in zip(*(each.gradients for each in parts), strict=False):
        names = dict.fromkeys(name for each in update for name in each)
        stacks = {n: torch.stack([each[n] for each in update if n in each]) for n in names}
        means.append({name: each.sum(0) / len(parts) for name, each in stacks.items()})
    return means


def difference(whole: Effects, part: Effects, tolerance: Tolerance, scale: float) -> str | None:
    """Words for the first thing that differs. `scale` is the largest gradient met so far."""
    if len(whole.gradients) != len(part.gradients):
        return "the number of optimizer steps"
    for own, other in zip(whole.gradients, part.gradients, strict=True):
        if name := _first_apart(own, other, tolerance.gradients, tolerance.floor * scale):
            return f"the gradient of {name}"
    floor = max(map(_norm, whole.tensors.values()), default=0.0) * tolerance.floor**2
    if name := _first_apart(whole.tensors, part.tensors, tolerance.gradients, floor):
        return name
    wanted, found = whole.metrics | whole.values, part.metrics | part.values
    apart = (n for n in wanted | found if not _is_close(wanted.get(n), found.get(n), tolerance))
    return next(apart, None)


def _first_apart(
    own: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor], limit: float, floor: float
) -> str | None:
    for name in {**own, **other}:
        if name not in own or name not in other:
            return name
        finite, bound = own[name].isfinite(), limit * max(_norm(own[name]), floor)
        if not (own[name] - other[name])[finite].norm() <= bound:
            return name
    return None


def _is_close(first: Any, second: Any, tolerance: Tolerance) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        if math.isnan(first):
            return math.isnan(second)
        return math.isclose(first, second, rel_tol=tolerance.values, abs_tol=tolerance.values / 10)
    return same_value(first, second)


def _norm(sketch: torch.Tensor) -> float:
    return sketch.nan_to_num(0.0, 0.0, 0.0).norm().item()

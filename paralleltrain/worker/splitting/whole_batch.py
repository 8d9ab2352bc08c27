"""Making the user's own calls of batch norm, losses, `mean` and `sum` span all workers' parts."""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from paralleltrain.compat.compiled import between_graphs, is_compiler_at_work, never_compile_alone
from paralleltrain.compat.overrides import calling_frame, unpatched
from paralleltrain.errors import NotSplitError
from paralleltrain.job.losses.reduction import (
    LOSSES,
    LateMean,
    Reduction,
    Source,
    Term,
    counted_by,
    reduction_named,
)
from paralleltrain.job.steps import on_whole_batch
from paralleltrain.worker.exchange import Exchange, Tag
from paralleltrain.worker.splitting.batch_norm import batch_norm
from paralleltrain.worker.splitting.method import Coverage, Method, Shapes, Sums

_MEANS, _SUMS = (torch.mean, torch.Tensor.mean), (torch.sum, torch.Tensor.sum)
_REDUCTIONS = _MEANS + _SUMS
_PRODUCTS = frozenset(
    (
        torch.mul,
        *(getattr(torch.Tensor, n) for n in ("mul", "mul_", "__mul__", "__rmul__", "__imul__")),
    )
)
# A factor that rises with the steps stays within this between the trials that are due anyway.
_UNTRIED_GROWTH = 4
_EXCHANGES = "Workers exchange what spans the batch here. Compile without fullgraph=True."
_Function = Callable[..., Any]


class WholeBatch(TorchFunctionMode):
    """Inside this context those functions give what they would for the whole batch.

    While the exchange `is_alone`, they run as they are, and what they meet is noted in `shapes`.
    Unless `is_learning`, code beyond the `coverage` ends the step, to be taken again after a trial.
    """

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self.exchange = exchange
        self.method = Method()
        self.shapes = Shapes()
        self.coverage = Coverage()
        self.is_learning = True
        #: The calls that have been covered, each with its name, or "" if its factors do not count.
        self._sites: dict[Any, str] = {}
        #: Is given `Tensor.backward` and its arguments, in place of its being called.
        self.on_backward: _Function | None = None
        self.is_paused = False
        self.last_loss: torch.Tensor | None = None
        uncompiled = functools.partial(between_graphs, reason=_EXCHANGES)
        self._handlers: dict[Any, _Function] = {
            functional.batch_norm: uncompiled(self._batch_norm),
            torch.Tensor.backward: uncompiled(self._backward),
            on_whole_batch: uncompiled(self._on_whole_batch),
            **dict.fromkeys(_MEANS, uncompiled(self._mean)),
            **dict.fromkeys(_SUMS, uncompiled(self._sum)),
            **dict.fromkeys(LOSSES, uncompiled(self._loss)),
        }
        never_compile_alone(WholeBatch.__torch_function__)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        named, function = function, unpatched(function)
        if self.is_paused:
            return function(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            frame = calling_frame()
            if (site := self._sites.get(key := (named, frame.f_code, frame.f_lasti))) is None:
                site = self._sites[key] = self._cover_call(named, frame)
            if site and function in _PRODUCTS:
                self._cover_factors(site, args)
        handler, kwargs = self._handlers.get(function), kwargs or {}
        if handler is None or (function in _REDUCTIONS and _names_axes(args, kwargs)):
            return function(*args, **kwargs)
        return handler(function, *args, **kwargs)

    def total(self, place: str, value: float, size: float) -> float | None:
        """The sum of all parts' values; None if they come from what every worker has whole.

        Args:
            place: Names the caller.
            size: Differs between a part and the whole batch if, and only if, the value is split.
        """
        method, reference = self.method, self.method.reference
        if self.exchange.is_alone:
            self.shapes.sizes.setdefault(place, []).append(size)
            return None
        known, key = self.coverage.is_split, f"{method.name}:{place}"
        is_split = known.get(key)
        if is_split is False and reference is None:
            return None
        is_smaller = reference is not None and size not in reference.sizes.get(place, [size])
        rows = self.exchange.numbers(Tag.REDUCTION, self.exchange.has_rows, value, size, is_smaller)
        rows = [each[1:] for each in rows if each[0]]
        sizes = {each[1] for each in rows}
        if reference is not None and sizes != {0}:  # An empty selection shows nothing.
            is_split = len(sizes) > 1 or any(each[2] for each in rows)
            if known.setdefault(key, is_split) != is_split:
                known[key] = None
        elif is_split is None:
            is_split = len(set(rows)) > 1
            # Parts may have equal counts by chance. Only for zeros does that not matter.
            if not is_split and key not in known and len(rows) > 1 and rows[0][0]:
                raise NotSplitError(f"No trial has shown whether the sum at {place} is of samples.")
        if sum(each[1] for each in rows) > 1:  # With fewer terms, a mean looks like a sum.
            self._cover(f"{place}:several")
        return sum(each[0] for each in rows) if is_split else None

    def _cover(self, code: str) -> None:
        if code not in self.coverage.code:
            self.coverage.code.add(code)
            self._demand_trial()

    def _cover_call(self, function: Any, frame: types.FrameType) -> str:
        home = frame.f_globals.get("__name__", "")
        if home.startswith("paralleltrain.") or is_compiler_at_work():
            return ""
        name = getattr(function, "__qualname__", type(function).__name__)
        self._cover(site := f"{name} at {_place_of(frame.f_code, frame.f_lasti)}")
        return "" if home.startswith("torch.") else site

    def _cover_factors(self, site: str, operands: tuple[Any, ...]) -> None:
        """A weight that warms up from zero hides its term from the early trials."""
        for each in operands:
            is_tensor = type(each) is torch.Tensor and not each.ndim and each.is_cpu
            if isinstance(each, int | float) or (is_tensor and not each.requires_grad):
                with contextlib.suppress(RuntimeError):  # Under `vmap`, it has no value.
                    self._cover_factor(site, abs(each.item() if is_tensor else each))

    def _cover_factor(self, site: str, factor: float) -> None:
        tried = self.coverage.factors.get(site, 0.0)
        if factor > tried * (1 if self.is_learning else _UNTRIED_GROWTH):
            self.coverage.factors[site] = factor
            self._demand_trial()

    def _demand_trial(self) -> None:
        if not self.is_learning:
            self.coverage.due.append(self.exchange.seed)
            raise NotSplitError(self.coverage.encode(), NotSplitError.UNTRIED)

    @property
    def _is_local(self) -> bool:
        return self.exchange.is_alone or self.method.gathers

    def _batch_norm(self, function: _Function, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.exchange.is_alone or not kwargs["training"]:
            return function(*args, **kwargs)
        return batch_norm(self.exchange, *args, **kwargs)

    def _backward(self, function: _Function, *args: Any, **kwargs: Any) -> None:
        if self.on_backward is None:
            return function(*args, **kwargs)
        return self.on_backward(function, *args, **kwargs)

    def _on_whole_batch(self, _: _Function, function: _Function, *values: Any) -> Any:
        exchange, joined = self.exchange, list(values)
        places = [n for n, each in enumerate(values) if torch.is_tensor(each) and each.ndim]
        if places and not exchange.is_alone:
            own = [values[n].detach().cpu() for n in places if exchange.has_rows]
            parts = filter(None, exchange.values(Tag.OUTPUTS, own))
            for n, rows in zip(places, zip(*parts, strict=True), strict=True):
                joined[n] = torch.cat(rows).to(values[n].device)
        return function(*joined)

    def _mean(self, function: _Function, *args: Any, **kwargs: Any) -> torch.Tensor:
        own = function(*args, **kwargs)
        if self._is_local or not _is_real(own):
            return own
        return self._joined_mean(own if args[0].numel() else args[0].sum(), args[0].numel())

    def _sum(self, function: _Function, *args: Any, **kwargs: Any) -> torch.Tensor:
        own = function(*args, **kwargs)
        return self._joined_sum(own, args[0].numel()) if _is_real(own) else own

    def _loss(self, function: _Function, *args: Any, **kwargs: Any) -> torch.Tensor:
        reduction = reduction_named(kwargs)
        if reduction == "none" or not args:
            return function(*args, **kwargs)
        if reduction == "sum":
            loss = self._joined_sum(function(*args, **kwargs), args[0].numel())
        elif self._is_local:
            loss = function(*args, **kwargs)
        else:
            loss = self._mean_loss(function, args, kwargs)
        if self.exchange.is_alone:
            self.last_loss = loss
        return loss

    def _mean_loss(self, function: _Function, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        source, count, size = counted_by(function, *args, **kwargs)
        # The mean of nothing is NaN, and would spoil the others'.
        as_sum = kwargs | {n: None for n in ("size_average", "reduce") if n in kwargs}
        as_sum["reduction"] = "sum"
        if isinstance(count, torch.Tensor):
            if self.exchange.keeps(count):
                own = function(*args, **as_sum)
                if own.dtype is not torch.float16:  # In which a sum may overflow.
                    return self._joined_ratio(own, count, size, source)
            count = count.item()
        return self._joined_mean(function(*args, **kwargs if count else as_sum), count, source)

    def _joined_ratio(
        self, own: torch.Tensor, count: torch.Tensor, size: int, source: Source
    ) -> torch.Tensor:
        """All parts' sums over all their counts, which only the devices know."""
        exchange, has_rows = self.exchange, self.exchange.has_rows
        sizes = exchange.agree(Tag.REDUCTION, 2, size * has_rows)
        pair = torch.stack([own.detach().double(), count.detach().double()])
        total, count = exchange.summed(pair if has_rows else pair.zero_()).unbind()
        coefficient = count.reciprocal().nan_to_num(posinf=0.0) if has_rows else 0.0
        term = LateMean(source, count, int(sum(each for (each,) in sizes)), is_joined=True)
        return _Joined.apply(own, total / count, coefficient, exchange, term)

    def _joined_mean(
        self, own: torch.Tensor, count: float, source: Source = Source.MEAN
    ) -> torch.Tensor:
        exchange = self.exchange
        count, stays = count if exchange.has_rows else 0, exchange.keeps(own)
        if stays:
            rows = exchange.agree(Tag.REDUCTION, 1, 0, count)
        else:
            rows = exchange.numbers(Tag.REDUCTION, own.item(), count)
        if not (total := sum(each for _, each in rows)):
            return _Joined.apply(own, float("nan"), 0.0, exchange, Reduction(source, 0))
        mean: Any = sum(value * (each / total) for value, each in rows if each)
        if stays:
            value = own.detach().double()
            mean = exchange.summed(value * (count / total) if count else torch.zeros_like(value))
        return _Joined.apply(own, mean, count / total, exchange, Reduction(source, total))

    def _joined_sum(self, own: torch.Tensor, size: int) -> torch.Tensor:
        exchange, method, place = self.exchange, self.method, _caller()
        if place not in self.coverage.code and own.item():  # All methods agree on a zero.
            self._cover(place)
        sums, has_rows = method.sums, exchange.has_rows
        is_wanted = sums is Sums.ALL or (sums is Sums.DIFFERENTIABLE and own.requires_grad)
        if not exchange.is_alone and (method.gathers or not is_wanted):
            return own
        total: Any = None
        # Until a trial has shown whether it is split, only its value can tell.
        is_split = self.coverage.is_split.get(f"{method.name}:{place}")
        if is_split is None or not exchange.keeps(own):
            total = self.total(place, own.item(), size)
        elif is_split:
            if sum(each for (each,) in exchange.agree(Tag.REDUCTION, 0, size * has_rows)) > 1:
                self._cover(f"{place}:several")
            total = exchange.summed(own if has_rows else torch.zeros_like(own))
        return own if total is None else _Joined.apply(own, total, float(has_rows), exchange, None)


class _Joined(torch.autograd.Function):
    """A number that all workers have, in which this worker's own has a certain coefficient."""

    @staticmethod
    def forward(
        context: Any,
        own: torch.Tensor,
        joined: float | torch.Tensor,
        coefficient: float | torch.Tensor,
        exchange: Exchange,
        reduction: Term | None,
    ) -> torch.Tensor:
        context.constants = coefficient, exchange
        context.reduction = reduction  # Of a mean, for whoever reads the graph.
        if isinstance(joined, torch.Tensor):
            return joined.to(own.dtype, copy=True)
        return torch.full_like(own, joined)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        coefficient, exchange = context.constants
        if exchange.keeps(gradient):
            exchange.agree(Tag.REDUCTION_BACKWARD, 1)
            scaled = exchange.summed(gradient) * coefficient
            if isinstance(coefficient, torch.Tensor):
                return scaled.where(coefficient != 0, 0).to(gradient.dtype), *[None] * 4
            return (scaled if coefficient else scaled.zero_()).to(gradient.dtype), *[None] * 4
        total = sum(each for (each,) in exchange.numbers(Tag.REDUCTION_BACKWARD, gradient.item()))
        return torch.full_like(gradient, total * coefficient if coefficient else 0), *[None] * 4


def _names_axes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) != 1 or len(kwargs) > ("dtype" in kwargs)


def _is_real(result: Any) -> bool:
    return type(result) is torch.Tensor and not result.is_complex()


def _caller() -> str:
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith(("torch.", __name__)):
        frame = frame.f_back
    return _place_of(frame.f_code, frame.f_lasti)


@functools.lru_cache(4096)
def _place_of(code: types.CodeType, offset: int) -> str:
    """By lines and columns, which torch.compile keeps when it rewrites the code."""
    if sys.version_info < (3, 11):
        return f"{code.co_filename}:{code.co_firstlineno}:{offset}"
    return f"{code.co_filename}:{next(itertools.islice(code.co_positions(), offset // 2, None))}"

"""Finding a loss's `Reduction` without a graph, from the calls that compute it."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from paralleltrain.compat.compiled import never_compile_alone
from paralleltrain.compat.overrides import unpatched
from paralleltrain.job.losses import reduction
from paralleltrain.job.losses.reduction import OTHER, Term, added, divided, mended, reduced

_LINEAR = frozenset(
    "add sub rsub neg mul to float double cpu detach clone view reshape squeeze unsqueeze "  # noqa: SIM905
    "item radd rmul iadd isub imul".split()
)
_DIVISIONS = frozenset(("div", "divide", "true_divide", "truediv", "itruediv"))
_POOLING = frozenset(("sum", "mean", "var", "std"))


class LossWatcher(TorchFunctionMode):
    """Follows the single numbers that are computed inside this context."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        #: By id, with the tensor, so that no other takes its id.
        self._numbers: dict[int, tuple[torch.Tensor, Term]] = {}
        #: Tensors that are not of samples: stacks of numbers, with their sum, and pooled ones.
        self._pooled: dict[int, tuple[torch.Tensor, Term]] = {}
        self._items: dict[float, Term] = {}
        #: The labels of each classification loss.
        self.labels: list[torch.Tensor] = []
        never_compile_alone(LossWatcher.__torch_function__)

    def reduction_of(self, value: Any) -> Term | None:
        if isinstance(value, float):
            return self._items.get(math.inf if math.isnan(value) else value)
        found = self._numbers.get(id(value))
        return found and found[1]

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = (function := unpatched(function))(*args, **kwargs or {})
        if not torch.compiler.is_compiling() and args:
            try:  # noqa: SIM105
                self._note(function, args, kwargs or {}, result)
            except (RuntimeError, TypeError):  # It has no value to read, as under `vmap`.
                pass
        return result

    def _note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "").strip("_")
        if type(result) is float and (term := self.reduction_of(args[0])):
            self._items[math.inf if math.isnan(result) else result] = term
        if name == "topk" and result[0].ndim == 1:
            self._pooled[id(result[0])] = result[0], OTHER
        if not isinstance(result, torch.Tensor):
            return
        if function in reduction.CLASS_LOSSES:
            self.labels.append(args[1])
        if result.ndim == 0:
            if term := self._term(function, name, args, kwargs):
                self._numbers[id(result)] = result, term
        elif term := self._pooling(name, args, kwargs, result):
            self._pooled[id(result)] = result, term

    def _term(self, function: Any, name: str, args: Any, kwargs: Any) -> Term | None:
        first = args[0]
        if function in reduction.LOSSES and reduction.reduction_named(kwargs) != "none":
            return reduction.of_loss(function, *args, **kwargs)
        if name in ("sum", "mean") and first.ndim:
            if (pooled := self._pooled.get(id(first))) is None:
                return reduced(first.shape, name == "mean", self._samples)
            return divided(pooled[1], len(first), self._samples) if name == "mean" else pooled[1]
        terms = [self._numbers[id(each)][1] for each in args if id(each) in self._numbers]
        if name == "nan_to_num" and terms:
            return mended(terms[0])
        if name in _DIVISIONS and len(args) == 2 and id(first) in self._numbers:
            return divided(terms[0], args[1], self._samples)
        return added(terms) if name in _LINEAR or name in ("sum", "mean") else OTHER

    def _pooling(self, name: str, args: Any, kwargs: Any, result: Any) -> Term | None:
        if name in ("stack", "tensor", "as_tensor") and isinstance(args[0], list | tuple):
            terms = [term for each in args[0][:1024] if (term := self.reduction_of(each))]
            return added(terms) if result.ndim == 1 else None
        if name in _POOLING:
            axes = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            return OTHER if 0 in (axes if isinstance(axes, list | tuple) else [axes]) else None
        tensors = [each for each in args if isinstance(each, torch.Tensor) and each.ndim]
        return OTHER if tensors and all(map(self._is_apart, tensors)) else None

    def _is_apart(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._pooled or isinstance(tensor, torch.nn.Parameter)

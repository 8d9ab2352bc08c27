"""Reading a loss's `Reduction` from the last few nodes of its autograd graph."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from paralleltrain.compat import autograd_nodes as nodes
from paralleltrain.compat.compiled import never_compile_alone
from paralleltrain.job.losses.reduction import (
    OTHER,
    Reduction,
    Source,
    Term,
    added,
    divided,
    mean_over,
    mended,
    reduced,
)
from paralleltrain.metrics.late import Late, later

#: Their result is a sum of multiples of their operands.
_LINEAR = frozenset(
    "Add Sub Rsub Neg Mul ToCopy Clone Alias View Squeeze Unsqueeze".split()  # noqa: SIM905
)
#: Those that usually lie between a model's output and the sum or mean of a loss.
_ELEMENTWISE = _LINEAR | frozenset(
    "Div Pow Abs Sqrt Exp Log Log1P Relu Clamp ClampMin Softplus Sigmoid Where NanToNum".split()  # noqa: SIM905
)
_POOLING = frozenset(("Sum", "Mean", "Var", "Std", "Topk"))
_BY_ROWS = frozenset(("MultiMarginLoss", "MultilabelMarginLoss"))
_MOST_NESTED, _MOST_SEARCHED = 16, 24
_Around = Callable[[Any, Callable[[], None]], None]


def reduction_of(loss: Any, samples: int) -> Term | None:
    """Before `backward`. None if there is no graph to read, as where the loss is compiled."""
    node = getattr(loss, "grad_fn", None)
    if node is None or loss.numel() != 1:
        return None
    try:
        return _read([node], samples, 0)
    except (RuntimeError, AttributeError, TypeError):  # Freed, or of the user's own functions.
        return None


def _name_of(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _operands(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _read(waiting: list[Any], samples: int, depth: int) -> Term | None:
    """The sum of these nodes' numbers."""
    terms: list[Term] = []
    seen = set()
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if (name := _name_of(node)) in _LINEAR:
            operands = _operands(node)
            waiting += operands
            if name == "Mul" and len(operands) > 1:
                terms.append(OTHER)
        elif depth > _MOST_NESTED:
            terms.append(OTHER)
        elif (term := _term(node, name, samples, depth + 1)) is not None:
            terms.append(term)
    return added(terms)


def _term(node: Any, name: str, samples: int, depth: int) -> Term | None:
    if (mode := nodes.reduction_in(node)) is not None:
        return _of_loss(node, name, mode)
    if name == "Div":
        (numerator, _), *others = node.next_functions
        if any(each is not None for each, _ in others):
            return OTHER
        term = _read([numerator], samples, depth)
        return term and divided(term, nodes.divisor(node), samples)
    if name == "NanToNum":
        term = _read(_operands(node), samples, depth)
        return term and mended(term)
    if name in ("Sum", "Mean"):
        return _of_tensor(node, name == "Mean", samples, depth)
    if name == "_Joined":  # A sum or a mean over all workers' parts.
        term = node.reduction
        if isinstance(term, Late):
            return term
        if term is not None and term.source is not Source.MEAN:
            return term._replace(is_joined=True)
        own = _read(_operands(node), samples, depth)
        return own and later(_joined, term, own)
    is_own_function = isinstance(node, torch.autograd.function.BackwardCFunction)
    return None if is_own_function or name == "AccumulateGrad" else OTHER


def _joined(term: Reduction | None, own: Reduction) -> Reduction:
    # A part may have nothing of a tensor, and then has its sum in place of its mean.
    return (term if term and own.source is not Source.OTHER else own)._replace(is_joined=True)


def _of_loss(node: Any, name: str, mode: int) -> Term:
    has_classes = name.startswith("NllLoss")
    source = Source.CLASS_LOSS if has_classes else Source.LOSS
    if mode == nodes.SUM:
        return Reduction(source, is_sum=True)
    if mode == nodes.MEAN and has_classes:
        return mean_over(source, nodes.total_weight(node), nodes.label_count(node))
    if mode == nodes.NONE or (given := nodes.loss_input(node)) is None:
        return OTHER
    return Reduction(source, len(given) if name in _BY_ROWS else given.numel())


def _of_tensor(node: Any, is_mean: bool, samples: int, depth: int) -> Term | None:
    shape, (operand,) = nodes.operand_shape(node), _operands(node)
    if not shape:
        return _read([operand], samples, depth)
    if len(shape) == 1 and _name_of(operand) == "Stack":
        term = _read(_operands(operand), samples, depth)
        return divided(term, shape[0], samples) if term and is_mean else term
    # A penalty on weights is not of the batch, and what is pooled already has no samples left.
    waiting, is_of_batch, is_pooled = [operand], False, False
    for _ in range(_MOST_SEARCHED):
        if not waiting:
            return reduced(shape, is_mean, samples) if is_of_batch else OTHER if is_pooled else None
        name = _name_of(each := waiting.pop(0))
        if name in _ELEMENTWISE:
            waiting += _operands(each)
        elif name in _POOLING and 0 in nodes.reduced_axes(each):
            is_pooled = True
        else:
            is_of_batch |= name != "AccumulateGrad"
    return reduced(shape, is_mean, samples)


class BackwardWatcher(contextlib.AbstractContextManager[None]):
    """Inside this context, `around(loss, run)` takes the place of this thread's backward passes.

    `backward` frees what the graph has saved, and a TorchFunctionMode would slow every operator.
    """

    _lock = threading.Lock()
    #: By thread. The first to come replaces torch's function, and the last to go puts it back.
    _active: dict[int, _Around] = {}  # noqa: RUF012
    _original: Any = None

    def __init__(self, around: _Around) -> None:
        self._around = around
        never_compile_alone(_backward)

    def __enter__(self) -> None:
        with self._lock:
            if not self._active:
                BackwardWatcher._original = torch.autograd.backward
                torch.autograd.backward = _backward
            self._active[threading.get_ident()] = self._around

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._active.pop(threading.get_ident(), None)
            if not self._active:
                torch.autograd.backward = BackwardWatcher._original


def _backward(tensors: Any, *arguments: Any, **options: Any) -> None:
    run = functools.partial(BackwardWatcher._original, tensors, *arguments, **options)
    if (around := BackwardWatcher._active.get(threading.get_ident())) is None:
        return run()
    is_one = isinstance(tensors, list | tuple) and len(tensors) == 1
    return around(tensors[0] if is_one else tensors, run)

"""What the nodes of an autograd graph have saved, which torch keeps under private names."""

from typing import Any

import torch

#: The values of ATen's `Reduction`.
NONE, MEAN, SUM = range(3)


def reduction_in(node: Any) -> int | None:
    """None unless it is the node of one of torch's losses."""
    return getattr(node, "_saved_reduction", None)


def loss_input(node: Any) -> torch.Tensor | None:
    return getattr(node, "_saved_self", None)


def total_weight(node: Any) -> torch.Tensor:
    """What `nll_loss` has divided by."""
    total = node._saved_total_weight
    if total.element_size() < 4 and node._saved_weight is None:  # Too few digits for a count.
        return (node._saved_target != _signed(node._saved_ignore_index)).sum()
    return total


def label_count(node: Any) -> int:
    """Of `nll_loss`, with those that it ignores."""
    return node._saved_target.numel()


def divisor(node: Any) -> float | torch.Tensor:
    """A tensor only if it lies on a device."""
    with torch._C._DisableTorchDispatch():  # A mode cannot unpack a saved Python number.
        other = node._saved_other
        return other if isinstance(other, torch.Tensor) and not other.is_cpu else float(other)


def operand_shape(node: Any) -> tuple[int, ...]:
    """Of a sum or a mean."""
    return node._saved_self_sym_sizes


def reduced_axes(node: Any) -> list[int]:
    """Of a sum, mean, variance or `topk`. One that names none reduces the first too."""
    axes = getattr(node, "_saved_dim", None) or (0,)
    axes = (axes,) if isinstance(axes, int) else axes
    rank = len(getattr(node, "_saved_self_sym_sizes", ()))
    return [axis + rank if axis < 0 < rank else axis for axis in map(_signed, axes)]


def _signed(number: int) -> int:
    return number - (1 << 64) if number >= 1 << 63 else number

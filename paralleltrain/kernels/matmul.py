"""float32 matrix products by oneDNN, where MKL leaves half of the processor's width unused."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paralleltrain.compat.dispatcher import NO_ACTIVATION, Kernel, onednn_linear
from paralleltrain.kernels.sizes import rounded_down
from paralleltrain.kernels.transposing import contiguous

# Below so many multiplications, a call to oneDNN costs more than it saves.
_LEAST_WORK = 6_000_000
_LEAST_SIDE = 8
# Looking at a product, of any size, takes as long as oneDNN saves on so many multiplications.
_WORK_OF_LOOKING = 5_000_000


@functools.cache
def is_faster_than_mkl() -> bool:
    """MKL uses AVX-512 only on Intel's processors."""
    backends = torch.backends
    if backends.mkl.is_available() and backends.mkldnn.is_available():
        with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as info:
            return backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in info.read(99)
    return False


def net_gain(multiplications: int, dtype: torch.dtype) -> int:
    """From having these kernels for one product. Only the sign of a step's sum has a meaning."""
    is_taken = dtype is torch.float32 and multiplications >= _LEAST_WORK
    return is_taken * multiplications - _WORK_OF_LOOKING


def mm(left: Tensor, right: Tensor, *, out: Tensor | None = None) -> Tensor | None:
    return _product(left, right, None, out)


def addmm(
    bias: Tensor, left: Tensor, right: Tensor, *, out: Tensor | None = None, **factors: Any
) -> Tensor | None:
    return None if factors else _product(left, right, bias, out)


#: Compiled code calls those with `out`.
KERNELS: dict[str, Kernel] = {"mm": mm, "mm.out": mm, "addmm": addmm, "addmm.out": addmm}


def _product(left: Tensor, right: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor | None:
    if right.ndim != 2 or left.numel() * right.shape[1] < _LEAST_WORK or left.ndim != 2:
        return None
    (rows, inner), columns = left.shape, right.shape[1]
    operands = ((left, (rows, inner)), (right, (inner, columns)), (bias, (columns,)))
    if min(rows, inner, columns) < _LEAST_SIDE or not torch.backends.mkldnn.enabled:
        return None
    if not all(_suits(*each) for each in (*operands, (out, (rows, columns)))):
        return None
    if torch.is_autocast_enabled("cpu"):  # It passes over a call with `out`, but not our own calls.
        return None
    weight = right.t()
    if not (weight.is_contiguous() or right.is_contiguous()):
        return None
    # The size that follows the batch's is that of the axis along which `left` is slowest.
    if left.stride(1) == 1:
        result = _by_rows(left, weight, bias)
    elif bias is None and right.is_contiguous():
        result = _by_inner_axis(left, right)
    else:
        return None
    return result if out is None else out.copy_(result)


def _suits(tensor: Tensor | None, shape: tuple[int, ...]) -> bool:
    if tensor is None:
        return True
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter)
    return is_plain and tensor.dtype is torch.float32 and tensor.shape == shape


def _by_rows(left: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A forward pass, or the gradient of its input."""
    bias = None if bias is None else bias.contiguous()
    if (cut := rounded_down(len(left))) == len(left):
        return _linear(left, weight, bias)
    rest = torch.nn.functional.linear(left[cut:], weight, bias)
    return torch.cat([_linear(left[:cut], weight, bias), rest])


def _by_inner_axis(left: Tensor, right: Tensor) -> Tensor:
    """The gradient of a weight."""
    if (cut := rounded_down(len(right))) < len(right):
        return _by_inner_axis(left[:, :cut], right[:cut]).addmm_(left[:, cut:], right[cut:])
    (rows, inner), columns = left.shape, right.shape[1]
    # The first operand is transposed in memory, which is slow, so take the way that moves less.
    if (inner + rows) * columns < inner * rows and left.t().is_contiguous():
        return contiguous(_linear(right.t(), left, None).t())
    return _linear(left, right.t(), None)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return onednn_linear()(contiguous(input), weight, bias, *NO_ACTIVATION)

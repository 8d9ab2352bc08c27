"""Faster ways to compute what torch's CPU operators do, up to rounding and random draws.

Which way is taken follows from the processor and the shapes alone, so that a seed fixes the bits.
"""

import contextlib
import functools

from paralleltrain.compat.dispatcher import Kernel, Overrides
from paralleltrain.kernels import dropout, matmul, packed_lstm


def fast_kernels() -> contextlib.AbstractContextManager[None]:
    """For the calling thread."""
    return _overrides().in_this_thread() if Overrides.are_possible else contextlib.nullcontext()


@functools.cache
def _overrides() -> Overrides:
    # Above autograd for those that torch makes of other operators, and below it for the rest.
    kernels: dict[tuple[str, str], Kernel] = {
        ("dropout", "AutogradCPU"): dropout.dropout,
        ("lstm.data", "AutogradCPU"): packed_lstm.lstm,
    }
    if matmul.is_faster_than_mkl():
        kernels |= {(name, "CPU"): kernel for name, kernel in matmul.KERNELS.items()}
    return Overrides(kernels)

"""Faster ways to compute what torch's CPU operators do, up to rounding and random draws.

Which way is taken follows from the processor and the shapes alone, so that a seed fixes the bits.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch.nn.parameter import is_lazy

from paralleltrain.compat.dispatcher import Overrides
from paralleltrain.kernels import dropout, matmul, packed_lstm

# Above autograd for those that torch makes of other operators, and below it for the rest.
_COMPOSITES = Overrides(
    {("dropout", "AutogradCPU"): dropout.dropout, ("lstm.data", "AutogradCPU"): packed_lstm.lstm}
)
_PRODUCTS = Overrides({(name, "CPU"): kernel for name, kernel in matmul.KERNELS.items()})
# In elements. With only smaller matrices, looking at each product costs more than any gains.
_LEAST_WEIGHT = 1 << 14


@contextlib.contextmanager
def fast_kernels(weights: Iterable[torch.Tensor] | None = None) -> Iterator[None]:
    """For the calling thread. Given only small `weights`, it leaves matrix products to torch."""
    is_large = weights is None or any(
        is_lazy(each) or (each.ndim == 2 and each.numel() >= _LEAST_WEIGHT) for each in weights
    )
    with contextlib.ExitStack() as stack:
        if Overrides.are_possible:
            stack.enter_context(_COMPOSITES.in_this_thread())
            if is_large and matmul.is_faster_than_mkl():
                stack.enter_context(_PRODUCTS.in_this_thread())
        yield


@contextlib.contextmanager
def keeping_installed() -> Iterator[None]:
    """Around many short uses of `fast_kernels`, as installing them takes about a millisecond."""
    with _COMPOSITES.kept(), _PRODUCTS.kept():
        yield

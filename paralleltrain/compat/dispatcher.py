"""Putting Python functions in the place of torch's own kernels, for some threads and a while."""

import collections
import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from paralleltrain.compat.compiled import never_compile_alone
from paralleltrain.compat.overrides import has_saved_tensors_hooks

#: It returns None for a call that it leaves to torch.
Kernel = Callable[..., Any]
#: `linear(input, weight, bias, *NO_ACTIVATION)`, by oneDNN. It is not differentiable.
NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")
_INSTALLATIONS_KEPT = 1000


def onednn_linear() -> Callable[..., torch.Tensor]:
    return torch.ops.mkldnn._linear_pointwise.default._op


def is_transformed() -> bool:
    """Whether something other than backward differentiation follows this thread's operators."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def may_be_recomputed() -> bool:
    """Within an autograd function's forward, or hooks on saved tensors, as checkpointing has."""
    return has_saved_tensors_hooks() or not torch._C._is_fwd_grad_enabled()


class Overrides:
    """The dispatcher's table is the whole process's, so other threads are handed back to torch.

    Args:
        kernels: By the operator's name and the dispatch key.
    """

    #: Before torch 2.9, a kernel that has been replaced cannot be called.
    are_possible = hasattr(torch.library, "get_kernel")

    def __init__(self, kernels: Mapping[tuple[str, str], Kernel]) -> None:
        self._kernels = kernels
        self._lock = threading.RLock()  # The collector may end a `kept`, from within it.
        self._keepers = 0
        self._threads: list[int] = []
        self._library: Any = None
        self._has_warned = False
        # Another thread may be waiting for the GIL inside one of these when it is removed.
        self._kept_alive: collections.deque[Any] = collections.deque(
            maxlen=_INSTALLATIONS_KEPT * len(kernels)
        )

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        with self._lock:
            self._threads.append(thread := threading.get_ident())
        try:
            with self._lock:
                if self._library is None:
                    with self._quietly():
                        self._install()
            yield
        finally:
            with self._lock:
                self._threads.remove(thread)
                self._remove_if_unused()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Meanwhile they stay in the table when no thread uses them, and hand every call back."""
        with self._lock:
            self._keepers += 1
        try:
            yield
        finally:
            with self._lock:
                self._keepers -= 1
                self._remove_if_unused()

    def _remove_if_unused(self) -> None:
        # As Python exits, torch removes them itself.
        if not (self._threads or self._keepers or sys.is_finalizing()):
            library, self._library = self._library, None
            if library is not None:
                library._destroy()

    def _install(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for (name, key), kernel in self._kernels.items():
            if not _has_users_kernel(name, key):
                own = torch.library.get_kernel(f"aten::{name}", key)
                # Not by `Library.impl`, which would refuse a kernel that the user adds meanwhile.
                self._library.m.impl(name, key, self._with_fallback(kernel, own), True)
                self._kept_alive.append(torch.library.get_kernel(f"aten::{name}", key))

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """torch warns only once. Touching the filters makes Python repeat the user's warnings."""
        if self._has_warned and not torch.is_warn_always_enabled():
            yield
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            yield
        self._has_warned = not torch.is_warn_always_enabled()

    def _with_fallback(self, kernel: Kernel, own: Any) -> Kernel:
        threads, this_thread = self._threads, threading.get_ident

        def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
            result = kernel(*args, **kwargs) if this_thread() in threads else None
            return own.call_boxed(keys, *args, **kwargs) if result is None else result

        never_compile_alone(run)
        return run


def _has_users_kernel(name: str, key: str) -> bool:
    """One from Python that ours would hide, or one from C++ that hides torch's."""
    keys = key, "CPU", "Autograd", "CompositeImplicitAutograd"
    if any(f"aten/{name}/{each}" in torch.library._impls for each in keys):
        return True
    return f"\n{key} (inactive)" in torch._C._dispatch_dump(f"aten::{name}")

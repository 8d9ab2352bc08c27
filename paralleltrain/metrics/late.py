"""Values that follow from numbers on a device, and that the host reads only when it needs them."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from paralleltrain.system.streams import has_streams, mark, pinned_copy, wait_for


class Late:
    """The result of a function, of whose arguments some are late themselves."""

    #: It may show that a loss has been divided by zero.
    has_divisor = False

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call: Any = function, arguments
        self._value: Any = None
        self.has_divisor = any(each.has_divisor for each in arguments if isinstance(each, Late))

    @property
    def is_ready(self) -> bool:
        """Whether `result` would return without a wait."""
        arguments = self._call[1] if self._call else ()
        return all(each.is_ready for each in arguments if isinstance(each, Late))

    def result(self) -> Any:
        if self._call:
            function, arguments = self._call
            self._value, self._call = function(*map(now, arguments)), None
        return self._value


class _Transfer(Late):
    _threads = threading.local()

    def __init__(self, tensor: torch.Tensor) -> None:
        # Earlier ones give their pinned memory back first, as more of that is slow to get.
        pending = vars(self._threads).setdefault("pending", deque())
        while pending and pending[0].is_ready:
            pending.popleft().result()
        super().__init__(_arrived, pinned_copy(tensor.detach()), mark(tensor.device))
        pending.append(self)

    @property
    def is_ready(self) -> bool:
        return not self._call or self._call[1][1].query()


def _arrived(host: torch.Tensor, event: Any) -> Any:
    wait_for(event)
    return host.tolist()


def read_later(tensor: torch.Tensor) -> Any:
    """Its `tolist()` as of now, which is `Late` if the host would have to wait for that."""
    return tensor.tolist() if tensor.is_cpu or not has_streams(tensor.device) else _Transfer(tensor)


def later(function: Callable[..., Any], *arguments: Any) -> Any:
    """The function's result, which is `Late` if any argument is."""
    for each in arguments:
        if isinstance(each, Late):
            return Late(function, *arguments)
    return function(*arguments)


def now(value: Any) -> Any:
    """This waits for the device, if it has to."""
    return value.result() if isinstance(value, Late) else value


def together(values: dict[str, Any]) -> Any:
    """The same dictionary with every value read, which is `Late` if any of them is."""
    names = list(values)
    return later(lambda *read: dict(zip(names, read, strict=True)), *values.values())

"""What the stand-in has in place of NCCL and of CUDA's memory and events between processes.

Within one process, handles open the very objects, so that races between threads are found.
"""

import os
import threading
import weakref
from types import SimpleNamespace

import torch
import torch.distributed as dist

#: Each byte of what an aborted call leaves. As floats, they are finite.
NONSENSE = 0x40
_EXPORTED = weakref.WeakValueDictionary()
# As with CUDA, exported memory is kept until its counter has been released.
_COUNTED = {}


class Event(torch.Event):
    """Kernels run at once, so what another process has recorded has ended."""

    def ipc_handle(self):
        _EXPORTED[handle := f"{os.getpid()} {id(self)}"] = self
        return handle

    @classmethod
    def from_ipc_handle(cls, device, handle):
        return _EXPORTED.get(handle) or cls()


def _share(storage):
    from tests.support.standin import share

    tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    path = share(tensor)[0]
    _EXPORTED[path] = _COUNTED[path.encode(), 7] = storage
    return storage.device.index, path, storage.nbytes(), 0, path.encode(), 7, b"", False


def _open(index, path, size, *_):
    from tests.support.standin import open_shared

    if (storage := _EXPORTED.get(path)) is not None and storage.device.index == index:
        return storage
    try:
        return open_shared((path, size, index, torch.uint8, ((size,), (1,), 0))).untyped_storage()
    except OSError as error:
        raise RuntimeError(str(error)) from None


class Backend:
    """gloo on the tensors' memory. A wait blocks the host, as the next use of a GPU would.

    As with NCCL, a call whose peer has died goes on until it is aborted. It then leaves nonsense,
    and does not raise.
    """

    def __init__(self, store, rank, size, timeout):
        from paralleltrain.compat.process_groups import gloo_on_loopback

        self._gloo = gloo_on_loopback(store, rank, size, timeout, timeout)
        self._aborted = threading.Event()

    def abort(self):
        from paralleltrain.compat.process_groups import abort_gloo

        self._aborted.set()
        abort_gloo(self._gloo)

    def __getattr__(self, name):
        method = getattr(self._gloo, name)
        return lambda *given: SimpleNamespace(wait=lambda: self._run(method, *map(_on_host, given)))

    def _run(self, method, result, *others):
        try:
            return method(result, *others).wait()
        except RuntimeError:
            self._aborted.wait()
        (result[0] if isinstance(result, list) else result).view(torch.uint8).fill_(NONSENSE)


def _on_host(value):
    if isinstance(value, list):
        return list(map(_on_host, value))
    if isinstance(value, torch.Tensor):
        assert value.device.type == "standin", "As NCCL, it takes no tensors on the CPU."
        return torch.ops.standin.on_host(value)
    return value


def register():
    storage = torch.UntypedStorage
    storage._share_standin_, storage._new_shared_standin = _share, staticmethod(_open)
    storage._release_ipc_counter_standin = staticmethod(lambda *key: _COUNTED.pop(key, None))
    dist.Backend.register_backend("standin_gloo", Backend, devices=["standin"])

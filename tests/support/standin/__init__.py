"""A stand-in accelerator: a real torch device, "standin", on the host's memory and kernels.

It refuses what CUDA refuses, and counts what would make a host and a GPU wait for each other.
"""

import ctypes
import os
import sys
import warnings

import torch

from tests.support import ROOT
from tests.support.standin import module, operators, sharing
from tests.support.standin.build import built_library

DEVICES = ["standin:0", "standin:1"]
#: Names the folder of the journals. A process that inherits it has the stand-in.
VARIABLE = "PARALLELTRAIN_STANDIN"
#: What CUDA's `set_sync_debug_mode` warns of. It overlooks a wait for an event.
_SYNCHRONIZING = (b"blocking", b"device_waits", b"stream_waits")
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(__file__))


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int)
def _find_caller(kind, buffer, size):
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame:
        path = "/".join(frame.f_code.co_filename.split("/")[-2:])
        text = f"{path}:{frame.f_lineno}".encode()[: size - 1]
        ctypes.memmove(buffer, text, len(text))
        if module.warns_of_waits and kind.startswith(_SYNCHRONIZING):
            where = frame.f_code.co_filename, frame.f_lineno
            warnings.warn_explicit("called a synchronizing operation", UserWarning, *where)


def register(folder):
    """It cannot be undone. Until `plug_in`, torch is like a build for a GPU that is not there."""
    if module.backend is not None:
        return
    module.backend = backend = ctypes.CDLL(str(built_library()))
    torch.utils.rename_privateuse1_backend("standin")
    backend.standin_register(os.fsencode(f"{folder}/{os.getpid()}"), _find_caller)
    operators.register(backend)
    sharing.register()
    torch._register_device_module("standin", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def plug_in(count=2):
    module.backend.standin_set_device_count(count)
    module.backend.standin_set_device(0)


def environment(folder):
    """The variables with which a process has the stand-in."""
    path = [built_library().parent, ROOT, os.environ.get("PYTHONPATH")]
    return {VARIABLE: str(folder), "PYTHONPATH": os.pathsep.join(map(str, filter(None, path)))}


def join():
    """Gives this process the stand-in, if the test that started it has it."""
    if folder := os.environ.get(VARIABLE):
        register(folder)
        plug_in()


def on_host(tensor):
    """A CPU tensor on the same memory. Nothing is counted."""
    return torch.ops.standin.on_host(tensor.detach())


def share(tensor):
    """A handle that can be pickled, and opened for as long as the tensor lives."""
    storage = tensor.untyped_storage()
    if not hasattr(storage, "standin_file"):
        memory = torch.empty(storage.nbytes(), dtype=torch.uint8)
        memory.set_(torch.UntypedStorage._new_using_fd_cpu(storage.nbytes()))
        torch.ops.standin.move_into(tensor.detach(), memory)
        storage.standin_file = f"/proc/{os.getpid()}/fd/{memory.untyped_storage()._get_shared_fd()}"
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return storage.standin_file, storage.nbytes(), tensor.device.index, tensor.dtype, layout


def open_shared(handle):
    """As with CUDA, the tensor is on its owner's device, and counts as its owner's memory."""
    path, size, index, dtype, layout = handle
    with open(path, "r+b") as file:
        storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), size)
    tensor = torch.empty(0, dtype=dtype).set_(storage).as_strided(*layout)
    return torch.ops.standin.on_device(tensor, index)

"""`torch.standin`, which is to the stand-in what `torch.cuda` is to CUDA."""

import contextlib
import ctypes

import torch

from tests.support.standin import sharing

TOTAL_BYTES = 16 << 30
#: The loaded library.
backend = None
Stream, Event = torch.Stream, sharing.Event
warns_of_waits = False


class _Bytes(ctypes.Structure):
    _fields_ = (("live", ctypes.c_int64), ("peak", ctypes.c_int64))


def _index(device=None):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    return current_device() if device is None else device


def _bytes(device):
    backend.standin_bytes.restype = ctypes.POINTER(_Bytes)
    return backend.standin_bytes(_index(device)).contents


def _generator(device=None):
    return torch.ops.standin.default_generator(_index(device))


def device_count():
    return backend.standin_device_count()


def is_available():
    return device_count() > 0


def is_initialized():
    return is_available()


def _lazy_init():
    """Without this, torch 2.8 takes the device for unused, and never waits for it."""


def _is_in_bad_fork():
    return False


def current_device():
    return backend.standin_current_device()


def set_device(device):
    if _index(device) >= device_count():
        raise RuntimeError(f"Invalid device ordinal: {device}")
    if _index(device) >= 0:
        backend.standin_set_device(_index(device))


@contextlib.contextmanager
def device(device):
    before = current_device()
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def can_device_access_peer(device, peer):
    return _index(device) != _index(peer)


def get_device_name(device=None):
    return "Stand-in"


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation=True):
    return True


def synchronize(device=None):
    torch.accelerator.synchronize(_index(device))


def set_sync_debug_mode(mode):
    global warns_of_waits
    warns_of_waits = {"default": False, "warn": True}[mode]


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


def set_stream(stream):
    torch.accelerator.set_stream(stream)


def stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def manual_seed(seed):
    _generator().manual_seed(seed)


def manual_seed_all(seed):
    for index in range(device_count()):
        _generator(index).manual_seed(seed)


def initial_seed():
    return _generator().initial_seed()


def get_rng_state(device=None):
    return _generator(device).get_state()


def set_rng_state(state, device=None):
    _generator(device).set_state(state)


def memory_allocated(device=None):
    return _bytes(device).live


def max_memory_allocated(device=None):
    return _bytes(device).peak


def reset_peak_memory_stats(device=None):
    _bytes(device).peak = _bytes(device).live


def mem_get_info(device=None):
    return TOTAL_BYTES - memory_allocated(device), TOTAL_BYTES


def empty_cache():
    """Freed memory goes back at once, so there is no cache."""


def __getattr__(name):
    if name == "default_generators":
        return tuple(map(_generator, range(device_count())))
    raise AttributeError(f"module 'torch.standin' has no attribute {name!r}")

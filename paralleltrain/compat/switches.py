"""torch's process-wide switches that decide how an operator computes."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial, reduce
from typing import Any

import torch

#: Under torch.backends, each before those that setting it also moves.
_ATTRIBUTES = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "mkldnn.enabled",
    "mkldnn.deterministic",
)
#: The same, since torch 2.9.
_PRECISIONS = (
    "fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")

_Switch = tuple[Callable[[], Any], Callable[[Any], None]]


def read_switches() -> dict[str, Any]:
    values = {name: _value(get) for name, (get, _) in _switches(_autocast_devices()).items()}
    return {name: value for name, value in values.items() if value is not None}


def set_switches(values: Mapping[str, Any]) -> None:
    for name, (get, set_to) in _switches(_autocast_devices()).items():
        if name in values and _value(get) != values[name]:
            set_to(values[name])


@contextlib.contextmanager
def full_float32() -> Iterator[None]:
    """Inside this context, no product of float32 is computed with fewer digits."""
    before = read_switches()
    wanted: dict[str, Any] = {n: "ieee" for n in _PRECISIONS if before.get(n) in ("tf32", "bf16")}
    older = {"matmul": "highest", "cudnn.allow_tf32": False}
    try:
        set_switches(wanted | {name: older[name] for name in older.keys() & before.keys()})
        yield
    finally:
        set_switches(before)


@contextlib.contextmanager
def without_stale_casts() -> Iterator[None]:
    """An enclosing autocast would keep its copies of the weights through all of their updates."""
    was_enabled = torch.is_autocast_cache_enabled()
    if enclosing_autocasts():
        torch.clear_autocast_cache()
        torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def enclosing_autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """This thread's, as arguments for `torch.autocast`."""
    if not torch._C._is_any_autocast_enabled():
        return ()
    enabled = filter(torch.is_autocast_enabled, _autocast_devices())
    return tuple((each, torch.get_autocast_dtype(each)) for each in enabled)


def _autocast_devices() -> tuple[str, ...]:
    """Not cached, as importing a package may add an accelerator to torch."""
    accelerator = torch.accelerator.current_accelerator()
    return ("cpu", accelerator.type if accelerator else "cuda")


def _value(get: Callable[[], Any]) -> Any:
    """None for a switch that sums up several, once those have been set apart."""
    with contextlib.suppress(RuntimeError):
        return get()
    return None


@cache
def _switches(autocast_devices: tuple[str, ...]) -> dict[str, _Switch]:
    found: dict[str, _Switch] = {
        "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
        "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        "determinism": (torch.get_deterministic_debug_mode, _set_determinism),
        "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    }
    found["autocast cache"] = torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
    for device in autocast_devices:
        for name, get, set_to in (
            ("autocast", torch.is_autocast_enabled, torch.set_autocast_enabled),
            ("autocast dtype", torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            found[f"{device} {name}"] = partial(get, device), partial(set_to, device)
    has_precisions = hasattr(torch.backends, "fp32_precision")
    for path in _ATTRIBUTES + (_PRECISIONS if has_precisions else ()):
        *parents, name = path.split(".")
        owner = reduce(getattr, parents, torch.backends)
        found[path] = partial(getattr, owner, name), partial(setattr, owner, name)
    cuda = torch.backends.cuda
    for name in _ATTENTION_KERNELS:
        found[name] = getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp")
    return found


def _set_determinism(mode: int) -> None:
    # Unlike torch.set_deterministic_debug_mode, this also tells the compiler.
    torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)

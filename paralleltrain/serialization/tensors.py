"""What every format needs of a tensor: its dtype and bytes, and cheap looks at its values."""

import cmath
import ctypes
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# Not `getattr(torch, name)`, which imports submodules on demand.
_DTYPES = {name: value for name, value in vars(torch).items() if type(value) is torch.dtype}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES:
        raise ValueError(f"{name!r:.100} is not a dtype.")
    return _DTYPES[name]


def is_dense(value: Any) -> bool:
    """Whether it is a tensor of ordinary numbers in ordinary memory."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
    )


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Strides without gaps that keep the tensor's memory format."""
    # Even the stride of a dimension of size 1 matters: it tells convolutions the format.
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A dense tensor's bytes in row-major order; a view, if it is contiguous and on the CPU."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if not flat.numel():
        return np.empty(0, np.uint8)
    # Not `numpy()`, which would mark the driver's storage as never again resizable.
    memory = {
        "version": 3,
        "typestr": "|u1",
        "shape": (flat.nbytes,),
        "data": (flat.data_ptr(), False),
    }
    return np.asarray(SimpleNamespace(__array_interface__=memory, owner=flat))


def tensor_from_bytes(data: Any, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    """A new tensor, aligned and resizable like any other."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if type(data) is bytes and len(data) == tensor.nbytes:  # The quicker way takes nothing else.
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    else:
        tensor_bytes(tensor).data[:] = data
    return tensor


def count_not_finite(tensor: torch.Tensor) -> int:
    tensor = tensor.detach()
    return 0 if has_finite_sum(tensor) else tensor.numel() - int(tensor.isfinite().sum())


def has_finite_sum(tensor: torch.Tensor) -> bool:
    return cmath.isfinite(tensor.sum().item())


def quick_checksum(tensor: torch.Tensor) -> object:
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    if not flat.numel():
        return 0
    words = flat.as_strided(flat.shape, (1,)).view(_INTEGERS.get(flat.element_size(), torch.int64))
    if words.element_size() < 4:
        return int(words.sum(dtype=torch.int32))
    # Summing in the words' own type wraps around, and needs no wider copy. Two flipped signs
    # cancel in that, but not in the sum of the values.
    return int(words.sum(dtype=words.dtype)), repr(flat.sum().item())


def quick_checksums(tensors: Iterable[torch.Tensor]) -> list[object]:
    """To compare with another call's. Those on a device, which must be one, take one wait."""
    found = [quick_checksum(each) if each.is_cpu else _sums_as_bytes(each) for each in tensors]
    waiting = [each for each in found if isinstance(each, torch.Tensor)]
    rows = iter(torch.stack(waiting).tolist() if waiting else ())
    return [next(rows) if isinstance(each, torch.Tensor) else each for each in found]


def _sums_as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The sums of `quick_checksum`, in 24 bytes whatever their types."""
    flat = tensor.detach().resolve_conj().reshape(-1).contiguous()
    words = flat.as_strided(flat.shape, (1,)).view(_INTEGERS.get(flat.element_size(), torch.int64))
    if words.element_size() < 4:
        sums = [words.sum(dtype=torch.int32)]
    else:
        sums = [words.sum(dtype=words.dtype), flat.sum()]
    parts = [each.reshape(1).view(torch.uint8) for each in sums]
    return torch.cat([*parts, parts[0].new_zeros(24 - sum(map(len, parts)))])

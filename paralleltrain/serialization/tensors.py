"""A tensor's bytes, and cheap looks at its values."""

import cmath

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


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

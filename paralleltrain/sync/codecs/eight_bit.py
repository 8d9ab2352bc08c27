"""A byte for each element, with error feedback.

A message holds a float32 scale for each block of 256 elements, then each element's multiple of
its scale, from -127 to 127.
"""

import numpy as np
import torch
from torch.nn.functional import pad

from paralleltrain.sync.codecs import MessageError, require_length, to_bytes, to_device
from paralleltrain.sync.group import Group

_BLOCK = 256
_LEVELS = 127


def all_reduce(values: torch.Tensor, group: Group) -> torch.Tensor:
    """The workers' sum, nearly. What is missing from it stays in their `values`."""
    stripes = values.tensor_split(group.workers)
    own = stripes[group.rank]
    for message in group.all_to_all([take(stripe) for stripe in stripes]):
        own += decode(message, own)
    messages = group.all_gather(take(own))
    return torch.cat(list(map(decode, messages, stripes)))


def take(values: torch.Tensor) -> bytes:
    """Encode a vector, and leave only the rounding error in it."""
    blocks = _blocks(values)
    scales = blocks.abs().amax(1, keepdim=True).div_(_LEVELS).float()
    scales.clamp_(min=torch.finfo(torch.float32).tiny)
    levels = blocks.div_(scales).round_().to(torch.int8).view(-1)[: len(values)]
    message = to_bytes([scales, levels])
    if not np.isfinite(np.frombuffer(message, "<f4", len(scales))).all():
        raise FloatingPointError("An update is too large to send.")
    values -= _expand(scales, levels, values.dtype)
    return message


def decode(message: bytes, like: torch.Tensor) -> torch.Tensor:
    """Raises MessageError for bytes that do not hold a vector as long as `like`."""
    blocks = -(-len(like) // _BLOCK)
    require_length(message, 4 * blocks + len(like))
    scales = torch.from_numpy(np.frombuffer(message, "<f4", blocks).copy()).view(-1, 1)
    if not (scales * (_LEVELS + 1)).isfinite().all():
        raise MessageError("A message has a scale that is out of range.")
    levels = torch.from_numpy(np.frombuffer(message, np.int8)[4 * blocks :].copy())
    return _expand(to_device(scales, like.device), to_device(levels, like.device), like.dtype)


def _blocks(values: torch.Tensor) -> torch.Tensor:
    return pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)


def _expand(scales: torch.Tensor, levels: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _blocks(levels).to(dtype).mul_(scales).view(-1)[: len(levels)]

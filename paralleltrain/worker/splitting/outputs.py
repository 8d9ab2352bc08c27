"""Gathering the model's outputs and the targets, so that a loss sees the whole batch."""

import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from paralleltrain.input.batches import leaves_of, map_leaves
from paralleltrain.serialization.tensors import tensor_bytes, tensor_from_bytes
from paralleltrain.worker.exchange import Exchange, Tag
from paralleltrain.worker.splitting.method import Method

_ALIGNMENT = 16
_SHAPES_DIFFER = "The shapes of the model's outputs depend on all samples of a batch."
#: Each with the axis of its samples, if it has one.
_Tensors = list[tuple[torch.Tensor, int | None]]
#: Each tensor's parts and the workers' shares, by the ranks of those that have rows.
_Parts = tuple[list[dict[int, torch.Tensor]], dict[int, float]]


def shapes_of(value: Any) -> list[list[int] | None]:
    return [list(each.shape) if torch.is_tensor(each) else None for each in leaves_of(value)]


def gathered(value: Any, method: Method, exchange: Exchange) -> Any:
    """`value` with each tensor joined along its samples' axis. One with no such axis is averaged.

    Every worker then computes the same loss, so the backward pass needs no exchange.
    """
    if method.reference is not None:
        method.axes = _find_axes(shapes_of(value), method.reference.outputs, exchange)
    leaves = list(zip(leaves_of(value), method.axes, strict=True))
    tensors = [(each, axis) for each, axis in leaves if torch.is_tensor(each)]
    stays = bool(tensors) and all(exchange.keeps(each) for each, _ in tensors)
    parts, shares = (_on_device if stays else _through_host)(tensors, exchange)
    joined = iter(
        _Gathered.apply(each, axis, found, shares, exchange)
        for (each, axis), found in zip(tensors, parts, strict=True)
    )
    return map_leaves(lambda leaf: next(joined) if torch.is_tensor(leaf) else leaf, value)


def _through_host(tensors: _Tensors, exchange: Exchange) -> _Parts:
    header = struct.Struct(f"<?d{len(tensors)}q")
    lengths = [0 if axis is None else each.shape[axis] for each, axis in tensors]
    own = [tensor_bytes(each).data for each, _ in tensors] if exchange.has_rows else []
    heading = header.pack(exchange.has_rows, exchange.share, *lengths)
    received = exchange.gather(Tag.OUTPUTS, b"".join([heading, *own]))
    parts: list[dict[int, torch.Tensor]] = [{} for _ in tensors]
    shares = {}
    for rank, data in enumerate(received):
        has_rows, share, *lengths = header.unpack_from(data)
        if not has_rows:
            continue
        shares[rank], start = share, header.size
        for found, (like, axis), length in zip(parts, tensors, lengths, strict=True):
            shape = _shape(like, axis, length)
            stop = start + shape.numel() * like.element_size()
            found[rank] = tensor_from_bytes(data[start:stop], like.dtype, shape).to(like.device)
            start = stop
        if start != len(data):
            raise ValueError(_SHAPES_DIFFER)
    return parts, shares


def _on_device(tensors: _Tensors, exchange: Exchange) -> _Parts:
    """The hosts agree on the lengths. Then all tensors travel in one row of bytes per worker."""
    forms = [(each.dtype, _shape(each, axis, 0)) for each, axis in tensors]
    lengths = [0 if axis is None else each.shape[axis] for each, axis in tensors]
    form = zlib.crc32(repr(forms).encode())
    rows = exchange.agree(Tag.OUTPUTS, 0, exchange.has_rows, exchange.share, form, *lengths)
    having = {rank: each for rank, each in enumerate(rows) if each[0]}
    if len({each[2] for each in rows}) > 1:
        raise ValueError(_SHAPES_DIFFER)
    shapes = {
        rank: [_shape(*pair, int(n)) for pair, n in zip(tensors, each[3:], strict=True)]
        for rank, each in having.items()
    }
    widths = [
        max(own[number].numel() for own in shapes.values()) * each.element_size()
        for number, (each, _) in enumerate(tensors)
    ]
    starts = [0, *itertools.accumulate(each + -each % _ALIGNMENT for each in widths)]

    def views(row: torch.Tensor, rank: int) -> Iterator[torch.Tensor]:
        for (like, _), start, shape in zip(tensors, starts, shapes[rank], strict=False):
            data = row[start : start + shape.numel() * like.element_size()]
            yield data.view(like.dtype).view(shape)

    row = tensors[0][0].new_zeros(starts[-1], dtype=torch.uint8)
    if exchange.has_rows:
        for view, (each, _) in zip(views(row, exchange.rank), tensors, strict=True):
            view.copy_(each.detach())
    table = exchange.stacked(row)
    received = zip(*(views(table[rank], rank) for rank in having), strict=True)
    parts = [dict(zip(having, each, strict=True)) for each in received]
    return parts, {rank: each[1] for rank, each in having.items()}


def _shape(like: torch.Tensor, axis: int | None, length: int) -> torch.Size:
    return torch.Size(length if n == axis else size for n, size in enumerate(like.shape))


def _find_axes(own: list[Any], whole: list[Any], exchange: Exchange) -> list[int | None]:
    first = exchange.values(Tag.OUTPUTS, own)[0]
    if len(first) != len(whole):
        raise ValueError("The loss is given a list with an item for each sample.")
    pairs = (zip(a or (), b or (), strict=True) for a, b in zip(first, whole, strict=True))
    return [next((n for n, (a, b) in enumerate(sizes) if a != b), None) for sizes in pairs]


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        own: torch.Tensor,
        axis: int | None,
        parts: dict[int, torch.Tensor],
        shares: dict[int, float],
        exchange: Exchange,
    ) -> torch.Tensor:
        rank, workers = exchange.rank, exchange.workers
        if axis is not None:
            start = sum(each.shape[axis] for r, each in parts.items() if r < rank in parts)
            context.constants = workers * (rank in parts), (axis, start, own.shape[axis])
            return torch.cat(list(parts.values()), axis)
        context.constants = workers * shares.get(rank, 0), None
        parts = {r: each for r, each in parts.items() if shares[r]}
        first, *others = parts.values()
        stays = exchange.keeps(first) and first.is_floating_point()
        if not stays and all(torch.equal(first, each) for each in others):
            return first
        mean = torch.stack([each * shares[r] for r, each in parts.items()]).sum(0)
        if stays:
            return first.where((torch.stack(list(parts.values())) == first).all(), mean)
        return mean

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        factor, rows = context.constants
        return (gradient if rows is None else gradient.narrow(*rows)) * factor, *[None] * 4

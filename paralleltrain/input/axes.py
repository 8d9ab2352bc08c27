"""Which axis of each output holds the samples, found by running the model on other rows."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from paralleltrain.input.batches import ARRAYS, map_leaves, parts_of
from paralleltrain.input.references import References, Snapshot


def is_in_doubt(batch: Any, output: Any, samples: int) -> bool:
    """Whether sizes alone may point to the wrong axis. The batch, too, may be time-major."""
    inputs = next((each.shape for _, each in _arrays(batch)), ())
    shapes = [tuple(each.shape) for _, each in _arrays(output)]
    is_list = isinstance(output, list) and len(output) == samples
    return is_list or any(
        shape[0] != samples
        or samples in shape[1:]
        or (len(shape) > 2 and shape[:2] == tuple(inputs[:2]))
        for shape in shapes
    )


@contextlib.contextmanager
def leaving_no_trace(code: Any) -> Iterator[None]:
    """On what `code` refers to, such as a list that a hook on the model appends to."""
    found = References({"code": code}, enters_networks=True)
    objects = (each for each in found.objects.values() if not isinstance(each[1], ARRAYS))
    before = Snapshot(objects, (found.variables[key] for key in found.assigned))
    try:
        yield
    finally:
        before.put_back()


def sample_axes(run: Callable[[Any], Any], batch: Any, output: Any) -> dict[str, int]:
    """By the path of each part of `output`, which `run` gave for `batch`.

    Along the axis of the samples, some rows of the batch give those rows of the output. Along
    time they do not. If the model mixes or draws, the axis that grows with the batch's first does.
    """
    whole, by_shape = dict(_arrays(output)), None
    inputs = next((each.shape for _, each in _arrays(batch)), ())
    for axis, size in enumerate(inputs[:2]):
        rows = [size - 1] * (3 if size == 2 else 2)
        with contextlib.suppress(Exception):  # A model may take only some sizes.
            parts = dict(_arrays(run(_picked(batch, axis, size, rows))))
            found = {
                path: moved
                for path, each in whole.items()
                if (moved := _moved_axis(each, parts[path], size, len(rows))) is not None
                and parts.keys() == whole.keys()
            }
            if found and all(_close(_take(whole[p], a, rows), parts[p]) for p, a in found.items()):
                return found
            by_shape = found if axis == 0 else by_shape
    return by_shape or {}


def _picked(batch: Any, axis: int, size: int, rows: list[int]) -> Any:
    def pick(leaf: Any) -> Any:
        sizes = leaf.shape[: axis + 1] if isinstance(leaf, ARRAYS) else ()
        own = next((each for each in range(len(sizes))[::-1] if sizes[each] == size), None)
        return leaf if own is None else _take(leaf, own, rows)

    return map_leaves(pick, batch)


def _take(array: Any, axis: int, rows: list[int]) -> Any:
    return array[(slice(None),) * axis + (rows,)]


def _moved_axis(whole: Any, part: Any, size: int, rows: int) -> int | None:
    pairs = zip(whole.shape, part.shape, strict=False)
    return next((axis for axis, pair in enumerate(pairs) if pair == (size, rows)), None)


def _close(one: Any, other: Any) -> bool:
    one, other = torch.as_tensor(one).cpu(), torch.as_tensor(other).cpu()
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    scale = one.nan_to_num(0, 0, 0).abs().median().item() if one.numel() else 0
    return torch.allclose(one, other, 0.02, 0.02 * scale + 1e-7, equal_nan=True)


def _arrays(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """With the paths that `join_outputs` knows them by."""
    for key, part in (parts_of(value) or {}).items():
        yield from _arrays(part, f"{path}/{key}")
    if isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        yield path, value

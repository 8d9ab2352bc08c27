"""Finding where a joined output holds its samples, and cutting it up there."""

import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from paralleltrain.checks import describe
from paralleltrain.inference.forms import flatten, has_rows, unflatten
from paralleltrain.inference.requests import Request

# Its stub says that it returns None.
_split_copies: Any = torch.split_with_sizes_copy


class NotSplittableError(Exception):
    """Says why an output cannot be shared out among its requests."""


class Cut(NamedTuple):
    """A tensor's shape on either side of the axis that holds its samples."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    def fits(self, leaf: Any, rows: int) -> bool:
        return has_rows(leaf) and leaf.shape == (*self.before, rows, *self.after)


class Layout(NamedTuple):
    """How an output nests, and a Cut for each of its leaves but None."""

    form: Hashable
    cuts: tuple[Cut | None, ...]

    def split(self, output: Any, requests: Sequence[Request]) -> Sequence[Any]:
        """An output of its own for each request, sharing no memory with the others."""
        rows, device = [request.rows for request in requests], requests[0].device
        leaves, form = flatten(output)
        if form != self.form:
            raise NotSplittableError("the form of its output varies")
        columns: list[Any] = []
        for leaf, cut in zip(leaves, self.cuts, strict=True):
            if cut is None and leaf is None:
                columns.append(itertools.repeat(None, len(rows)))
            elif cut is not None and cut.fits(leaf, sum(rows)):
                whole = (leaf.detach() if leaf.requires_grad else leaf).to(device)
                columns.append(_split_copies(whole, rows, len(cut.before)))
            else:
                raise NotSplittableError("the shape of its output varies")
        if self.form is None:
            return list(columns[0])
        return [unflatten(output, iter(own)) for own in zip(*columns, strict=True)]


def find_layout(joined: Any, requests: Sequence[Request]) -> Layout:
    """The layout by which `joined` splits into the results that the requests got alone.

    The samples are on the axis that grew as they did. One output alone cannot tell which.
    """
    joined_rows, alone_rows = sum(request.rows for request in requests), requests[0].rows
    large, form = flatten(joined)
    small, small_form = flatten(requests[0].result)
    if form != small_form:
        raise NotSplittableError("the form of its output depends on the number of samples")
    if not large:
        raise NotSplittableError("its output is empty")

    def find_cut(whole: Any, part: Any) -> Cut | None:
        if whole is None and part is None:
            return None
        shape = tuple(whole.shape) if has_rows(whole) else ()
        for axis, size in enumerate(shape):
            cut = Cut(shape[:axis], shape[axis + 1 :])
            if size == joined_rows and cut.fits(part, alone_rows):
                return cut
        raise NotSplittableError(f"its output holds {describe(part)}, with no axis of samples")

    layout = Layout(form, tuple(map(find_cut, large, small)))
    for request, part in zip(requests, layout.split(joined, requests), strict=True):
        alone, alone_form = flatten(request.result)
        if alone_form != form or not all(map(_close, alone, flatten(part)[0])):
            raise NotSplittableError("it answers them differently together than alone")
    return layout


def _close(one: Any, other: Any) -> bool:
    """Whether they differ by no more than another order of summing would explain."""
    if not (has_rows(one) and has_rows(other)):
        return one is None and other is None
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    tolerance = torch.finfo(one.dtype).eps ** 0.5
    # The median, as masked entries may be huge.
    sizes = one[one.isfinite() & (one != 0)].abs()
    typical = sizes.median().item() if len(sizes) else 0.0
    return torch.allclose(one, other, tolerance, tolerance * typical, equal_nan=True)

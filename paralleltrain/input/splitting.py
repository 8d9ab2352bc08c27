"""full_batch: which of a batch's inputs have a row for each sample, and cutting those."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from paralleltrain.checks import describe
from paralleltrain.errors import DataError
from paralleltrain.input.batches import (
    ARRAYS,
    count_graphs,
    has_offsets,
    leaves_of,
    parts_of,
    rebuild,
)
from paralleltrain.serialization.records import record_fields
from paralleltrain.serialization.tensors import is_dense

_MOST_REMEMBERED = 1024
_FORMS = "True, False, None, or tuples, lists and dicts of those that are shaped like the batch"


def check_marks(marks: Any) -> Any:
    if isinstance(marks, Mapping):
        return {key: check_marks(each) for key, each in marks.items()}
    if isinstance(marks, tuple | list):
        return tuple(map(check_marks, marks))
    if marks is None or isinstance(marks, bool):
        return marks
    raise TypeError(f"full_batch's split takes {_FORMS}, not {marks!r}.")


def bounds_of(samples: int, part: int, parts: int, least: int = 1) -> slice:
    """The first parts may be one sample longer, and the last are empty rather than too short."""
    size, longer = divmod(samples, max(min(parts, samples // least), 1))
    start, stop = (min(each * size + min(each, longer), samples) for each in (part, part + 1))
    return slice(start, stop)


def least_part_for(model: torch.nn.Module) -> int:
    """Batch normalisation of flat features has no variance in one sample, and raises."""
    kinds = torch.nn.BatchNorm1d, torch.nn.LazyBatchNorm1d
    return 2 if any(isinstance(each, kinds) for each in model.modules()) else 1


class _Unsent:
    """What one process has seen. A pickle, and so a digest of the job, leaves it out."""

    def __init__(self) -> None:
        self.forms: set[Any] = set()

    def __reduce__(self) -> Any:
        return _Unsent, ()


@dataclass(frozen=True)
class Splitter:
    """`marks` is shaped like a batch: True to split, False to give whole, None to go by length."""

    marks: Any = None
    least_part: int = 1
    #: The paths and shapes of unmarked inputs that some batch has shown to have no row per sample.
    _whole: _Unsent = field(default_factory=_Unsent, compare=False, repr=False)

    def count(self, batch: Any, indices: int | None = None) -> int:
        """The length of the first input that is marked for splitting, else of the first unmarked.

        `indices` is how many data set items were collated, which outranks the second of these.
        """
        if self.marks is None and has_offsets(batch):
            raise DataError(
                "full_batch cannot split flat ids with offsets. Pad the ids to a row for each "
                "sample, with the bag's padding_idx, or leave full_batch out."
            )
        if batch is None and indices is not None:  # The collate_fn has dropped them all.
            return 0
        inputs = [each for each in _inputs(batch, self.marks, "batch") if each[1] is not False]
        marked = [_length(value, path) for value, mark, path in inputs if mark]
        arrays = [len(v) for v, *_ in inputs if isinstance(v, ARRAYS) and v.ndim]
        lists = [len(v) for v, *_ in inputs if isinstance(v, list | tuple)]
        if self.marks is None and len(set(arrays)) > 1 and count_graphs(batch):
            raise DataError(
                "full_batch cannot split graphs whose nodes are joined. Pad them to a row for each "
                "graph, or leave full_batch out."
            )
        lengths = marked or [n for n in (*arrays, *lists) if n == indices] or arrays or lists
        if not lengths:
            raise DataError(
                f"full_batch has nothing to split in the batch, {describe(batch)}. Make batches of "
                "tensors, arrays or lists that have a row for each sample."
            )
        return lengths[0]

    def cut(self, batch: Any, samples: int, rows: slice) -> Any:
        def cut(value: Any, marks: Any, path: str) -> Any:
            if (parts := _marked_parts(value, marks, path)) is not None:
                return rebuild(value, {key: cut(*each) for key, each in parts.items()})
            if marks and _length(value, path) != samples:
                raise DataError(
                    f"full_batch is to split {path}, {describe(value)}, but the batch has "
                    f"{samples} samples. Mark it False in split, to give it whole to each worker."
                )
            if marks is False or not _has_rows(value):
                return value
            # A matrix of 32 rows must not be split with a last batch of 32 samples.
            form = path, tuple(value.shape) if is_dense(value) else len(value)
            if len(value) != samples and len(self._whole.forms) < _MOST_REMEMBERED:
                self._whole.forms.add(form)
            if len(value) != samples or (marks is None and form in self._whole.forms):
                return value
            if isinstance(value, torch.Tensor) and not is_dense(value):
                raise DataError(
                    f"full_batch cannot split {path}, a sparse or nested tensor. Make it dense, or "
                    "mark it False in split to give it whole to each worker."
                )
            return value[rows]

        return cut(batch, self.marks, "batch")


def _inputs(value: Any, marks: Any, path: str) -> Iterator[tuple[Any, Any, str]]:
    if (parts := _marked_parts(value, marks, path)) is None:
        yield value, marks, path
    else:
        for each in parts.values():
            yield from _inputs(*each)


def _marked_parts(value: Any, marks: Any, path: str) -> dict[Any, tuple[Any, Any, str]] | None:
    """Each part with its marks and path; None if `value` is one input."""
    is_mark = marks is None or isinstance(marks, bool)
    if isinstance(value, PackedSequence) and marks is not False:
        raise DataError(f"full_batch cannot split {path}, a PackedSequence. Pack it in the model.")
    parts = parts_of(value)
    if is_mark and (parts is None or marks is False or _lists_samples(value, marks, path)):
        return None
    if parts is not None and is_mark:
        marks = dict.fromkeys(parts, marks)
    elif isinstance(marks, tuple) and parts is not None and len(parts) == len(marks):
        marks = dict(zip(parts, marks, strict=True))
    elif not isinstance(marks, dict) or parts is None or not marks.keys() <= parts.keys():
        raise DataError(
            f"full_batch's split has {marks!r} for {path}, which is {describe(value)}. "
            "Shape it like the batch."
        )
    return {key: (part, marks.get(key), f"{path}[{key!r}]") for key, part in parts.items()}


def _lists_samples(value: Any, mark: bool | None, path: str) -> bool:
    """Whether it is a sequence with an item for each sample, rather than one of inputs."""
    if not isinstance(value, list | tuple) or record_fields(value) is not None:
        return False
    if mark and path != "batch":
        return True
    is_plain = not any(isinstance(leaf, (*ARRAYS, PackedSequence)) for leaf in leaves_of(value))
    return is_plain and (path != "batch" or not any(map(parts_of, value)))


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _length(value: Any, path: str) -> int:
    if _has_rows(value):
        return len(value)
    raise DataError(f"full_batch cannot split {path}, {describe(value)}. Mark it False in split.")

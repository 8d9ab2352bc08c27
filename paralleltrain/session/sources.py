"""`MinibatchSource`: named streams of samples, cut into minibatches of any size."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler, StackDataset, TensorDataset

from paralleltrain import checks
from paralleltrain.checks import describe
from paralleltrain.data import ExistingMiniBatchDataSetIterator
from paralleltrain.errors import DataError
from paralleltrain.input.batches import is_numeric_array, parts_of, tensor_of
from paralleltrain.input.positions import batch_checksum

LABELS = "labels"
#: From the samples and the sweeps before a minibatch to its size.
SizeAt = Callable[[int, int], int]
_Chunk = dict[str, torch.Tensor]
#: From a size to the sweep's next minibatch and its number of samples; None at the sweep's end.
_Take = Callable[[int], tuple[Any, int] | None]


class MinibatchSource:
    """Streams of samples, by name.

    Args:
        data: A mapping of names to tensors or arrays with a row for each sample; a minibatch
            folder; or any iterable of such mappings. A tuple's streams are named 0, 1 and so on.
        max_sweeps: How often training goes through it; None for no end.
        randomize: Shuffle a mapping's samples, or a folder's files, for each sweep of training.
            By default those are, and an iterable is taken in its own order.
    """

    def __init__(
        self, data: Any, max_sweeps: int | None = None, randomize: bool | None = None
    ) -> None:
        if isinstance(data, str | os.PathLike):
            data = ExistingMiniBatchDataSetIterator(data)
        if isinstance(data, tuple) and all(isinstance(e, torch.Tensor | np.ndarray) for e in data):
            data = dict(enumerate(data))
        if isinstance(data, torch.Tensor | np.ndarray) or not isinstance(data, Iterable):
            raise TypeError(
                "A MinibatchSource takes named streams, such as {'features': x, 'labels': y}, an "
                f"iterable of those, or a minibatch folder, not {describe(data)}."
            )
        self._data = data
        #: How often training goes through it; None for no end.
        self.max_sweeps = checks.count_or_none("max_sweeps", max_sweeps)
        can_shuffle = isinstance(data, Mapping | ExistingMiniBatchDataSetIterator)
        self._randomize = can_shuffle if randomize is None else checks.flag("randomize", randomize)
        if self._randomize and not can_shuffle:
            raise ValueError(
                "An iterable cannot be randomized. Shuffle it yourself, as a DataLoader can."
            )
        if isinstance(data, Iterator) and (max_sweeps or 1) > 1:
            checks.repeatable("A source of several sweeps", data)


def minibatches(
    source: MinibatchSource,
    streams: Mapping[str, Any],
    size_at: SizeAt,
    is_for_training: bool,
    max_samples: int | None = None,
) -> tuple[Iterable[Any], "Sweeps"]:
    """What to give the wrapper, one sweep to a pass, and what counts those."""
    shuffles = is_for_training and source._randomize
    if not isinstance(source._data, Mapping):
        read = partial(_read, source._data, streams, shuffles, max_samples)
        is_stream = not isinstance(source._data, Sized)
        chunks = Sweeps(lambda held: partial(_take_rows, read(), held), size_at, is_stream)
        return chunks, chunks
    chosen = {name: rows[:max_samples] for name, rows in _chosen(source._data, streams).items()}
    if not (count := len(chosen[LABELS])):
        raise DataError("The minibatch source is empty. Give its streams some samples.")
    order = RandomSampler(range(count)) if shuffles else range(count)
    sampler = Sweeps(lambda _: partial(_take_indices, iter(order)), size_at)
    batch = _as_batch(chosen)
    # Workers load a TensorDataset fastest.
    rows: Any = TensorDataset(*batch) if isinstance(batch, list) else StackDataset(**batch)
    return DataLoader(rows, batch_sampler=sampler), sampler


def as_source(value: Any, max_sweeps: int | None = None) -> MinibatchSource:
    return value if isinstance(value, MinibatchSource) else MinibatchSource(value, max_sweeps)


def check_streams(name: str, streams: Any) -> dict[str, Any]:
    if not isinstance(streams, Mapping) or LABELS not in streams or len(streams) < 2:
        raise ValueError(
            f"{name} maps each argument of the model, and 'labels', to a stream's name, as in "
            f"{{'x': 'features', 'labels': 'labels'}}, not {streams!r}."
        )
    return dict(streams)


class Sweeps:
    """Counts the passes over a source, and gives each minibatch its size.

    A resumed fit skips minibatches by their number. So those that were trained are cut as they
    were, whatever the sizes are now.
    """

    #: Checkpoints restore this and `epoch` to what they were before the pass.
    _pass_counters = ("_samples_given",)

    def __init__(
        self, start_sweep: Callable[[list[_Chunk]], _Take], size_at: SizeAt, is_stream: bool = False
    ) -> None:
        self._start_sweep, self._size_at, self._is_stream = start_sweep, size_at, is_stream
        #: The rows that have been read beyond the last minibatch: here, and before the checkpoint.
        self._held: list[_Chunk] = []
        self._held_before: list[_Chunk] = []
        self.epoch = self._samples_given = 0
        #: For each change of size in this sweep, the samples before it and the new size.
        self._changes: list[list[int]] = []
        self._first_checksum: int | None = None
        self._samples_to_replay = 0

    @property
    def current(self) -> int:
        return max(self.epoch - 1, 0)

    @property
    def batch_size(self) -> int:
        """The wrapper sends small batches further ahead."""
        return self._next_size(0)

    def state_dict(self) -> dict[str, Any]:
        held = self._held_before + self._held if self._is_stream else []
        return {"sizes": list(self._changes), "first minibatch": self._first_checksum, "held": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._changes, self._first_checksum = state["sizes"], state["first minibatch"]
        self._held_before = [each for each in state.get("held", ()) if len(each[LABELS])]

    def replay_up_to(self, samples_trained: int) -> None:
        """Before a resumed run's first minibatch. The count is over all its sweeps."""
        trained = samples_trained - self._samples_given
        self._changes = [each for each in self._changes if each[0] < trained]
        self._samples_to_replay = trained if self._changes else 0

    def __iter__(self) -> Iterator[Any]:
        self.epoch += 1
        if not self._samples_to_replay:
            self._changes = []
        self._held = []
        take, given = self._start_sweep(self._held), 0
        while taken := take(size := self._next_size(given)) or self._take_rest(take, size):
            minibatch, count = taken
            self._note(minibatch, given, size)
            given += count
            yield minibatch
        self._samples_given += given
        self._samples_to_replay, self._held = 0, []

    def _take_rest(self, take: _Take, size: int) -> tuple[Any, int] | None:
        """Of a stream that had nothing left when it was resumed."""
        self._held[:], self._held_before = self._held_before, []
        return take(size) if self._held else None

    def _next_size(self, given: int) -> int:
        """After so many samples of this sweep."""
        if given < self._samples_to_replay:
            return next(size for start, size in reversed(self._changes) if start <= given)
        return self._size_at(self._samples_given + given, self.current)

    def _note(self, minibatch: Any, given: int, size: int) -> None:
        if not given:
            before, self._first_checksum = self._first_checksum, batch_checksum(minibatch)
            if before != self._first_checksum:  # Nothing is skipped of data that has moved on.
                self._changes, self._samples_to_replay = [], 0
                self._held[:0] = self._held_before
            self._held_before = []
        is_new_size = not self._changes or self._changes[-1][1] != size
        if given >= self._samples_to_replay and is_new_size:
            self._changes.append([given, size])


def _take_indices(indices: Iterator[int], size: int) -> tuple[Any, int] | None:
    batch = list(itertools.islice(indices, size))
    return (batch, len(batch)) if batch else None


def _take_rows(chunks: Iterator[_Chunk], held: list[_Chunk], size: int) -> tuple[Any, int] | None:
    """`held` keeps what has been read beyond the minibatch."""
    count = sum(len(each[LABELS]) for each in held)
    while count < size:
        # An iterable may fill the same tensors again.
        held[-1:] = [{name: rows.clone() for name, rows in held[-1].items()}] if count else []
        if (chunk := next(chunks, None)) is None:
            break
        held.append(chunk)
        count += len(chunk[LABELS])
    if not count:
        return None
    joined = _joined(held)
    held[:] = [{name: rows[size:] for name, rows in joined.items()}]
    return _as_batch({name: rows[:size] for name, rows in joined.items()}), min(count, size)


def _read(
    data: Any, streams: Mapping[str, Any], shuffles: bool, left: int | None
) -> Iterator[_Chunk]:
    """One sweep of an iterable, up to `left` samples."""
    for chunk in (data[each] for each in RandomSampler(data)) if shuffles else data:
        chosen = {name: rows[:left] for name, rows in _chosen(chunk, streams).items()}
        yield chosen
        if left is not None and not (left := left - len(chosen[LABELS])):
            return


def _chosen(chunk: Any, streams: Mapping[str, Any]) -> _Chunk:
    """The model's inputs and the labels, by the model's names for them."""
    parts, chosen = parts_of(chunk) or {}, {}
    for name, stream in streams.items():
        if stream not in parts:
            has = f"has {list(parts)[:10]}" if parts else f"gave {describe(chunk)}"
            raise DataError(f"The minibatch source has no stream {stream!r}: it {has}.")
        rows = tensor_of(parts[stream]) if is_numeric_array(parts[stream]) else parts[stream]
        if not isinstance(rows, torch.Tensor) or not rows.ndim:
            raise DataError(
                f"The stream {stream!r} is {describe(rows)}. Make it a tensor or an array with a "
                "row for each sample."
            )
        chosen[name] = rows
    if len(set(map(len, chosen.values()))) > 1:
        lengths = {streams[name]: len(rows) for name, rows in chosen.items()}
        raise DataError(f"The streams must have equally many samples, and have {lengths}.")
    return chosen


def _joined(chunks: list[_Chunk]) -> _Chunk:
    if len(chunks) == 1:
        return chunks[0]
    for name in chunks[0]:
        if len(shapes := {tuple(each[name].shape[1:]) for each in chunks}) > 1:
            raise DataError(
                f"Samples for {name!r} have the shapes {sorted(shapes)}, and cannot share a "
                "minibatch. Pad them alike."
            )
    return {name: torch.cat([each[name] for each in chunks]) for name in chunks[0]}


def _as_batch(chosen: _Chunk) -> Any:
    """One input is given by position, whatever it is called, and several by name."""
    inputs = [rows for name, rows in chosen.items() if name != LABELS]
    return [inputs[0], chosen[LABELS]] if len(inputs) == 1 else chosen

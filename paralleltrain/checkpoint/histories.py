"""Long lists and dicts of plain values, such as a run's history, in files that seldom change.

The old entries of each are cut into chunks, whose lengths are distinct powers of two. So a history
of n epochs has log n files, and each epoch is encoded and written about log n times in all.
"""

import copy
import hashlib
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paralleltrain.checkpoint import files
from paralleltrain.serialization import tree

#: Fewer entries than this stay in the index.
SHORTEST_CHUNK = 64
_MOST_DEPTH = 4


class Chunk(NamedTuple):
    name: str
    text: bytes
    #: A copy of the entries, to tell whether they have been changed.
    entries: Any


class History(NamedTuple):
    #: The keys that lead to it in the state.
    place: tuple[str, ...]
    chunks: list[Chunk]


class Histories:
    """Remembers the last checkpoint's chunks, so as not to encode them again."""

    def __init__(self) -> None:
        self._chunks: dict[tuple[Any, ...], Chunk] = {}

    def split(self, states: Mapping[str, Any]) -> tuple[dict[str, Any], list[History]]:
        """The states with only the recent entries of each history, and the rest of those."""
        found: list[History] = []
        before, self._chunks = self._chunks, {}

        def shortened(value: Any, place: tuple[str, ...]) -> Any:
            if type(value) is list or (type(value) is dict and type(next(iter(value), 0)) is int):
                chunks = self._cut(value, place, before)
                found.extend([History(place, chunks)] if chunks else [])
                return _part(value, sum(len(each.entries) for each in chunks), len(value))
            if type(value) is not dict or len(place) > _MOST_DEPTH:
                return value
            return {k: shortened(v, (*place, k)) if type(k) is str else v for k, v in value.items()}

        return {name: shortened(each, (name,)) for name, each in states.items()}, found

    def _cut(self, value: Any, place: tuple[str, ...], before: Mapping[Any, Chunk]) -> list[Chunk]:
        chunks, start = [], 0
        while (left := len(value) - start) >= SHORTEST_CHUNK:
            stop = start + (1 << left.bit_length() - 1)
            entries, key = _part(value, start, stop), (place, start, stop)
            chunk = before.get(key)
            if chunk is None or not _are_equal(chunk.entries, entries):
                chunk = _encode(entries, place)
            if chunk is None:
                break
            chunks.append(chunk)
            self._chunks[key], start = chunk, stop
        return chunks


def join(state: dict[str, Any], place: list[str], paths: list[Path]) -> None:
    """Put the entries in these files back, in front of the recent ones."""
    *outer, last = place
    for key in outer:
        state = state[key]
    whole = type(state[last])()
    add = whole.extend if type(whole) is list else whole.update
    for path in paths:
        with files.blaming(path):
            add(tree.rebuild(json.loads(path.read_bytes()), {}))
    add(state[last])
    state[last] = whole


def _part(value: Any, start: int, stop: int) -> Any:
    if type(value) is list:
        return value[start:stop]
    return dict(itertools.islice(value.items(), start, stop))


def _are_equal(plain: Any, other: Any) -> bool:
    try:
        return bool(plain == other)
    except (ValueError, RuntimeError):  # An entry has become an array.
        return False


def _encode(entries: Any, place: tuple[str, ...]) -> Chunk | None:
    """None if they hold more than JSON can."""
    tensors: dict[str, torch.Tensor] = {}
    try:
        flat = tree.flatten(entries, tensors, "/".join(place))
    except tree.NotStorableError:  # It is raised again, with the entry's own number.
        return None
    if tensors:
        return None
    text = json.dumps(flat, allow_nan=False).encode()
    name = f"history-{hashlib.sha256(text).hexdigest()[:32]}.json"
    return Chunk(name, text, copy.deepcopy(entries))

"""One checkpoint: a folder of files. docs/reference/formats.md describes the format."""

import contextlib
import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from paralleltrain.checkpoint import files, pieces, weights
from paralleltrain.serialization import tree

VERSION = 2
_INDEX, _MODEL, _TENSORS = "checkpoint.json", "model.safetensors", "state.safetensors"
_MOST_INDEX_BYTES = 1 << 30
_NAME = re.compile(r"checkpoint-([0-9]{6,})")


class Packed(NamedTuple):
    """A copy of everything but the tables, which training can no longer change."""

    model: weights.PackedWeights
    state: Any
    tensors: dict[str, torch.Tensor]
    #: Too large to copy, so training must wait until they are written.
    tables: Sequence["Table"]


class Table(NamedTuple):
    """A placed table's weights, or a part of its optimizer's state."""

    #: Its name in the `state_dict` of the "model" or the "loss", and any others that it has there.
    root: str
    names: list[str]
    #: The optimizer's number and its name for this part; None for the weights.
    state: Sequence[Any] | None
    #: A tensor to write, or the Pieces that were found.
    values: Any


class Checkpoint(NamedTuple):
    path: Path
    model: dict[str, Any]
    state: dict[str, Any]
    tables: list[Table]


def pack(model: Mapping[str, Any], state: Mapping[str, Any], tables: Sequence[Table]) -> Packed:
    tensors: dict[str, torch.Tensor] = {}
    return Packed(weights.pack(model), tree.flatten(state, tensors), tensors, tables)


def write(folder: Path, packed: Packed) -> None:
    folder.mkdir()
    files.write_tensors(folder / _MODEL, *packed.model)
    files.write_tensors(folder / _TENSORS, packed.tensors)
    index = {
        "format": "paralleltrain checkpoint",
        "version": VERSION,
        "files": {name: files.sha256(folder / name) for name in (_MODEL, _TENSORS)},
        "state": packed.state,
        "tables": [
            each._replace(values=pieces.write(folder, f"table-{number}", each.values))._asdict()
            for number, each in enumerate(packed.tables)
        ],
    }
    text = json.dumps({**index, "sha256": _digest(index)}, allow_nan=False)
    (folder / _INDEX).write_text(text + "\n")
    files.sync(folder / _INDEX)
    files.sync(folder)


def read(folder: Path) -> Checkpoint:
    """Raises DamagedError, or CheckpointError for what an older checkpoint must not hide."""
    index, path = _read_index(folder), folder / _INDEX
    for name in (_MODEL, _TENSORS):
        with files.blaming(path):
            files.verify(folder / name, index["files"][name])
    with files.blaming(path):
        state = tree.rebuild(index["state"], files.read_tensors(folder / _TENSORS)[0])
        listed = [Table(**each) for each in index.get("tables", ())]  # Version 1 has none.
        tables = [each._replace(values=pieces.find(folder, each.values)) for each in listed]
    return Checkpoint(folder, weights.load(folder / _MODEL), state, tables)


def numbered(directory: Path) -> dict[int, Path]:
    """A run's checkpoints, by their numbers."""
    matches = (_NAME.fullmatch(each.name) for each in directory.glob("checkpoint-*"))
    return {int(match[1]): directory / match[0] for match in matches if match}


def newest_outline(directory: Path) -> dict[str, Any] | None:
    """The state of a run's newest checkpoint, as stored in its index. No tensor is read.

    One with a missing or truncated file is passed over, but only `read` finds altered tensors.
    """
    for _, folder in sorted(numbered(directory).items(), reverse=True):
        with contextlib.suppress(files.DamagedError), files.blaming(folder):
            index = _read_index(folder)
            for name in (_MODEL, _TENSORS):
                with safetensors.safe_open(folder / name, "pt"):  # It checks the file's length.
                    pass
            return index["state"]
    return None


def _read_index(folder: Path) -> dict[str, Any]:
    with files.blaming(path := folder / _INDEX):
        if path.stat().st_size > _MOST_INDEX_BYTES:
            raise ValueError("it is over 1 GiB")
        index = dict(json.loads(path.read_bytes()))
        files.check_version(folder, index["version"], VERSION)
        if index.pop("sha256") != _digest(index):
            raise ValueError("its checksum does not match")
    return index


def _digest(index: Mapping[str, Any]) -> str:
    # Of the content, so that an editor's BOM, line ends or indentation do no harm.
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()

"""One checkpoint: a folder of three files. docs/checkpoints.md describes the format."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paralleltrain.storage import files, tree, weights

VERSION = 1
_INDEX, _MODEL, _TENSORS = "checkpoint.json", "model.safetensors", "state.safetensors"
_MOST_INDEX_BYTES = 1 << 30


class Packed(NamedTuple):
    """A copy of everything, which training can no longer change."""

    model: weights.PackedWeights
    state: Any
    tensors: dict[str, torch.Tensor]


class Checkpoint(NamedTuple):
    path: Path
    model: dict[str, Any]
    state: dict[str, Any]


def pack(model: Mapping[str, Any], state: Mapping[str, Any]) -> Packed:
    tensors: dict[str, torch.Tensor] = {}
    return Packed(weights.pack(model), tree.flatten(state, tensors), tensors)


def write(folder: Path, packed: Packed) -> None:
    folder.mkdir()
    files.write_tensors(folder / _MODEL, *packed.model)
    files.write_tensors(folder / _TENSORS, packed.tensors)
    index = {
        "format": "paralleltrain checkpoint",
        "version": VERSION,
        "files": {name: files.sha256(folder / name) for name in (_MODEL, _TENSORS)},
        "state": packed.state,
    }
    text = json.dumps({**index, "sha256": _digest(index)}, allow_nan=False)
    (folder / _INDEX).write_text(text + "\n")
    files.sync(folder / _INDEX)
    files.sync(folder)


def read(folder: Path) -> Checkpoint:
    """Raises DamagedError, or CheckpointError for what an older checkpoint must not hide."""
    with files.blaming(path := folder / _INDEX):
        if path.stat().st_size > _MOST_INDEX_BYTES:
            raise ValueError("it is over 1 GiB")
        index = dict(json.loads(path.read_bytes()))
        files.check_version(folder, index["version"], VERSION)
        if index.pop("sha256") != _digest(index):
            raise ValueError("its checksum does not match")
    for name in (_MODEL, _TENSORS):
        with files.blaming(folder / name):
            if files.sha256(folder / name) != index["files"][name]:
                raise ValueError("its checksum does not match")
    with files.blaming(path):
        state = tree.rebuild(index["state"], files.read_tensors(folder / _TENSORS)[0])
    return Checkpoint(folder, weights.load(folder / _MODEL), state)


def _digest(index: Mapping[str, Any]) -> str:
    # Of the content, so that an editor's BOM, line ends or indentation do no harm.
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()

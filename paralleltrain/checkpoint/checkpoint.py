"""One checkpoint: a folder of files. docs/reference/formats.md describes the format."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch

from paralleltrain.checkpoint import files, histories, pieces, reuse, weights
from paralleltrain.serialization import tree
from paralleltrain.serialization.tensors import tensor_bytes
from paralleltrain.system.urls import Location

VERSION = 3
INDEX, _MODEL, _TENSORS = "checkpoint.json", "model.safetensors", "state.safetensors"
_MOST_INDEX_BYTES = 1 << 30
# Below this share, little would be gained, and one file with all the weights is easier to use.
_LEAST_FROZEN_SHARE = 0.1
_NAME = re.compile(r"checkpoint-([0-9]{6,})")


class Packed(NamedTuple):
    """A copy of everything but the tables, which training can no longer change."""

    model: weights.PackedWeights
    state: Any
    tensors: dict[str, torch.Tensor]
    #: Too large to copy, so training must wait until they are written.
    tables: Sequence["Table"]
    #: The names, in `model` and in `tensors`, of what training is not expected to change.
    frozen: Collection[str]
    histories: Sequence[histories.History]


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
    path: Location
    model: dict[str, Any]
    state: dict[str, Any]
    tables: list[Table]
    #: Keeps the local copy of a checkpoint at a URL, from which its tables are read.
    download: object = None


def pack(
    model: Mapping[str, Any],
    state: Mapping[str, Any],
    tables: Sequence[Table],
    frozen: Collection[str],
    growing: histories.Histories,
) -> Packed:
    tensors: dict[str, torch.Tensor] = {}
    recent, older = growing.split({name: state[name] for name in ("record", "listeners")})
    flat = tree.flatten({**state, **recent}, tensors)
    return Packed(weights.pack(model), flat, tensors, tables, frozen, older)


def write(writer: reuse.Writer, packed: Packed) -> None:
    writer.folder.mkdir()
    model, metadata = packed.model
    groups = reuse.frozen_groups(model, packed.frozen)
    if sum(map(reuse.size_of, groups)) < _LEAST_FROZEN_SHARE * reuse.size_of(model):
        groups = []
    _write_tensors(writer, "model", model, groups, metadata)
    copies = _copies(packed.tensors, {n: each for group in groups for n, each in group.items()})
    others = {name: each for name, each in packed.tensors.items() if name not in copies}
    _write_tensors(writer, "state", others, reuse.frozen_groups(others, packed.frozen), None)
    chunks = {chunk.name: chunk.text for each in packed.histories for chunk in each.chunks}
    for name, content in chunks.items():
        writer.link_or_write(name, functools.partial(files.write_bytes, data=content))
    index = {
        "format": "paralleltrain checkpoint",
        "version": VERSION,
        "files": dict(writer.listing),
        "copies": copies,
        "histories": [
            {"place": each.place, "files": [chunk.name for chunk in each.chunks]}
            for each in packed.histories
        ],
        "state": packed.state,
    }
    tables = []
    for number, each in enumerate(packed.tables):
        is_frozen = each.state is None and not each.values.requires_grad
        values = pieces.write(writer, f"table-{number}", each.values, is_frozen)
        tables.append(each._replace(values=values)._asdict())
    index["tables"] = tables
    text = json.dumps({**index, "sha256": _digest(index)}, allow_nan=False)
    writer.write(INDEX, functools.partial(files.write_bytes, data=f"{text}\n".encode()))
    files.sync(writer.folder)


def read(folder: Path) -> Checkpoint:
    """Raises DamagedError, or CheckpointError for what an older checkpoint must not hide."""
    index = _read_index(folder)
    with files.blaming(folder / INDEX):
        for name in sorted({_MODEL, _TENSORS, *index["files"]}):
            files.verify(_within(folder, name), index["files"][name])
        model = weights.load(folder / _MODEL) | _read_frozen(folder, index, "model")
        tensors = files.read_tensors(folder / _TENSORS)[0] | _read_frozen(folder, index, "state")
        tensors |= {name: model[source] for name, source in index.get("copies", {}).items()}
        state = tree.rebuild(index["state"], tensors)
        _join_histories(folder, index, state)
        listed = [Table(**each) for each in index.get("tables", ())]  # Version 1 has none.
        tables = [each._replace(values=pieces.find(folder, each.values)) for each in listed]
    return Checkpoint(folder, model, state, tables)


def listing(folder: Path) -> reuse.Listing:
    """The checksums that its files should have. Raises like `read`."""
    index = _read_index(folder)
    with files.blaming(folder / INDEX):
        found = {**index["files"], INDEX: files.sha256(folder / INDEX)}
        for table in index.get("tables", ()):
            found |= table["values"]["files"]
        return {_within(folder, name).name: digest for name, digest in found.items()}


def numbered(directory: Path) -> dict[int, Path]:
    """A run's checkpoints, by their numbers."""
    found = numbers_among(each.name for each in directory.glob("checkpoint-*"))
    return {number: directory / name for number, name in found.items()}


def numbers_among(names: Iterable[str]) -> dict[int, str]:
    return {int(match[1]): match[0] for match in map(_NAME.fullmatch, names) if match}


def folder_name(number: int) -> str:
    return f"checkpoint-{number:06}"


def newest_outline(directory: Path) -> dict[str, Any] | None:
    """The state of a run's newest checkpoint, without tensors or listeners' long histories.

    One with a missing or truncated file is passed over, but only `read` finds altered tensors.
    """
    for _, folder in sorted(numbered(directory).items(), reverse=True):
        with contextlib.suppress(files.DamagedError):
            return outline(folder)
    return None


def outline(folder: Path, has_tensors: bool = True) -> dict[str, Any]:
    with files.blaming(folder):
        index = _read_index(folder)
        for name, digest in index["files"].items():
            if name.endswith(".json"):
                files.verify(_within(folder, name), digest)
            elif has_tensors:
                with safetensors.safe_open(_within(folder, name), "pt"):  # It checks the length.
                    pass
        _join_histories(folder, index, index["state"], only="record")
        return index["state"]


def _write_tensors(
    writer: reuse.Writer,
    stem: str,
    tensors: reuse.Tensors,
    frozen: Sequence[reuse.Tensors],
    metadata: dict[str, str] | None,
) -> None:
    apart = {name for group in frozen for name in group}
    rest = {name: each for name, each in tensors.items() if name not in apart}
    writer.write(f"{stem}.safetensors", lambda path: files.write_tensors(path, rest, metadata))
    for group in frozen:
        writer.add_frozen(f"{stem}-frozen", group)


def _read_frozen(folder: Path, index: Mapping[str, Any], stem: str) -> reuse.Tensors:
    paths = (_within(folder, n) for n in index["files"] if n.startswith(f"{stem}-frozen-"))
    return {name: each for path in paths for name, each in files.read_tensors(path)[0].items()}


def _copies(tensors: reuse.Tensors, frozen: reuse.Tensors) -> dict[str, str]:
    """Those that equal a frozen weight, as in early stopping's best model, with its name."""
    found = {}
    for name, each in tensors.items():
        original = frozen.get(source := name.rpartition("/")[2])
        if (
            original is not None
            and (original.shape, original.dtype) == (each.shape, each.dtype)
            and np.array_equal(tensor_bytes(original), tensor_bytes(each))
        ):
            found[name] = source
    return found


def _join_histories(
    folder: Path, index: Mapping[str, Any], state: dict[str, Any], only: str | None = None
) -> None:
    for each in index.get("histories", ()):  # Before version 3, all was in the index.
        if only in (None, each["place"][0]):
            histories.join(state, each["place"], [_within(folder, n) for n in each["files"]])


def _within(folder: Path, name: str) -> Path:
    return folder / Path(name).name


def _read_index(folder: Path) -> dict[str, Any]:
    with files.blaming(path := folder / INDEX):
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

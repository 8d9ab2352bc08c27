"""One minibatch as one safetensors or npz file. docs/reference/formats.md describes the format."""

import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from paralleltrain.checkpoint import files
from paralleltrain.data import reading
from paralleltrain.errors import DataError
from paralleltrain.input.batches import parts_of
from paralleltrain.serialization import tree
from paralleltrain.serialization.tensors import dtype_name, named_dtype, tensor_bytes

VERSION = 1
FORMATS = ("safetensors", "npz")
_HEADER = "paralleltrain.minibatch"
#: NumPy lacks these types, so an npz file holds their bits as integers.
_BITS = {
    torch.bfloat16: torch.int16,
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
}


def format_of(path: Path) -> str:
    return path.suffix[1:].lower()


def write(path: Path, batch: Any) -> None:
    """In the format that the extension names."""
    tensors: dict[str, torch.Tensor] = {}
    try:
        structure = tree.flatten(_plain(batch), tensors, "batch")
    except tree.NotStorableError as error:
        raise DataError(f"Cannot save {path.name}: {error}") from None
    header = json.dumps(
        {
            "version": VERSION,
            "batch": structure,
            "tensors": [[name, dtype_name(each.dtype)] for name, each in tensors.items()],
            "crc32": _checksum(structure, tensors.values()),
        }
    )
    # By number, as not every key of a dict can name an entry of a file.
    entries = {str(number): each for number, each in enumerate(tensors.values())}
    if format_of(path) == "safetensors":
        files.write_tensors(path, entries, {_HEADER: header})
    else:
        arrays: dict[str, Any] = {
            name: each.view(_BITS.get(each.dtype, each.dtype)).numpy()
            for name, each in entries.items()
        }
        arrays[_HEADER] = np.frombuffer(header.encode(), np.uint8)
        np.savez(path, **arrays)
        files.sync(path)
    reading.check_size(path, path.stat().st_size)


def read(path: Path) -> Any:
    with reading.as_data_error(path, f"a minibatch in the {format_of(path)} format"):
        reading.check_size(path, path.stat().st_size)
        entries, header = _read_npz(path) if format_of(path) == "npz" else _read_safetensors(path)
        if header is None:
            return _as_saved_by_hand(entries)
        content = json.loads(header)
        files.check_version(path, content["version"], VERSION)
        tensors = _EachOnce(
            (name, torch.as_tensor(entries[str(number)], device="cpu").view(named_dtype(kind)))
            for number, (name, kind) in enumerate(content["tensors"])
        )
        if _checksum(content["batch"], tensors.values()) != content["crc32"]:
            raise ValueError("its checksum is wrong")
        return tree.rebuild(content["batch"], tensors)


class _EachOnce(dict[str, torch.Tensor]):
    """A header that named one tensor many times would get round the limit on size."""

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.pop(name)


def _plain(value: Any) -> Any:
    """`value` without classes of its own, which only importing code could bring back."""
    if isinstance(value, PackedSequence):
        raise tree.NotStorableError(
            "it holds a PackedSequence. Save the padded sequences and their lengths, and pack them "
            "in the reader's preprocessor."
        )
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SUO":
        return _plain(value.tolist())
    if (parts := parts_of(value)) is None:
        return value
    plain = {key: _plain(part) for key, part in parts.items()}
    if isinstance(value, tuple):
        return tuple(plain.values())
    return list(plain.values()) if isinstance(value, list) else plain


def _checksum(structure: Any, tensors: Iterable[torch.Tensor]) -> int:
    checksum = zlib.crc32(json.dumps(structure).encode())
    for tensor in tensors:
        checksum = zlib.crc32(tensor_bytes(tensor).data, checksum)
    return checksum


def _read_safetensors(path: Path) -> tuple[dict[str, Any], str | None]:
    tensors, metadata = files.read_tensors(path)
    if _HEADER in metadata:
        return tensors, metadata[_HEADER]
    # These map the file, which may be written again while the batch is in use.
    return {name: tree.packed_copy(each) for name, each in tensors.items()}, None


def _read_npz(path: Path) -> tuple[dict[str, Any], bytes | None]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        # zipfile unpacks no more than a member's stated size, if it is packed as NumPy packs.
        reading.check_size(path, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is compressed by a method that NumPy does not use")
            with archive.open(member) as stream:
                array = np.lib.format.read_array(stream, allow_pickle=False)
            # torch takes only this machine's byte order.
            native = array.astype(array.dtype.newbyteorder("="), copy=False)
            arrays[member.filename.removesuffix(".npy")] = native
    header = arrays.pop(_HEADER, None)
    return arrays, None if header is None else header.tobytes()


def _as_saved_by_hand(entries: Mapping[str, Any]) -> Any:
    """A tuple for `np.savez(file, x, y)`; otherwise a dict by name."""
    if not entries:
        raise ValueError("it holds no arrays")
    unnamed = [f"arr_{number}" for number in range(len(entries))]
    return tuple(entries[name] for name in unnamed) if set(unnamed) == set(entries) else entries

"""A large tensor as numbered files of some rows each, written and read one at a time."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paralleltrain.checkpoint import files
from paralleltrain.checkpoint.reuse import Writer
from paralleltrain.serialization.tensors import dtype_name, named_dtype

_PIECE_BYTES = 1 << 26


class Pieces(NamedTuple):
    """Files whose checksums have been found right."""

    paths: list[Path]
    #: Of the tensor's shape and dtype, on the meta device.
    form: torch.Tensor

    def copy_into(self, tensor: torch.Tensor) -> None:
        start = 0
        for path in self.paths:
            rows = files.read_tensors(path)[0]["rows"]
            tensor.detach()[start : start + len(rows)] = rows
            start += len(rows)


def write(writer: Writer, stem: str, tensor: torch.Tensor, is_frozen: bool) -> dict[str, Any]:
    """Returns what `find` needs."""
    names = []
    count = max(_PIECE_BYTES // (tensor.shape[1] * tensor.element_size()), 1)
    for number, rows in enumerate(tensor.detach().split(count)):
        name, piece = f"{stem}-{number:05}", {"rows": rows.contiguous()}
        if is_frozen:
            names.append(writer.add_frozen(name, piece))
        else:
            names.append(f"{name}.safetensors")
            writer.write(names[-1], functools.partial(files.write_tensors, tensors=piece))
    shape, dtype = list(tensor.shape), dtype_name(tensor.dtype)
    return {"shape": shape, "dtype": dtype, "files": {n: writer.listing[n] for n in names}}


def find(folder: Path, listing: Mapping[str, Any]) -> Pieces:
    names = sorted(listing["files"])
    paths = [folder / Path(name).name for name in names]
    for path, name in zip(paths, names, strict=True):
        files.verify(path, listing["files"][name])
    dtype = named_dtype(listing["dtype"])
    return Pieces(paths, torch.empty(listing["shape"], dtype=dtype, device="meta"))

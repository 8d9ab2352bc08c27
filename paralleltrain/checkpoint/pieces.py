"""A large tensor as numbered files of some rows each, written and read one at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from paralleltrain.checkpoint import files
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


def write(folder: Path, stem: str, tensor: torch.Tensor) -> dict[str, Any]:
    """Returns what `find` needs."""
    digests = {}
    count = max(_PIECE_BYTES // (tensor.shape[1] * tensor.element_size()), 1)
    for number, rows in enumerate(tensor.detach().split(count)):
        path = folder / f"{stem}-{number:05}.safetensors"
        files.write_tensors(path, {"rows": rows.contiguous()})
        digests[path.name] = files.sha256(path)
    shape, dtype = list(tensor.shape), dtype_name(tensor.dtype)
    return {"shape": shape, "dtype": dtype, "files": digests}


def find(folder: Path, listing: Mapping[str, Any]) -> Pieces:
    names = sorted(listing["files"])
    paths = [folder / Path(name).name for name in names]
    for path, name in zip(paths, names, strict=True):
        files.verify(path, listing["files"][name])
    dtype = named_dtype(listing["dtype"])
    return Pieces(paths, torch.empty(listing["shape"], dtype=dtype, device="meta"))

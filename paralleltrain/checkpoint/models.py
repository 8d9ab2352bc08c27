"""A model's weights, to a file and back from a file or a checkpoint."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.checkpoint import checkpoint, files, locations, weights
from paralleltrain.checkpoint.tables import with_forms
from paralleltrain.errors import CheckpointError
from paralleltrain.serialization import tree
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.system import urls
from paralleltrain.system.urls import Location, Url
from paralleltrain.system.writing import replacing

_TORCH_ENDINGS = (".pt", ".pth", ".bin")


def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Replace the file in one step: by `torch.save` for .pt, .pth or .bin, else in safetensors.

    `path` may be a URL, such as "s3://bucket/model.safetensors".
    """
    target, entries = urls.file_or_url("path", path), checks.model(model).state_dict()
    is_for_torch = target.suffix.lower() in _TORCH_ENDINGS
    with locations.writing(target) as file:
        (_save_by_torch if is_for_torch else weights.save)(file, entries)
    if not is_for_torch:
        _check_storable(target, entries)


def _save_by_torch(file: Path, entries: Mapping[str, Any]) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            with partial.open("wb") as stream:
                torch.save(entries, stream)
            files.sync(partial)
        files.sync(file.parent)
    except Exception as error:
        # torch fails once more as it closes the archive, which hides the cause.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, OSError):
            raise files.write_failure(file, cause) from error
        raise CheckpointError(f"Could not write {file}: {error}") from error


def _check_storable(file: Location, entries: dict[str, Any]) -> None:
    try:
        tree.flatten({name: each for name, each in entries.items() if not is_dense(each)}, {})
    except tree.NotStorableError as error:
        raise CheckpointError(
            f"{file} has been written, but not whole: {str(error).partition('. Use')[0]}. Save "
            "this model to a file whose name ends in .pt."
        ) from None


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Copy weights into `model`, and return it. No code from the file is run.

    Args:
        path: A safetensors file, a `state_dict` from `torch.save`, one checkpoint, or a directory
            of them, whose newest whole one is taken. Each may be at a URL.

    Raises:
        CheckpointError: Also if they do not fit the model, which is then left as it was.
    """
    checks.model(model)
    source = urls.path_or_url("path", path)
    saved = checkpoint_at(source) if locations.is_folder(source) else None
    entries = saved.model if saved else _read_file(source)
    tables = [t for t in saved.tables if t.root == "model" and not t.state] if saved else []
    found = weights.differences(with_forms(entries, tables, "model"), model)
    weights.refuse(saved.path if saved else source, found)
    weights.load_into(model, entries)
    for table in tables:
        table.values.copy_into(model.state_dict()[table.names[0]])
    return model


def read_weights(path: str | os.PathLike[str] | Url) -> dict[str, Any]:
    """What `load_weights` would copy in, as a `state_dict`."""
    source = urls.path_or_url("path", path)
    return weights_in(checkpoint_at(source)) if locations.is_folder(source) else _read_file(source)


def weights_in(saved: checkpoint.Checkpoint) -> dict[str, Any]:
    """With its placed tables."""
    entries = dict(saved.model)
    for table in (each for each in saved.tables if each.root == "model" and not each.state):
        table.values.copy_into(whole := torch.empty_like(table.values.form, device="cpu"))
        entries |= dict.fromkeys(table.names, whole)
    return entries


def checkpoint_at(folder: Location) -> checkpoint.Checkpoint:
    if (found := locations.newest_checkpoint(folder)) is None:
        raise CheckpointError(f"There is no checkpoint in {folder}. Name the directory of a run.")
    return found


def _read_file(source: Location) -> dict[str, Any]:
    with locations.reading(source) as path:
        return _read_local_file(path)


def _read_local_file(path: Path) -> dict[str, Any]:
    with files.blaming(path), path.open("rb") as file:
        start = file.read(9)
    # By its content, as a file may be named anything. A safetensors header is JSON.
    if start[8:] == b"{":
        return weights.load(path)
    try:
        entries = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
        entries = None
    if not isinstance(entries, Mapping) or not any(map(torch.is_tensor, entries.values())):
        raise CheckpointError(
            f"{path} is neither safetensors nor a state_dict. Save one with "
            "torch.save(model.state_dict(), path); a whole pickled model could run code."
        )
    return dict(entries)

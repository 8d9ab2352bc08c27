"""A model's `state_dict` as one safetensors file, which other programs can read too."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from paralleltrain.checkpoint import files
from paralleltrain.compat.modules import as_state_dict, own_buffers
from paralleltrain.errors import CheckpointError
from paralleltrain.serialization import tree
from paralleltrain.serialization.tensors import dtype_name
from paralleltrain.system.urls import Location
from paralleltrain.system.writing import replacing

VERSION = 1
_METADATA_KEY = "paralleltrain"
_MOST_DIFFERENCES_NAMED = 8


class PackedWeights(NamedTuple):
    """A copy of some weights, ready to be written from any thread."""

    tensors: dict[str, torch.Tensor]
    metadata: dict[str, str]


def pack(weights: Mapping[str, Any], **facts: Any) -> PackedWeights:
    # Tied weights are stored under each name, so that a plain load_state_dict finds them all.
    tensors = {
        n: tree.packed_copy(each) for n, each in weights.items() if tree.is_plain_tensor(each)
    }
    others = tree.without_objects({n: each for n, each in weights.items() if n not in tensors})
    plain = set(tensors)
    content = {
        "version": VERSION,
        "facts": tree.flatten(facts, tensors, "$facts"),
        "others": tree.flatten(others, tensors, "$others"),
    }
    content["parts"] = [name for name in tensors if name not in plain]
    return PackedWeights(tensors, {"format": "pt", _METADATA_KEY: json.dumps(content)})


def save(path: Path, weights: Mapping[str, Any], **facts: Any) -> None:
    """Replace the file in one step. If that fails, the old one stays."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            files.write_tensors(partial, *pack(weights, **facts))
        files.sync(path.parent)
    except OSError as error:
        raise files.write_failure(path, error) from error


def load(path: Path) -> dict[str, Any]:
    tensors, metadata = files.read_tensors(path)
    if _METADATA_KEY not in metadata:
        return tensors
    with files.blaming(path):
        content = json.loads(metadata[_METADATA_KEY])
        files.check_version(path, content["version"], VERSION)
        others = tree.rebuild(content["others"], tensors)
        return {n: each for n, each in tensors.items() if n not in content["parts"]} | others


def differences(weights: Mapping[str, Any], model: nn.Module) -> list[str]:
    """What keeps the weights from fitting the model. Buffers may have grown or appeared."""
    own, buffers = model.state_dict(), _buffer_places(model)
    found = [f"the model has no {n}" for n in weights if n not in own and n not in buffers]
    for name, value in own.items():
        if not isinstance(value, torch.Tensor) or value.is_quantized:
            continue
        if not isinstance(saved := weights.get(name), torch.Tensor):
            found.append(f"{name} was not saved")
        elif nn.parameter.is_lazy(value):
            continue
        elif name not in buffers and (saved.shape, saved.dtype) != (value.shape, value.dtype):
            found.append(f"{name} was {_form(saved)}, and is now {_form(value)}")
    return found


def refuse(path: Location | str, found: list[str]) -> None:
    """Raise if there are any differences."""
    if found:
        more = len(found) - _MOST_DIFFERENCES_NAMED
        listed = "; ".join(found[:_MOST_DIFFERENCES_NAMED]) + f"; and {more} more" * (more > 0)
        raise CheckpointError(
            f"{path} is from a different model or set-up: {listed}. Nothing was loaded. "
            "Build what it was saved from, or use another directory."
        )


def load_into(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Copy in weights that have no `differences`."""
    for name, (module, own_name) in _buffer_places(model).items():
        current, saved = own_buffers(module)[own_name], weights.get(name)
        if current is not None and nn.parameter.is_lazy(current):  # Loading will shape it.
            continue
        if saved is not None and (current is None or _form(current) != _form(saved)):
            like = next(model.parameters(), saved) if current is None else current
            own_buffers(module)[own_name] = saved.to(like.device, copy=True)
    model.load_state_dict(as_state_dict(weights, model), strict=False)


def _buffer_places(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    return {
        f"{path}.{name}" if path else name: (module, name)
        for path, module in model.named_modules(remove_duplicate=False)
        for name in own_buffers(module)
    }


def _form(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)} of shape {tuple(tensor.shape)}"

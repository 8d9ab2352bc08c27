"""Tables whose memory is a nameless file, so that the driver holds no copy of them."""

import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from paralleltrain import checks
from paralleltrain.compat.modules import own_parameters
from paralleltrain.errors import NotEnoughMemoryError
from paralleltrain.system.mappings import map_large
from paralleltrain.system.shared_memory import Block, format_bytes, reserve

_LEAST_BYTES = 1 << 20
#: For each weight that `from_factory` has put on a disk, the directory.
_directories = WeakIdKeyDictionary()


def from_factory(
    factory: Callable[[], nn.Module], directory: str | os.PathLike[str] | None = None
) -> nn.Module:
    """`factory()`, with its embedding tables of 1 MiB or more in nameless files, not in memory.

    They are ordinary tensors, and have the values that `factory()` alone would give them.

    Args:
        directory: On the disk to use. Default: the one for temporary files.
    """
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(
            "from_factory takes a function that builds the model, such as lambda: Net(size), "
            f"not a {type(factory).__name__}."
        )
    folder = checks.folder("directory", tempfile.gettempdir() if directory is None else directory)
    thread, moved = threading.get_ident(), WeakIdKeyDictionary()

    def move(module: nn.Module, name: str, weight: Any) -> None:
        # A constructor registers its weight before it initialises it, so no page is touched yet.
        if (
            threading.get_ident() == thread
            and isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and name == "weight"
            and type(weight) is nn.Parameter
            and weight.is_cpu
            and weight.nbytes >= _LEAST_BYTES
            and moved.get(weight) != weight.data_ptr()
        ):
            weight.data = _in_file(weight, folder).copy_(weight.detach())
            _directories[weight], moved[weight] = folder, weight.data_ptr()

    with nn.modules.module.register_module_parameter_registration_hook(move):
        model = checks.model(factory(), "Have the factory return it.")
    for module in model.modules():  # The factory may have converted or loaded a table since.
        move(module, "weight", own_parameters(module).get("weight"))
    return model


def is_on_disk(weight: torch.Tensor) -> bool:
    return weight in _directories


def filled_like(weight: torch.Tensor, value: float) -> torch.Tensor:
    """On the same disk as `weight`, if that is on one. Zeros take no memory until written."""
    if is_on_disk(weight):
        tensor = _in_file(weight, _directories[weight])
    else:
        tensor = _shaped_like(weight, np.zeros(weight.nbytes, np.uint8))
    return tensor.fill_(value) if value else tensor


def _in_file(like: torch.Tensor, folder: Path) -> torch.Tensor:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(prefix="paralleltrain-", dir=folder) as file:
            file.truncate(like.nbytes)
            reserve(file.fileno(), Block(0, like.nbytes))  # Or a full disk is a bus error, later.
            memory = map_large(file.fileno(), 0, like.nbytes)
    except OSError as error:
        raise NotEnoughMemoryError(
            f"A table of {like.shape[0]:,} x {like.shape[1]:,} needs {format_bytes(like.nbytes)} "
            f"in {folder}: {error.strerror or error}. Give from_factory another directory."
        ) from error
    return _shaped_like(like, memory)


def _shaped_like(like: torch.Tensor, memory: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(memory).view(like.dtype).view(like.shape)

"""Checks, before the work begins, that its result can be written and will replace no input."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from paralleltrain.checkpoint.remote import transfers
from paralleltrain.cli.sources import GivenOptions
from paralleltrain.cli.values import Reference
from paralleltrain.system.urls import Url

_CODE = ("model", "data", "validation", "loss", "optimizer", "scheduler", "configure")
_PLACES = (
    "ema_output",
    "output",
    "checkpoints",
    "csv_log",
    "json_lines_log",
    "tensorboard",
    "key_file",
)


def check_writable(given: GivenOptions, option: str) -> None:
    path, origin = given[option], given.origin(option)
    if isinstance(path, Url):
        if path == given.get("checkpoints"):
            raise ValueError(f"{origin} names {path}, which holds the checkpoints. Name a file.")
        return transfers.check_writable(path)
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{origin} names {path}, which is not a plain file. Name one.")
    for other, used in _paths_in_use(given, option):
        if used.is_relative_to(path):
            raise ValueError(f"{origin} names {path}, which {other} needs. Name another file.")
    folder = _nearest_folder(path)
    try:
        # A trial write, which leaves nothing behind.
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            trial = Path(scratch, path.relative_to(folder))
            trial.parent.mkdir(parents=True, exist_ok=True)
            trial.touch()
    except OSError as error:
        raise ValueError(
            f"{origin} names {path}, which cannot be written: {error.strerror}. Name another."
        ) from None


def check_room(given: GivenOptions, model: nn.Module) -> None:
    needed = sum(
        each.numel() * each.element_size()
        for each in model.state_dict().values()
        if isinstance(each, torch.Tensor) and not nn.parameter.is_lazy(each) and not each.is_sparse
    )
    # An upload is written to the temporary folder first.
    is_upload = isinstance(output := given["output"], Url)
    folder = tempfile.gettempdir() if is_upload else _nearest_folder(output)
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # Some mounted stores report no size at all.
        raise ValueError(
            f"The weights take {needed:,} bytes, and the disk of {folder if is_upload else output} "
            f"has {disk.free:,} free. Free some space, or change "
            f"{'TMPDIR' if is_upload else given.origin('output')}."
        )


def _nearest_folder(path: Path) -> Path:
    return next(each for each in path.parents if os.path.exists(each))


def _paths_in_use(given: GivenOptions, option: str) -> Iterator[tuple[str, Path]]:
    if given.config_file:
        yield "--config", given.config_file
    # Training may replace the weights that it began with.
    names = [*_CODE, *_PLACES, *["weights"] * (option != "output")]
    for name, value in given.keywords(*names).items():
        place = value.module if isinstance(value, Reference) else value
        if name != option and isinstance(place, Path):
            yield given.origin(name), place

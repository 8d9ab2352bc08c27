"""`paralleltrain inspect`."""

import argparse
from collections.abc import Mapping
from typing import Any

import torch

from paralleltrain.checkpoint import files, locations
from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.checkpoint.models import checkpoint_at, read_weights
from paralleltrain.checkpoint.tables import with_forms
from paralleltrain.cli import printing
from paralleltrain.diagnostics import tables
from paralleltrain.serialization.tensors import dtype_name
from paralleltrain.system import urls


def inspect(arguments: argparse.Namespace) -> None:
    """Check a checkpoint or a weights file, and say what it holds."""
    path = urls.path_or_url("PATH", arguments.path)
    if not locations.exists(path):
        raise ValueError(f"{path} does not exist. Name a checkpoint, a run or a weights file.")
    if locations.is_folder(path):
        saved = checkpoint_at(path)
        with files.blaming(saved.path):
            # Of placed tables only the shapes are read, as they may not fit in memory.
            facts, entries = _facts(saved), with_forms(saved.model, saved.tables, "model")
    else:
        facts, entries = {"path": path}, read_weights(path)
    tensors = {str(n): each for n, each in entries.items() if isinstance(each, torch.Tensor)}
    facts["tensor_count"] = len(tensors)
    facts["element_count"] = sum(each.numel() for each in tensors.values())
    if arguments.tensors and arguments.json:
        facts["tensors"] = {
            name: {"dtype": dtype_name(each.dtype), "shape": list(each.shape)}
            for name, each in tensors.items()
        }
    printing.show_figures(facts, arguments.json)
    if arguments.tensors and not arguments.json:
        printing.show(f"\n{_listing(tensors)}")


def _facts(saved: Checkpoint) -> dict[str, Any]:
    record, training = saved.state["record"], saved.state["training"]
    return {
        "path": saved.path,
        "epochs": len(record["history"]),
        "batches": record["total"]["batches"],
        "samples": record["total"]["samples"],
        "rounds": record["rounds"],
        "training_seconds": record["total"]["seconds"],
        "last_epoch": record["history"][-1] if record["history"] else None,
        "seed": saved.state["seed"],
        "workers": len(training["workers"]),
        "optimizer": training["optimizers"],
        "learning_rates": [v for *_, name, v in training["hyperparameters"] if name == "lr"],
        "scheduler": saved.state["scheduler types"],
        "sync_rule": training["rule"],
        "listeners": list(saved.state["listeners"]),
    }


def _listing(tensors: Mapping[str, torch.Tensor]) -> str:
    rows = [
        [printing.printable(name), dtype_name(each.dtype), str(list(each.shape))]
        for name, each in tensors.items()
    ]
    return tables.text([["tensor", "dtype", "shape"], *rows], left_columns=3)

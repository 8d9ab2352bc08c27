"""The memory and traffic of LoRA on two workers, beside the sizes of the weights. Linux only."""

import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from benchmarks import jobs, recipes
from benchmarks.recipes import Recipe
from paralleltrain.diagnostics import tables


class Pss(NamedTuple):
    """A process's share of memory, in bytes."""

    shared_file: int
    other: int


def pss(pid: int) -> Pss:
    sizes, is_shared_file = {True: 0, False: 0}, False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        label, *fields = line.split()
        if not label.endswith(":"):
            is_shared_file = "memfd:paralleltrain" in line
        elif label == "Pss:":
            sizes[is_shared_file] += 1024 * int(fields[0])
    return Pss(sizes[True], sizes[False])


def _measure(recipe: Recipe, model: nn.Module, batches: int) -> dict[str, float]:
    loader = recipe.loader(torch.Generator())
    figures: dict[str, float] = {
        f"{kind} weights": sum(p.nbytes for p in model.parameters() if p.requires_grad is trained)
        for kind, trained in (("frozen", False), ("trained", True))
    }
    with jobs.builder_for(recipe, model.train(), recipe.optimizer, workers=2).build() as wrapper:
        validation = [next(iter(loader))] * 2
        wrapper.evaluate(validation)
        result = wrapper.fit(loader, max_batches=batches)
        wrapper.evaluate(validation)
        everyone = caller, *workers = list(map(pss, (os.getpid(), *wrapper.worker_pids)))
    return figures | {
        "sent by a worker in a round": result.bytes_sent / result.rounds / len(workers),
        "PSS of the shared file": sum(each.shared_file for each in everyone),
        "other PSS of the caller": caller.other,
        "other PSS of both workers": sum(each.other for each in workers),
        "total PSS": sum(map(sum, everyone)),
    }


def run(recipe: Recipe, batches: int) -> dict[str, dict[str, float]]:
    """The control has the same libraries and vocabulary, and next to no weights."""
    control = _measure(recipe, recipes.load_language_model(True, is_hollow=True), batches)
    real = _measure(recipe, recipe.model(), batches)
    rows = [
        [name, *(f"{each / 1e6:,.2f}" for each in (size, control[name], size - control[name]))]
        for name, size in real.items()
    ]
    print(tables.text([["MB", "model", "control", "difference"], *rows]))
    return {"model": real, "control": control}

"""The memory and traffic of LoRA on two workers, beside the sizes of the weights. Linux only."""

import os
from pathlib import Path
from typing import Any

import torch

from benchmarks import jobs
from benchmarks.recipes import Recipe

_MEGABYTE = 1e6


def proportional_bytes(pid: int) -> dict[str, int]:
    """A process's share of memory (PSS): all of it, and that in the pool's shared file."""
    sizes, is_shared_file = {"all": 0, "shared file": 0}, False
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        label, *fields = line.split()
        if not label.endswith(":"):
            is_shared_file = "memfd:paralleltrain" in line
        elif label == "Pss:":
            sizes["all"] += 1024 * int(fields[0])
            sizes["shared file"] += 1024 * int(fields[0]) * is_shared_file
    return sizes


def run(recipe: Recipe, batches: int) -> dict[str, Any]:
    model, loader = recipe.model().train(), recipe.loader(torch.Generator())
    figures: dict[str, float] = {
        f"{kind} weights": sum(p.nbytes for p in model.parameters() if p.requires_grad is trained)
        for kind, trained in (("frozen", False), ("trained", True))
    }
    with jobs.builder_for(recipe, model, recipe.optimizer, workers=2).build() as wrapper:
        validation = [next(iter(loader))] * 2
        wrapper.evaluate(validation)
        result = wrapper.fit(loader, max_batches=batches)
        wrapper.evaluate(validation)
        caller, *workers = map(proportional_bytes, (os.getpid(), *wrapper.worker_pids))
    figures["sent by a worker in a round"] = result.bytes_sent / result.rounds / len(workers)
    figures["PSS in the shared file"] = sum(each["shared file"] for each in (caller, *workers))
    for name, sizes in zip(("caller", "worker 0", "worker 1"), (caller, *workers), strict=True):
        figures[f"other PSS of the {name}"] = sizes["all"] - sizes["shared file"]
    for name, size in figures.items():
        print(f"{name:<30}{size / _MEGABYTE:>10,.2f} MB")
    return figures

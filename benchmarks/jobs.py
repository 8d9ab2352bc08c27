"""What the examples' jobs learn with one and two workers, beside a plain loop on equal samples."""

import itertools
import statistics
from typing import Any

import torch
from torch import nn

from benchmarks.recipes import Recipe
from examples import gan
from paralleltrain import ParallelWrapper

PLAIN = "plain loop"
_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def plain_loop(
    recipe: Recipe, model: nn.Module, loader: Any, optimizer: Any, schedule: Any
) -> None:
    dtype = _TYPES[recipe.precision]
    scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
    for _ in range(recipe.epochs):
        batches = iter(loader)
        while step := list(itertools.islice(batches, recipe.accumulate)):
            weights = [float(recipe.batch_weight(batch)) for batch in step]
            optimizer.zero_grad()
            for batch, weight in zip(step, weights, strict=True):
                with torch.autocast("cpu", dtype, enabled=dtype is not None):
                    if recipe.loss is None:
                        loss = model(**batch).loss
                    else:
                        loss = recipe.loss(model(batch[0]), batch[1])
                scaler.scale(loss * (weight / sum(weights))).backward()
            scaler.unscale_(optimizer)
            if recipe.max_norm is not None:
                nn.utils.clip_grad_norm_(model.parameters(), recipe.max_norm)
            scaler.step(optimizer)
            scaler.update()
            schedule.step()


def builder_for(recipe: Recipe, model: nn.Module, optimizer: Any, workers: int) -> Any:
    builder = ParallelWrapper.Builder(model).optimizer(optimizer).progress(False)
    builder.devices(["cpu"]).workers(workers).threads_per_worker(1).lr_scaling(recipe.lr_scaling)
    builder.batch_weight(recipe.batch_weight).accumulate(recipe.accumulate).averaging_frequency(1)
    if recipe.loss is not None:
        builder.loss(recipe.loss)
    if recipe.max_norm is not None:
        builder.clip_grad_norm(recipe.max_norm)
    return builder.precision(recipe.precision)


def _trial(recipe: Recipe, workers: int, seed: int) -> tuple[dict[str, float], torch.Tensor]:
    """The scores, and the trained weights. No workers means the plain loop."""
    torch.manual_seed(seed)
    model, loader = recipe.model().train(), recipe.loader(torch.Generator().manual_seed(seed))
    optimizer = recipe.optimizer(model)
    schedule = recipe.scheduler(optimizer, recipe.epochs * -(-len(loader) // recipe.accumulate))
    if workers:
        with builder_for(recipe, model, optimizer, workers).scheduler(schedule).build() as wrapper:
            wrapper.fit(loader, recipe.epochs)
    else:
        plain_loop(recipe, model, loader, optimizer, schedule)
    with torch.no_grad():
        trained = [each.flatten() for each in model.parameters() if each.requires_grad]
        return recipe.score(model.eval()), torch.cat(trained)


def compare(name: str, recipe: Recipe, seeds: int) -> dict[str, list[dict[str, float]]]:
    """The caller must use one thread, as the workers do, for their bits to be comparable."""
    trials: dict[str, list[dict[str, float]]] = {PLAIN: [], "1 worker": [], "2 workers": []}
    for seed in range(seeds):
        for workers, scores in enumerate(trials.values()):
            score, weights = _trial(recipe, workers, seed)
            if not workers:
                plain = weights
            scores.append({**score, "distance": (weights - plain).abs().max().item()})
    print(f"{name}: the mean of {seeds} seed(s), and their range")
    for contender, scores in trials.items():
        columns = {figure: [each[figure] for each in scores] for figure in scores[0]}
        distance = max(columns.pop("distance"))
        figures = (
            f"{figure} {statistics.mean(values):.4f} ({min(values):.4f} to {max(values):.4f})"
            for figure, values in columns.items()
        )
        print(
            f"  {contender:<11}", *figures, f"weights within {distance:.1g}", sep="  ", flush=True
        )
    return trials


def compare_gans(batches: int, seeds: int) -> dict[str, list[int]]:
    covered: dict[str, list[int]] = {PLAIN: [], "averaging": [], "shared_gradients": []}
    for seed, mode in itertools.product(range(seeds), covered):
        torch.manual_seed(seed)
        model = gan.make_gan()
        if mode == PLAIN:
            optimizers = gan.make_optimizers(model)
            for batch in itertools.islice(gan.ring(), batches):
                gan.train_step(model, batch, optimizers)
        else:
            gan.train(model, mode, 2, batches)
        covered[mode].append(gan.modes_covered(model))
    print(f"gan: modes covered after {batches} batches, by seed: {covered}", flush=True)
    return covered

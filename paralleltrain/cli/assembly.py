"""From options to the model, the data and the Builder."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from paralleltrain import checks
from paralleltrain.checkpoint import locations
from paralleltrain.checkpoint.models import load_weights
from paralleltrain.cli import factories
from paralleltrain.cli.failures import blaming
from paralleltrain.cli.shortcuts import LOSSES, OPTIMIZERS
from paralleltrain.cli.sources import GivenOptions
from paralleltrain.cli.values import Reference
from paralleltrain.config.optimizers import idle_optimizer
from paralleltrain.config.settings import CHECKS
from paralleltrain.data import ExistingMiniBatchDataSetIterator
from paralleltrain.metrics.functions import NAMED_METRICS, name_metrics
from paralleltrain.wrapper import Builder, ParallelWrapper


def model(given: GivenOptions, weights: str = "weights") -> nn.Module:
    """With the weights that the option of that name has, if it is set."""
    if weights in given and not locations.exists(given[weights]):
        raise ValueError(f"{given.origin(weights)} names {given[weights]}, which does not exist.")
    made = factories.call(given, "model", given["model"])
    with _naming(given, "model"):
        checks.model(made, "Have the function return it.")
    return load_weights(made, given[weights]) if weights in given else made


def data(given: GivenOptions, option: str = "data") -> Any:
    if isinstance(source := given[option], Path):
        return ExistingMiniBatchDataSetIterator(source)
    made = factories.call(given, option, source)
    with _naming(given, option):
        checks.check_batches(made, "the function's result")
        if isinstance(made, tuple) and any(
            isinstance(each, torch.utils.data.DataLoader) for each in made
        ):
            raise TypeError("the function returns several loaders. Write one function for each.")
    return made


def builder(given: GivenOptions, model: nn.Module, trains: bool = True) -> Builder:
    """With what every command needs."""
    made = Builder(model)
    if "configure" in given:
        factories.call(given, "configure", given["configure"], builder=made)
        # The variables are among the options, and from_env would warn of the command's own.
        made = Builder.from_config(dataclasses.replace(made.config, variables={}))
    for name, value in given.keywords(*CHECKS).items():
        getattr(made, name)(value)
    if "loss" in given:
        loss = LOSSES.get(given["loss"]) or factories.loss_or_metric(given, "loss", given["loss"])
        made.loss(checks.function(given.origin("loss"), loss, "f(output, target)"))
    if "optimizer" in given:
        made.optimizer(_optimizer(given, model))
    elif made.config.optimizer is None and trains:
        raise ValueError("--optimizer is missing. Give one, such as adam, or set it in the file.")
    elif made.config.optimizer is None:
        made.optimizer(idle_optimizer)
    return made


def metrics(given: GivenOptions, builder: Builder) -> dict[str, Any]:
    named = {}
    for each in given.get("metrics", ()):
        if isinstance(each, Reference):
            name, metric = each.name, factories.loss_or_metric(given, "metrics", each)
        else:
            name = metric = each.lower() if each.lower() in (*NAMED_METRICS, "loss") else each
        if name in named:
            raise ValueError(f"{given.origin('metrics')} has two named {name}. Rename one.")
        named[name] = metric
    # Now, rather than when the training is over.
    with _naming(given, "metrics"):
        name_metrics(named, any_name="eval_step" in builder.config.functions)
    return named


def build(given: GivenOptions, builder: Builder) -> ParallelWrapper:
    return with_machines(given, builder).build()


def with_machines(given: GivenOptions, builder: Builder) -> Builder:
    """Those that the options name."""
    if "listen" in given:
        builder.listen(given["listen"], given["key_file"], **given.keywords("min_workers"))
    if "cluster" in given:
        builder.cluster(given["cluster"])
    if given.get("cluster") == "ray":
        ray = checks.optional_module("ray", given.origin("cluster"), extra="ray")
        if not ray.is_initialized():
            ray.init()
    return builder


def _optimizer(given: GivenOptions, model: nn.Module) -> Any:
    chosen = given["optimizer"]
    kind = OPTIMIZERS.get(chosen) or factories.find(given, "optimizer", chosen)
    is_class = isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
    keywords = given.keywords("lr", "momentum", "weight_decay")
    for name in keywords:
        if not is_class or not _takes(kind, name):
            raise ValueError(
                f"{given.origin(name)} has no effect on the optimizer {chosen}, which "
                f"{'takes none' if is_class else 'sets its own'}. Leave it out, or --unset {name}."
            )
    if not is_class:
        return factories.call(given, "optimizer", chosen, model=model)
    with blaming(f"{given.origin('optimizer')}: {kind.__name__}"):
        return kind(model.parameters(), **keywords)


def _takes(kind: type, name: str) -> bool:
    parameters = inspect.signature(kind).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


@contextlib.contextmanager
def _naming(given: GivenOptions, option: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{given.origin(option)}: {error}") from None

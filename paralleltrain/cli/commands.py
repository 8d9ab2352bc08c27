"""`paralleltrain evaluate`, `profile` and `tune`."""

import inspect
import logging

from paralleltrain import profiler, tuning
from paralleltrain.cli import assembly, outputs, printing
from paralleltrain.cli.factories import Factories
from paralleltrain.cli.options import flag_of
from paralleltrain.cli.sources import Given
from paralleltrain.tuning.explanation import SETTINGS

logger = logging.getLogger("paralleltrain")


def evaluate(given: Given, factories: Factories) -> None:
    # A job's own weights and data are what its training began with.
    weights = "output" if "output" in given and not given.is_flag("weights") else "weights"
    data = "validation" if "validation" in given and not given.is_flag("data") else "data"
    given.require("model", data)
    model = assembly.model(given, factories, weights)
    if weights not in given:
        logger.warning("Without --weights, the model is scored as its function has made it.")
    builder = assembly.builder(given, factories, model, trains=False)
    metrics = assembly.metrics(given, factories, builder)
    batches = assembly.data(given, factories, data)
    logger.info("Scoring %s on %s", given.get(weights, "the model"), given[data])
    with assembly.build(given, builder) as wrapper:
        scores = wrapper.evaluate(batches, metrics)
    if assembly.is_leading(wrapper):
        printing.show_figures(scores, given.get("json", False))


def profile(given: Given, factories: Factories) -> None:
    given.require("model", "data")
    options = given.keywords("max_batch_num", "first_batches_to_skip", "operators", "sorted_key")
    if "sorted_key" in options and options.get("operators") is False:
        raise ValueError(f"{given.origin('sorted_key')} needs --operators. Leave one of them out.")
    if "trace" in given:
        outputs.check_writable(given, "trace")
    builder = assembly.builder(given, factories, assembly.model(given, factories))
    data = assembly.data(given, factories)
    with assembly.build(given, builder) as wrapper:
        if not assembly.is_leading(wrapper):
            # The timings stay on rank 0, so this rank only joins in that one's fit.
            most = inspect.signature(profiler.profile).parameters["max_batch_num"].default
            wrapper.fit(data, epochs=None, max_batches=options.get("max_batch_num", most))
            return
        result = profiler.profile(wrapper, data, **options)
    printing.show(str(result))
    if "trace" in given:
        result.save_trace(given["trace"])
        logger.info("Wrote %s", given["trace"])


def tune(given: Given, factories: Factories) -> None:
    given.require("model", "data")
    builder = assembly.builder(given, factories, assembly.model(given, factories))
    data = assembly.data(given, factories)
    tuning.tune(builder, data, **given.keywords("seconds", prefix="tune_"))
    chosen = builder.config.chosen()
    flags = (f"{flag_of(name)} {getattr(chosen, name)}" for name in SETTINGS)
    printing.show(f"As flags: {' '.join(flags)}")

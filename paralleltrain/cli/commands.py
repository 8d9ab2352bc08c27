"""The commands that run a job: `train`, `evaluate`, `profile` and `tune`."""

import logging
from typing import Any

from paralleltrain import checks, listeners, profiler, tuning
from paralleltrain import earlystopping as es
from paralleltrain.checkpoint import weights
from paralleltrain.checkpoint.models import save_weights
from paralleltrain.cli import assembly, factories, outputs, printing
from paralleltrain.cli.options import flag_of
from paralleltrain.cli.shortcuts import SCORES
from paralleltrain.cli.sources import GivenOptions
from paralleltrain.config.optimizers import make_optimizer
from paralleltrain.errors import ParallelTrainError
from paralleltrain.tuning.search import tunable
from paralleltrain.wrapper import Builder, ParallelWrapper

logger = logging.getLogger("paralleltrain")

_LIMITS = ("max_batches", "max_samples", "max_steps")
_OUTPUTS = ("output", "ema_output")
_PERIODS = ("every_batches", "every_steps")
_CONDITIONS = ("epochs", "patience", "target_score", "max_seconds")


def train(given: GivenOptions) -> None:
    """Train a model.

    paralleltrain train --model job.py:model --data job.py:data \\
        --loss cross_entropy --optimizer adam --epochs 3 --output model.safetensors
    """
    _check_training(given)
    model = assembly.model(given)
    if "output" in given:
        outputs.check_room(given, model)
    builder = assembly.builder(given, model)
    if "ema_output" in given and "ema" not in builder.config.given():
        raise ValueError(f"{given.origin('ema_output')} needs --ema. Add that, or leave it out.")
    _add_scheduler(given, builder)
    _add_listeners(given, builder)
    has_validation = "validation" in given
    metrics = assembly.metrics(given, builder) if has_validation else {}
    data = assembly.data(given)
    validation: Any = assembly.data(given, "validation") if has_validation else None
    if metrics:
        checks.repeatable(f"With {given.origin('metrics')}, the validation data", validation)
    stopping = _stopping_config(given, validation) if "early_stopping" in given else None
    with assembly.build(given, builder) as wrapper:
        if stopping is None:
            figures, divergence = _fit(given, wrapper, data, validation), None
        else:
            figures, divergence = _fit_until_stopped(given, stopping, wrapper, data, validation)
        # Before the metrics, which can still fail. In a cluster every rank gets here.
        for name, path in given.keywords(*_OUTPUTS).items() if wrapper.rank == 0 else ():
            averaged = wrapper.ema_model if name == "ema_output" else None
            save_weights(model if averaged is None else averaged, path)
            logger.info("Wrote %s", path)
        if divergence:
            raise ParallelTrainError(f"Training diverged after its best epoch. {divergence}")
        if metrics:
            scores = wrapper.evaluate(validation, metrics)
            figures |= {f"val_{name}": value for name, value in scores.items()}
    if wrapper.rank == 0:
        printing.show_figures(figures, given.get("json", False))


def evaluate(given: GivenOptions) -> None:
    """Score trained weights.

    Without the flags --weights and --data, it takes the job's output and
    validation, if it has those.
    """
    weights = "output" if "output" in given and not given.is_flag("weights") else "weights"
    data = "validation" if "validation" in given and not given.is_flag("data") else "data"
    given.require("model", data)
    model = assembly.model(given, weights)
    if weights not in given:
        logger.warning("Without --weights, the model is scored as its function has made it.")
    builder = assembly.builder(given, model, trains=False)
    metrics = assembly.metrics(given, builder)
    batches = assembly.data(given, data)
    logger.info("Scoring %s on %s", given.get(weights, "the model"), given[data])
    with assembly.build(given, builder) as wrapper:
        scores = wrapper.evaluate(batches, metrics)
    if wrapper.rank == 0:
        printing.show_figures(scores, given.get("json", False))


def profile(given: GivenOptions) -> None:
    """Time some batches, and name the bottleneck. No weights are saved."""
    given.require("model", "data")
    options = given.keywords("max_batch_num", "first_batches_to_skip", "operators", "sorted_key")
    if "sorted_key" in options and options.get("operators") is False:
        raise ValueError(f"{given.origin('sorted_key')} needs --operators. Leave one of them out.")
    if "trace" in given:
        outputs.check_writable(given, "trace")
    builder = assembly.builder(given, assembly.model(given))
    data = assembly.data(given)

    def report() -> None:
        result = profiler.profile(wrapper, data, **options)
        printing.show(str(result))
        if "trace" in given:
            result.save_trace(given["trace"])
            logger.info("Wrote %s", given["trace"])

    with assembly.build(given, builder) as wrapper:
        wrapper.run_on_rank_zero("profile", report)


def tune(given: GivenOptions) -> None:
    """Choose by short trials the settings for speed that the job leaves open."""
    given.require("model", "data")
    builder = assembly.builder(given, assembly.model(given))
    data = assembly.data(given)
    tuning.tune(
        assembly.with_machines(given, builder), data, **given.keywords("seconds", prefix="tune_")
    )
    chosen = builder.config.given()
    values = {
        n: getattr(chosen[n], "value", chosen[n]) for n in tunable(builder.config) if n in chosen
    }
    flags = [f"{flag_of(name)} {value}" for name, value in values.items()]
    if flags:
        printing.show(f"As flags: {' '.join(flags)}")


def _check_training(given: GivenOptions) -> None:
    given.require("model", "data")
    for name in given.keywords(*_OUTPUTS):
        outputs.check_writable(given, name)
    if not given.keywords(*_OUTPUTS, "checkpoints", "configure"):
        logger.warning("Without --output or --checkpoints, the trained weights are not kept.")
    # In a file or a variable, they may be meant for evaluate.
    if given.is_flag("metrics") and "validation" not in given:
        raise ValueError("--metrics needs --validation. Add that, or leave it out.")
    if "early_stopping" not in given:
        return
    for name in given.keywords(*_LIMITS, "validate_every_steps"):
        raise ValueError(
            f"{given.origin(name)} does not go with early stopping, which scores whole epochs. "
            "Use --epochs or --max-seconds."
        )
    if not given.keywords(*_CONDITIONS):
        raise ValueError(
            "Early stopping would never end. Add --epochs, --patience, --target-score or "
            "--max-seconds."
        )


def _add_scheduler(given: GivenOptions, builder: Builder) -> None:
    if "scheduler" in given:
        optimizer = make_optimizer(builder.config.optimizer, builder.config.model)
        scheduler = factories.call(given, "scheduler", given["scheduler"], optimizer=optimizer)
        keywords = given.keywords("interval", "monitor", prefix="scheduler_")
        builder.optimizer(optimizer).scheduler(scheduler, **keywords)


def _add_listeners(given: GivenOptions, builder: Builder) -> None:
    if "checkpoints" in given:
        marks = given.keywords(*_PERIODS, "every_seconds", "keep", prefix="checkpoint_")
        builder.checkpoints(given["checkpoints"], **marks)
    logs = {
        "csv_log": listeners.CSVListener,
        "json_lines_log": listeners.JSONLinesListener,
        "tensorboard": listeners.TensorBoardListener,
    }
    for name, path in given.keywords(*logs).items():
        builder.listeners(logs[name](path, **given.keywords(*_PERIODS, prefix="log_")))
    if "report_every_rounds" in given:
        builder.listeners(listeners.PerformanceListener(given["report_every_rounds"], True))


def _fit(
    given: GivenOptions, wrapper: ParallelWrapper, data: Any, validation: Any
) -> dict[str, Any]:
    epochs = given.get("epochs", None if given.keywords(*_LIMITS) else 1)
    options = given.keywords(*_LIMITS, "validate_every_steps", "resume")
    result = wrapper.fit(data, epochs, validation=validation, **options)
    figures: dict[str, Any] = {"epochs": len(result.history)}
    figures |= {name: getattr(result, name) for name in ("batches", "samples", "seconds", "loss")}
    # A limit may end the run past its last validation.
    if result.history and not given.keywords(*_LIMITS):
        figures |= {n: value for n, value in result.history[-1].items() if n.startswith("val_")}
    return figures | {"fallback": result.fallback}


def _stopping_config(given: GivenOptions, validation: Any) -> es.EarlyStoppingConfiguration:
    config = es.EarlyStoppingConfiguration.Builder()
    config.score_calculator(SCORES[given["early_stopping"]](validation))
    if "target_score" in given:
        config.epoch_termination_conditions(es.BestScore(given["target_score"]))
    if "patience" in given:
        gain = given.keywords("min_improvement")
        config.epoch_termination_conditions(es.ScoreImprovement(given["patience"], **gain))
    if "epochs" in given:
        config.epoch_termination_conditions(es.MaxEpochs(given["epochs"]))
    if "max_seconds" in given:
        config.iteration_termination_conditions(es.MaxTime(given["max_seconds"]))
    if "max_loss" in given:
        config.iteration_termination_conditions(es.MaxScore(given["max_loss"]))
    if "evaluate_every_n_epochs" in given:
        config.evaluate_every_n_epochs(given["evaluate_every_n_epochs"])
    return config.build()


def _fit_until_stopped(
    given: GivenOptions,
    config: es.EarlyStoppingConfiguration,
    wrapper: ParallelWrapper,
    data: Any,
    validation: Any,
) -> tuple[dict[str, Any], str | None]:
    """Leaves the best weights in the model. Also returns why training diverged, if it did."""
    # The score has its own pass over the data. A second is only for those who read val_loss.
    is_read = wrapper.listeners or wrapper.scheduler is not None
    trainer = es.EarlyStoppingParallelTrainer(config, wrapper, data)
    resume = given.get("resume", False)
    result = trainer.fit(resume=resume, validation=validation if is_read else None)
    has_diverged = result.termination_reason is es.TerminationReason.ERROR
    if has_diverged and result.best_model_epoch < 0:
        raise ParallelTrainError(result.termination_details)
    weights.load_into(wrapper.model, result.best_model.state_dict())
    figures = {
        "epochs": result.total_epochs,
        "stopped_by": result.termination_details,
        "best_epoch": result.best_model_epoch if result.best_model_epoch >= 0 else None,
        "best_score": result.best_model_score,
        "fallback": result.fallback,
    }
    return figures, result.termination_details if has_diverged else None

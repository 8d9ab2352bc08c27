"""Which of a module's methods are honoured, and the Builder that does so."""

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.optim import LBFGS

from paralleltrain.integrations import refusals
from paralleltrain.integrations.lightning import steps
from paralleltrain.integrations.lightning.hooks import LightningHooks
from paralleltrain.integrations.lightning.logs import Log
from paralleltrain.integrations.lightning.metrics import metrics_in
from paralleltrain.integrations.lightning.optimizers import SchedulerConfig, read_optimizers
from paralleltrain.integrations.lightning.trainer import FIRST_VALUES, DriverState, Setup, Trainer
from paralleltrain.wrapper import Builder

#: The built-in step has no place for these.
_AROUND_THE_UPDATE = {
    *("on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "backward"),
    *("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"),
    *("optimizer_step", "on_train_batch_end"),
}
_VALIDATION_BATCH = {"on_validation_batch_start", "on_validation_batch_end"}
_HONOURED = {
    *_AROUND_THE_UPDATE,
    *_VALIDATION_BATCH,
    *("prepare_data", "setup", "configure_model", "configure_optimizers", "lr_scheduler_step"),
    *("training_step", "validation_step", "predict_step", "on_after_batch_transfer"),
    *("on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start"),
    *("on_validation_start", "on_validation_epoch_start", "on_validation_epoch_end"),
    *("on_validation_end", "on_train_epoch_end", "on_train_end", "on_fit_end"),
}
#: A fit calls none of these, unless the module does so itself.
_HARMLESS = {
    *("train_dataloader", "val_dataloader", "test_dataloader", "predict_dataloader", "test_step"),
    *("automatic_optimization", "example_input_array", "strict_loading", "device", "dtype"),
    *("hparams", "save_hyperparameters", "load_from_checkpoint", "freeze", "unfreeze", "print"),
    *("log_dict", "clip_gradients", "toggle_optimizer", "untoggle_optimizer", "toggled_optimizer"),
    *("lr_schedulers", "to_onnx", "to_torchscript", "to_tensorrt"),
}
_IN_COLLATE = "Workers move each batch themselves. Change it in the DataLoader's collate_fn."
_IN_STATE = "Keep that state in get_extra_state and set_extra_state, which checkpoints hold."
_IN_LISTENER = "Do its work in a paralleltrain.Listener."
_ADVICE = {
    "transfer_batch_to_device": _IN_COLLATE,
    "on_before_batch_transfer": _IN_COLLATE,
    "on_save_checkpoint": _IN_STATE,
    "on_load_checkpoint": _IN_STATE,
    "configure_callbacks": "Lightning's callbacks are not run. Use listeners instead.",
    "configure_sharded_model": "Rename it configure_model.",
    "teardown": "Call it yourself after the last fit.",
    "on_validation_model_eval": "Set the modes in the module's train method.",
    "on_validation_model_train": "Set the modes in the module's train method.",
}
#: Lightning 2 has removed these, and refuses them too.
_REMOVED = {
    "training_epoch_end": "on_train_epoch_end",
    "validation_epoch_end": "on_validation_epoch_end",
}


def builder_for(module: Any, attributes: Mapping[str, Any], ignore: Collection[str]) -> Builder:
    base = refusals.framework_class(module, "LightningModule", ("lightning", "pytorch_lightning"))
    if base is None:
        raise TypeError(f"from_lightning takes a LightningModule, not {type(module).__name__}.")
    ignored, own = refusals.check_ignored(ignore), refusals.overridden(module, base, nn.Module)
    _check_methods(module, own, ignored)
    vars(module).update(FIRST_VALUES)
    state = DriverState()
    setup = Setup(
        base.__module__.removesuffix(".core.module"), dict(attributes), frozenset(own), state
    )
    _configure(module, setup, state)
    inner = (name for name, each in module.named_modules() if name and isinstance(each, base))
    setup.inner, setup.metrics = tuple(inner), metrics_in(module)

    optimizers, own_step = state.optimizers, _why_own_step(module, own, state.optimizers)
    builder = Builder(module)
    builder.optimizer(optimizers[0] if len(optimizers) == 1 else dict(enumerate(optimizers)))
    plain = [each for each in state.schedulers if _is_plain_per_step(module, each, own)]
    if plain:
        named = {number: each.scheduler for number, each in enumerate(plain)}
        builder.scheduler(named[0] if len(named) == 1 else named, "step")
    name, kind = ("train_step", steps.TrainStep) if own_step else ("loss_step", steps.LossStep)
    reads_index = steps.reads_index(module.validation_step) or bool(own & _VALIDATION_BATCH)
    functions: dict[str, Any] = {
        name: kind(setup, steps.takes_index(module.training_step)),
        "eval_step": steps.EvalStep(setup, steps.takes_index(module.validation_step), reads_index),
    }
    refusal = _why_no_prediction(module, own - ignored)
    if refusal or own & {"predict_step", "on_after_batch_transfer"}:
        takes_index = steps.takes_index(module.predict_step)
        functions["predict_step"] = steps.PredictStep(setup, takes_index, refusal)
    made = dataclasses.replace(builder.config, functions=functions)
    others = [each for each in state.schedulers if not any(each is given for given in plain)]
    hooks = LightningHooks(module, setup, others, made, own_step)
    return Builder.from_config(dataclasses.replace(made, framework=hooks))


def _check_methods(module: Any, own: set[str], ignored: Collection[str]) -> None:
    title = type(module).__name__
    for name in ("training_step", "configure_optimizers"):
        if name not in own:
            raise ValueError(f"{title} has no {name}, so it cannot be trained. Define one.")
    for name in ("training_step", "validation_step"):
        parameters = inspect.signature(getattr(module, name)).parameters
        if "dataloader_iter" in parameters:
            raise ValueError(f"{title}.{name} takes dataloader_iter. Have it take one batch.")
        if "optimizer_idx" in parameters:
            raise ValueError(f"{title}.{name} takes optimizer_idx. Use manual optimization.")
    unknown = sorted(own - _HONOURED - _HARMLESS)
    problems = {
        name: f"{title}.{name} would not be called. {_ADVICE.get(name, _IN_LISTENER)}"
        for name in unknown
        if not name.startswith(("on_test_", "on_predict_"))
    }
    for name in (each for each in _REMOVED if hasattr(module, each)):
        problems[name] = f"{title}.{name} is from Lightning 1. Use {_REMOVED[name]}."
    refusals.refuse("from_lightning", problems, ignored)


def _configure(module: Any, setup: Setup, state: DriverState) -> None:
    trainer = Trainer(setup, module, "fitting")
    fixed = {*dir(Trainer), *vars(trainer)} - {"num_training_batches"}
    if given := sorted(fixed.intersection(setup.attributes)):
        raise ValueError(
            f"trainer_attributes cannot hold {given}, which follow from the Builder and the fit."
        )
    with trainer.attached(Log(None)):
        trainer.call("prepare_data")
        trainer.call("setup", stage="fit")
        trainer.call("configure_model")
        configured = trainer.call("configure_optimizers")
    state.optimizers, state.schedulers = read_optimizers(configured, module.automatic_optimization)
    numbers = {id(each): number for number, each in enumerate(state.optimizers)}
    owners = (getattr(each.scheduler, "optimizer", None) for each in state.schedulers)
    setup.scheduled = tuple(numbers.get(id(each)) for each in owners)


def _why_own_step(module: Any, own: set[str], optimizers: list[Any]) -> str | None:
    if not module.automatic_optimization:
        return "the module optimizes manually"
    if hooks := own & _AROUND_THE_UPDATE:
        return f"the module overrides {' and '.join(sorted(hooks))}"
    closure = inspect.signature(type(optimizers[0]).step).parameters.get("closure")
    if isinstance(optimizers[0], LBFGS) or (closure and closure.default is closure.empty):
        return f"{type(optimizers[0]).__name__} needs a closure"
    return None


def _is_plain_per_step(module: Any, config: SchedulerConfig, own: set[str]) -> bool:
    """The Builder steps such a scheduler without holding the workers up."""
    is_usual = module.automatic_optimization and "lr_scheduler_step" not in own
    is_each_step = config.interval == "step" and config.frequency == 1
    return is_usual and is_each_step and not config.reduce_on_plateau


def _why_no_prediction(module: Any, own: set[str]) -> str | None:
    if hooks := sorted(name for name in own if name.startswith("on_predict_")):
        return f"predict would not call the module's {hooks}. Pass ignore={hooks} to do without."
    if "predict_step" in own and steps.reads_index(module.predict_step):
        return "predict_step reads batch_idx, which predict does not tell. Do without it."
    return None

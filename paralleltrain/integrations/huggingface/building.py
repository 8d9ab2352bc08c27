"""The Builder that trains as a Trainer would."""

import dataclasses
import importlib
import math
import os
from collections.abc import Collection
from typing import Any

import torch

from paralleltrain.integrations import refusals
from paralleltrain.integrations.huggingface.arguments import check_trainer
from paralleltrain.integrations.huggingface.hooks import TrainerHooks, waits_for_metric
from paralleltrain.integrations.huggingface.steps import STEPS, Course, DriversLoss
from paralleltrain.listeners import CheckpointListener
from paralleltrain.wrapper import Builder

_PRECISIONS = {"no": "fp32", "bf16": "bf16", "fp16": "fp16"}


def builder_for(trainer: Any, ignore: Collection[str]) -> Builder:
    base = refusals.framework_class(trainer, "Trainer", ("transformers",))
    if base is None:
        raise TypeError(f"from_hf_trainer takes a Trainer, not {type(trainer).__name__}.")
    check_trainer(trainer, base, ignore)
    args, model, course = trainer.args, trainer.model, _course_of(trainer)
    if (precision := trainer.accelerator.mixed_precision) not in _PRECISIONS:
        raise ValueError(f"The mixed precision {precision!r} is not supported. Use bf16 or fp16.")
    _prepare(trainer, course)

    builder = Builder(model).optimizer(trainer.optimizer).accumulate(course.accumulate)
    if not waits_for_metric(trainer.lr_scheduler):
        builder.scheduler(trainer.lr_scheduler, "step")
    if args.max_grad_norm:
        builder.clip_grad_norm(args.max_grad_norm)
    if trainer.accelerator.native_amp:  # It leaves fp16 out on a CPU.
        builder.precision(_PRECISIONS[precision])
    if args.torch_compile:
        builder.compile(True)
    if args.use_cpu and torch.accelerator.is_available():
        builder.devices(["cpu"])
    builder.progress(not args.disable_tqdm)
    loss = DriversLoss(trainer, course, "compute_loss" in refusals.overridden(trainer, base))
    functions = {name: getattr(loss, name) for name in ("loss_step", "eval_step", "batch_weight")}
    made = dataclasses.replace(builder.config, functions=functions, checkpoints=_saving(trainer))
    hooks = TrainerHooks(trainer, course, made)
    return Builder.from_config(dataclasses.replace(made, framework=hooks))


def _course_of(trainer: Any) -> Course:
    args, batches = trainer.args, None
    if trainer.train_dataset is not None or args.max_steps <= 0:
        loader = trainer.get_train_dataloader()
        has_length = importlib.import_module("transformers.trainer_utils").has_length
        batches = len(loader) if has_length(loader) else None
    accumulate = args.gradient_accumulation_steps
    if args.max_steps > 0:
        return Course(args.max_steps, batches, accumulate)
    if not batches:
        raise ValueError("The training data is empty or has no length. Set max_steps.")
    steps = math.ceil(args.num_train_epochs * math.ceil(batches / accumulate))
    return Course(steps, batches, accumulate)


def _prepare(trainer: Any, course: Course) -> None:
    """What `Trainer.train` does before its loop."""
    args, model, state = trainer.args, trainer.model, trainer.state
    # Transformers has renamed these.
    kinds = ("activation_checkpointing", "gradient_checkpointing")
    if kind := next((each for each in kinds if getattr(args, each, False)), None):
        options = dict(getattr(args, f"{kind}_kwargs") or {})
        own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        getattr(model, f"{kind}_enable")(options or None, **own)
    library = importlib.import_module("transformers")
    tokenizers = library.PreTrainedTokenizerBase, library.ProcessorMixin
    if isinstance(trainer.processing_class, tokenizers) and hasattr(model, "config"):
        align = importlib.import_module("transformers.trainer").align_special_tokens
        align(model, trainer.processing_class)
    trainer.create_optimizer()
    trainer.create_scheduler(num_training_steps=course.steps)
    if waits_for_metric(trainer.lr_scheduler) and args.metric_for_best_model is None:
        raise ValueError("The scheduler waits for a metric. Name it in metric_for_best_model.")
    state.compute_steps(args, course.steps)
    state.max_steps = course.steps
    state.num_train_epochs = math.ceil(course.epoch_after(course.steps))
    vars(model)[STEPS] = 0


def _saving(trainer: Any) -> tuple[CheckpointListener, ...]:
    """In a folder of their own, as the Trainer would take them for its own checkpoints."""
    args, steps = trainer.args, int(trainer.state.save_steps)
    if args.save_strategy not in ("steps", "epoch"):
        return ()
    saving = CheckpointListener(
        os.path.join(args.output_dir, "paralleltrain"),
        every_epochs=1 if args.save_strategy == "epoch" else None,
        every_steps=steps if args.save_strategy == "steps" and steps > 0 else None,
        keep=args.save_total_limit or None,
    )
    return (saving,)

"""Which of a Trainer's arguments, methods and callbacks are honoured, and which refused."""

import dataclasses
from collections.abc import Collection
from typing import Any

from paralleltrain.integrations import refusals

#: The Trainer's own methods read these, when they are called for us.
_READ_BY_THE_TRAINER = {
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio"),
    *("optim", "optim_args", "optim_target_modules", "weight_decay"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "label_smoothing_factor", "label_names"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "accelerator_config"),
    *("remove_unused_columns", "train_sampling_strategy", "length_column_name", "sortish_sampler"),
    *("seed", "data_seed", "full_determinism", "tf32", "use_cache", "log_level"),
    *("prediction_loss_only", "include_for_metrics", "batch_eval_metrics", "predict_with_generate"),
    *("eval_do_concat_batches", "eval_use_gather_object", "eval_accumulation_steps"),
}
_HONOURED = {
    *("num_train_epochs", "max_steps", "gradient_accumulation_steps", "max_grad_norm"),
    *("bf16", "fp16", "use_cpu", "torch_compile", "torch_compile_backend", "disable_tqdm"),
    *("activation_checkpointing", "activation_checkpointing_kwargs"),
    *("gradient_checkpointing", "gradient_checkpointing_kwargs"),
    *("logging_strategy", "logging_steps", "logging_first_step", "metric_for_best_model"),
    *("eval_strategy", "eval_steps", "eval_delay", "eval_on_start", "greater_is_better"),
    *("output_dir", "save_strategy", "save_steps", "save_total_limit"),
}
#: They concern other calls, several processes, or something that is refused by another name.
_HARMLESS = {
    *("do_train", "do_eval", "do_predict", "bf16_full_eval", "fp16_full_eval", "local_rank"),
    *("average_tokens_across_devices", "log_on_each_node", "log_level_replica"),
    *("save_on_each_node", "fsdp_config", "liger_kernel_config", "run_name", "project"),
}
_HARMLESS_PREFIXES = "dataloader_", "generation_", "ddp_", "hub_", "trackio_"
_WORKERS = "Leave it out, and name workers or devices on the Builder."
_ADVICE = {
    "report_to": "Leave it out, and give the Builder a listener for that tracker.",
    "push_to_hub": "Leave it out, and call trainer.push_to_hub() after the fit.",
    "load_best_model_at_end": "Leave it out, and use paralleltrain.earlystopping.",
    "resume_from_checkpoint": "Leave it out. fit(..., resume=True) goes on from an earlier fit.",
    "save_only_model": "Leave it out, and call trainer.save_model() after the fit.",
    "enable_jit_checkpoint": "Leave it out. A fit with checkpoints saves one on SIGTERM.",
    "torch_compile_mode": "Leave it out, or compile the model yourself.",
    "fsdp": _WORKERS,
    "deepspeed": _WORKERS,
    "parallelism_config": _WORKERS,
}
#: These are called, or `Trainer.train` does not call them either.
_METHODS = {
    *("compute_loss", "compute_loss_context_manager", "autocast_smart_context_manager", "log"),
    *("create_optimizer", "create_scheduler", "get_optimizer_cls_and_kwargs"),
    *("get_decay_parameter_names", "call_model_init", "num_examples"),
    *("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_get_dataloader"),
    *("_get_train_sampler", "_get_eval_sampler", "_set_signature_columns_if_needed"),
    *("_remove_unused_columns", "_get_collator_with_removed_columns"),
    *("evaluate", "evaluation_loop", "prediction_step", "predict"),
    *("save_model", "_save", "create_model_card", "push_to_hub", "hyperparameter_search"),
}
_CALLBACKS = (
    "DefaultFlowCallback",
    "ProgressCallback",
    "PrinterCallback",
    "NotebookProgressCallback",
)


def check_trainer(trainer: Any, base: type, ignore: Collection[str]) -> None:
    args, title = trainer.args, type(trainer).__name__
    if trainer.state.global_step:
        raise ValueError("This Trainer has trained already. Make a new one around its model.")
    if args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise ValueError(
            "This Trainer is set up for several processes, DeepSpeed or FSDP. Run the script "
            "without a launcher, and name workers or devices on the Builder."
        )
    if trainer.is_model_parallel:
        raise ValueError("The model's device_map spreads it over devices. Load it onto one.")
    problems = {name: _problem(args, name) for name in _refused_arguments(args)}
    for name in sorted(refusals.overridden(trainer, base) - _METHODS):
        problems[name] = (
            f"{title}.{name} would not be called. Put what changes the loss in compute_loss, and "
            "the rest in a paralleltrain.Listener."
        )
    for kind in map(type, trainer.callback_handler.callbacks):
        is_own = kind.__module__.startswith("transformers.")
        is_reporter = args.report_to and kind.__module__.startswith("transformers.integrations")
        if not (is_reporter or (is_own and kind.__name__ in _CALLBACKS)):
            problems[kind.__name__] = (
                f"The callback {kind.__name__} would miss most events. Remove it, and use a "
                "paralleltrain.Listener or paralleltrain.earlystopping."
            )
    refusals.refuse("from_hf_trainer", problems, refusals.check_ignored(ignore))


def _refused_arguments(args: Any) -> list[str]:
    # A subclass's fields can be read only by the user's own code.
    kind = next(each for each in type(args).__mro__ if each.__module__.startswith("transformers."))
    known = _READ_BY_THE_TRAINER | _HONOURED | _HARMLESS
    refused = [
        field.name
        for field in dataclasses.fields(kind)
        if field.name not in known
        and not field.name.startswith(_HARMLESS_PREFIXES)
        and not _is_default(field, getattr(args, field.name))
    ]
    refused += ["save_strategy"] * (args.save_strategy not in ("no", "steps", "epoch"))
    refused += ["torch_compile_backend"] * (args.torch_compile_backend not in (None, "inductor"))
    # These update the weights during the backward pass.
    return refused + ["optim"] * any(each in _shown(args.optim) for each in ("lomo", "layerwise"))


def _is_default(field: Any, value: Any) -> bool:
    """`__post_init__` turns some defaults into others that mean the same."""
    has_factory = field.default_factory is not dataclasses.MISSING
    default = field.default_factory() if has_factory else field.default
    return bool(value == default or (not value and (not default or default == "none")))


def _problem(args: Any, name: str) -> str:
    advice = _ADVICE.get(name, "Leave it at its default.")
    return f"{name}={_shown(getattr(args, name))} is not supported. {advice}"


def _shown(value: Any) -> str:
    return repr(getattr(value, "value", value))

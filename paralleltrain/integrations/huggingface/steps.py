"""The Trainer's own `compute_loss`, on the batches of a step as the Trainer would weigh them."""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from paralleltrain.checks import describe
from paralleltrain.errors import DataError
from paralleltrain.input.batches import count_samples
from paralleltrain.integrations.sending import Absent, lending
from paralleltrain.job.steps import LossContext, StepResult

#: The steps begun. As a plain attribute of the model, workers keep it in step.
STEPS = "_paralleltrain_steps"
#: What is large, cannot be pickled, or would be out of date on a worker.
_STAYS = (
    *("train_dataset", "eval_dataset", "data_collator", "_eval_dataloaders", "optimizer"),
    *("lr_scheduler", "callback_handler", "control", "gather_function", "_memory_tracker"),
    *("compute_metrics", "preprocess_logits_for_metrics", "model_init", "model_wrapped"),
    *("model_preparation_time", "is_in_train"),
)


@dataclasses.dataclass(frozen=True)
class Course:
    """How long the Trainer would train."""

    steps: int
    #: Those of an epoch, or None if the data has no length.
    batches: int | None
    accumulate: int

    def epoch_after(self, steps: int) -> float:
        batches = self.batches or self.steps * self.accumulate
        epochs, rest = divmod(steps, math.ceil(batches / self.accumulate))
        return epochs + rest * self.accumulate / batches


class _Accelerator(Absent):
    """What `compute_loss` asks of the accelerator of one process."""

    num_processes, process_index, parallelism_config = 1, 0, None
    is_main_process = is_local_main_process = True

    def unwrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        return model


class Loss:
    """Its methods are the Builder's functions.

    Args:
        trainer: The user's own in the driver, and a copy with only what a loss needs on workers.
    """

    def __init__(self, trainer: Any, course: Course) -> None:
        self._trainer, self._course = trainer, course

    def batch_weight(self, batch: Any) -> Any:
        """Its labelled tokens where the Trainer counts those. Otherwise all batches count alike."""
        if not self._counts_labels(batch):
            return 1
        with self._at(batch["labels"].device, 0) as trainer:
            return trainer.get_batch_samples(iter([batch]), 1, batch["labels"].device)[1]

    def loss_step(self, model: Any, batch: Any, context: LossContext | None) -> torch.Tensor:
        device, items, begun = _device_of(model), None, getattr(model, STEPS)
        if self._counts_labels(batch):
            total = context.total_weight if context else float(self.batch_weight(batch))
            items = torch.full((), total, dtype=torch.get_default_dtype(), device=device)
        with self._at(device, begun - bool(context and not context.is_first)) as trainer:
            loss = trainer.compute_loss(model, dict(batch), num_items_in_batch=items)
        if context is None:
            return loss
        vars(model)[STEPS] = begun + context.is_first
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = items is not None or trainer.compute_loss_func is not None
        # The Trainer adds its batches' losses up, while the built-in step takes a weighted mean.
        factor = context.total_weight / context.weight / (1 if is_scaled else context.batches)
        return loss if factor == 1 else loss * factor

    def eval_step(self, model: Any, batch: Any) -> StepResult:
        items = self.batch_weight(batch) if self._counts_labels(batch) else None
        with self._at(_device_of(model), getattr(model, STEPS)) as trainer:
            loss, _ = trainer.compute_loss(
                model, dict(batch), return_outputs=True, num_items_in_batch=items
            )
        return StepResult(loss.mean(), weight=count_samples(batch))

    def _counts_labels(self, batch: Any) -> bool:
        if not isinstance(batch, Mapping):
            raise DataError(
                f"A Trainer's batch is a mapping, but this one is {describe(batch)}. Pass "
                "trainer.get_train_dataloader() or trainer.get_eval_dataloader()."
            )
        trainer = self._trainer
        takes_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func is not None
        return takes_count and torch.is_tensor(batch.get("labels"))

    @contextlib.contextmanager
    def _at(self, device: torch.device, step: int) -> Iterator[Any]:
        """The Trainer, as it would be at this step if it had only this device."""
        trainer = self._trainer
        state, args = copy.copy(trainer.state), trainer.args
        state.global_step, state.epoch = step, self._course.epoch_after(step)
        if args.n_gpu > 1 or args.device != device:
            args = copy.copy(args)
            vars(args).update(_n_gpu=min(args.n_gpu, 1), _setup_devices=device)
        with (
            lending(trainer, {"state": state, "args": args}),
            trainer.compute_loss_context_manager(),
        ):
            yield trainer


class DriversLoss(Loss):
    def __init__(self, trainer: Any, course: Course, has_own_loss: bool) -> None:
        super().__init__(trainer, course)
        self._stays = _STAYS if has_own_loss else (*_STAYS, "processing_class")

    def __reduce__(self) -> Any:
        own, sent = self._trainer, object.__new__(type(self._trainer))
        vars(sent).update(vars(own))
        vars(sent).update({name: Absent(f"the Trainer's {name}") for name in self._stays})
        sent.accelerator = _Accelerator("the Trainer's accelerator")
        sent.args = copy.copy(own.args)
        sent.args.hub_token = None  # Workers may be on other hosts.
        fixed = "max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps"
        sent.state = type(own.state)(**{name: getattr(own.state, name) for name in fixed})
        sent.state.log_history = Absent("the Trainer's log")
        return Loss, (sent, self._course)


def _device_of(model: Any) -> torch.device:
    return next(model.parameters()).device

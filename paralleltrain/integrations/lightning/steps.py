"""The module's steps, in the forms that the Builder takes."""

import contextlib
import dis
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain.errors import DataError
from paralleltrain.input.batches import count_samples
from paralleltrain.integrations.lightning.logs import Log, TrainingLog, ValidationLog
from paralleltrain.integrations.lightning.metrics import seeing_whole_batches
from paralleltrain.integrations.lightning.trainer import (
    BATCH,
    FOR_EPOCH,
    METRICS,
    STEPS,
    Optimizer,
    Setup,
    Trainer,
)
from paralleltrain.integrations.sending import needs_driver
from paralleltrain.job.steps import LossContext, StepResult

NO_VALIDATION_STEP = "The module has no validation_step. Define one, or give it no data to score."


def takes_index(method: Any) -> bool:
    """Whether a step has `batch_idx` beside its batch, which Lightning leaves open."""
    parameters = inspect.signature(method).parameters.values()
    return len(parameters) > 1 or any(each.kind is each.VAR_POSITIONAL for each in parameters)


def reads_index(method: Any) -> bool:
    """Whether a step may do anything with that argument."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    if code is None or code.co_flags & inspect.CO_VARARGS or "locals" in code.co_names:
        return True
    if code.co_argcount < 3:
        return False
    name = code.co_varnames[2]
    used = (each.argval for each in dis.get_instructions(code))
    # Some instructions load two variables at once.
    return any(each == name or (type(each) is tuple and name in each) for each in used)


@dataclass(frozen=True)
class _Training:
    setup: Setup
    takes_index: bool

    @contextlib.contextmanager
    def _logging(self, trainer: Trainer, batch: Any) -> Iterator[TrainingLog]:
        driver, paths = self.setup.driver, self.setup.metrics
        metrics = [trainer.model.get_submodule(each) for each in paths]
        by_id = dict(zip(map(id, metrics), paths, strict=True))
        log = TrainingLog(driver.training if driver else None, count_samples(batch), by_id)
        with trainer.attached(log), seeing_whole_batches(metrics, self.setup.is_exact):
            yield log

    def _begin(self, trainer: Trainer, batch: Any, index: int) -> Any:
        batch = _transferred(trainer, batch)
        if trainer.call("on_train_batch_start", batch, index) == -1:
            raise ValueError(
                "on_train_batch_start has returned -1, but an epoch cannot be cut short from "
                "within. End it in the data, or call stop_fit from a listener."
            )
        return batch

    def _output(self, module: Any, batch: Any, index: int) -> Any:
        return module.training_step(*(batch, index)[: 1 + self.takes_index])

    def _finish(self, module: Any, log: TrainingLog, steps: int) -> None:
        own = vars(module)
        own[BATCH] += 1
        own[STEPS] = steps
        for name, lines in ((FOR_EPOCH, log.for_epoch), (METRICS, log.metrics)):
            if lines and not lines.issubset(known := own[name].splitlines()):
                own[name] = "\n".join(sorted(lines.union(known)))


class LossStep(_Training):
    """Automatic optimization by the built-in step, which is the faster, and can accumulate."""

    def __call__(self, module: Any, batch: Any, context: LossContext | None) -> Any:
        trainer = Trainer(self.setup, module, "training", context and context.optimizer)
        index, begun = getattr(module, BATCH), trainer.global_step
        trainer.global_step -= bool(context and not context.is_first)
        with self._logging(trainer, batch) as log:
            loss = _loss_in(self._output(module, self._begin(trainer, batch, index), index))
        if loss is None:
            log.keep_all()
        if context is not None:
            self._finish(module, log, begun + context.is_first)
        return None if loss is None else StepResult(loss, metrics=log.means)


class TrainStep(_Training):
    """Manual optimization, and automatic optimization with hooks around `backward` or `step`."""

    def __call__(self, module: Any, batch: Any, optimizer: Any) -> Any:
        trainer = Trainer(self.setup, module, "training", optimizer)
        index, loss = getattr(module, BATCH), None
        with self._logging(trainer, batch) as log:
            if batch is not None:
                batch = self._begin(trainer, batch, index)
                if module.automatic_optimization:
                    output = self._optimize(trainer, batch, index)
                else:
                    output = self._output(module, batch, index)
                loss = output.get("loss") if isinstance(output, Mapping) else output
                if "on_train_batch_end" in self.setup.hooks:
                    trainer.call("on_train_batch_end", _as_dict(output), batch, index)
        if loss is None and trainer.losses:
            loss = sum(each.mean() for each in trainer.losses)
        if loss is None:
            log.keep_all()
        self._finish(module, log, trainer.global_step)
        return None if loss is None else StepResult(loss, metrics=log.means)

    def _optimize(self, trainer: Trainer, batch: Any, index: int) -> Any:
        module, (optimizer,), outputs = trainer.model, trainer.optimizers, []

        def closure() -> Any:
            outputs.append(self._output(module, batch, index))
            loss = _loss_in(outputs[-1])
            trainer.call("on_before_zero_grad", optimizer)
            module.optimizer_zero_grad(trainer.current_epoch, index, optimizer)
            if loss is not None:
                trainer.backward(loss)
            return loss

        module.optimizer_step(trainer.current_epoch, index, Optimizer(optimizer, trainer), closure)
        if not outputs:
            raise ValueError("optimizer_step must call its closure, or pass it to optimizer.step.")
        trainer.global_step += 1
        return outputs[-1]


@dataclass(frozen=True)
class EvalStep:
    setup: Setup
    takes_index: bool
    #: Only the driver, which scores the batches in order, knows their numbers.
    reads_index: bool

    def __call__(self, module: Any, batch: Any) -> StepResult:
        if "validation_step" not in self.setup.hooks:
            raise DataError(NO_VALIDATION_STEP)
        driver, index = self.setup.driver, 0
        if self.reads_index:
            if driver is None:
                needs_driver("reads batch_idx in validation", "")
            index, driver.validated_batches = driver.validated_batches, driver.validated_batches + 1
        trainer = Trainer(self.setup, module, "validating")
        log = ValidationLog(driver.validation if driver else None, count_samples(batch))
        with trainer.attached(log):
            batch = _transferred(trainer, batch)
            trainer.call("on_validation_batch_start", batch, index)
            output = module.validation_step(*(batch, index)[: 1 + self.takes_index])
            trainer.call("on_validation_batch_end", output, batch, index)
        loss: Any = output.get("loss") if isinstance(output, Mapping) else output
        is_loss = torch.is_tensor(loss) and loss.ndim == 0
        return StepResult(loss if is_loss else math.nan, count_samples(batch), log.means)


@dataclass(frozen=True)
class PredictStep:
    setup: Setup
    takes_index: bool
    #: Why the module cannot predict here, if it cannot. Training does not depend on that.
    refusal: str | None

    def __call__(self, module: Any, batch: Any) -> Any:
        if self.refusal is not None:
            raise DataError(self.refusal)
        trainer = Trainer(self.setup, module, "predicting")
        with trainer.attached(Log(None)):
            return module.predict_step(*(_transferred(trainer, batch), 0)[: 1 + self.takes_index])


def _transferred(trainer: Trainer, batch: Any) -> Any:
    changed = trainer.call("on_after_batch_transfer", batch, 0)
    return batch if changed is None else changed


def _loss_in(output: Any) -> Any:
    loss = output.get("loss", output) if isinstance(output, Mapping) else output
    if loss is not None and not torch.is_tensor(loss):
        raise TypeError(
            "training_step must return the loss, a dict with the key 'loss', or None, but has "
            f"returned a {type(output).__name__} without it."
        )
    return loss


def _as_dict(output: Any) -> dict[str, Any]:
    if isinstance(output, Mapping):
        return {name: each.detach() if name == "loss" else each for name, each in output.items()}
    return {} if output is None else {"loss": output.detach()}

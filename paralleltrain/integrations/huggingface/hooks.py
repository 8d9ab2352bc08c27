"""Logging, evaluating and stopping at the steps where the Trainer would."""

import contextlib
import importlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from paralleltrain.integrations.huggingface.steps import Course
from paralleltrain.integrations.refusals import check_kept
from paralleltrain.integrations.rounds import RoundFollower
from paralleltrain.integrations.sending import lending
from paralleltrain.job.job import evaluating
from paralleltrain.listeners import Event, Listener
from paralleltrain.listeners.framework import Figures, FitOutline, Framework
from paralleltrain.metrics.accumulator import MetricAccumulator

logger = logging.getLogger("paralleltrain")


def waits_for_metric(scheduler: Any) -> bool:
    """The Trainer steps such a one after each evaluation."""
    names = {each.__name__ for each in type(scheduler).__mro__}
    return not names.isdisjoint(("ReduceLROnPlateau", "GreedyLR"))


class TrainerHooks(Framework, Listener):
    """Checkpoints know it by its class's name.

    Args:
        made: The Builder's config, as `from_hf_trainer` has made it.
    """

    def __init__(self, trainer: Any, course: Course, made: Any) -> None:
        self._trainer, self._course, self._made = trainer, course, made
        self._transformers = importlib.import_module("transformers")
        self._rounds = RoundFollower()
        self.listeners = self._rounds, self
        #: The steps of this fit's epochs, if known, and those before the current epoch.
        self._epoch_steps: int | None = None
        self._before_epoch = 0
        self._has_warned = self._resumes = False

    def check(self, config: Any) -> None:
        check_kept("from_hf_trainer", self._made, config)
        if config.chosen().accumulate != self._course.accumulate:
            raise ValueError(
                "accumulate(...) would not fit the Trainer's schedule. Set "
                "gradient_accumulation_steps in its arguments instead."
            )

    @contextlib.contextmanager
    def fitting(self, fit: FitOutline) -> Iterator[None]:
        self._epoch_steps = fit.batches and math.ceil(fit.batches / self._course.accumulate)
        self._resumes = fit.resumes
        self._trainer.model.train()
        yield

    def on_fit_start(self, event: Event) -> None:
        if self._resumes and not self._rounds.steps:
            self._refuse_trainers_checkpoints()
        self._catch_up()
        if self._is_over:
            logger.warning("The Trainer's %d steps have all been taken.", self._course.steps)
            event.wrapper.stop_fit()
        elif self._trainer.args.eval_on_start and not self._rounds.steps:
            self._evaluate()
        self._plan_pause(event)

    def begin_epoch(self) -> None:
        self._before_epoch = self._rounds.steps

    def on_round_end(self, event: Event) -> None:
        due = self._next_mark(self._trainer.state.global_step)
        self._catch_up()
        # A round of the other modes has several steps, and may pass the mark.
        self._act(self._flow("on_step_end", min(due, self._rounds.steps)))
        # At the end of an epoch, the fit must go on for long enough to enter it in its history.
        if self._is_over and self._rounds.steps - self._before_epoch != self._epoch_steps:
            self._act(self._flow("on_epoch_end", self._rounds.steps))
            event.wrapper.stop_fit()
        self._plan_pause(event)

    def end_epoch(self, trained: MetricAccumulator, validate: Callable[[], Figures]) -> Figures:
        figures = validate()
        self._catch_up()
        return self._act(self._flow("on_epoch_end", self._rounds.steps)) | figures

    def on_epoch_end(self, event: Event) -> None:
        if self._is_over:
            event.wrapper.stop_fit()

    def on_fit_end(self, event: Event) -> None:
        self._catch_up()
        if not (self._is_over or self._has_warned):
            self._has_warned = True
            logger.warning(
                "The fit has ended after %d of the Trainer's %d steps. With epochs=None, a fit "
                "takes them all.",
                self._rounds.steps,
                self._course.steps,
            )

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._trainer.lr_scheduler
        return {
            "scheduler": scheduler.state_dict() if waits_for_metric(scheduler) else None,
            "before_epoch": self._before_epoch,
            "log_history": list(self._trainer.state.log_history),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["scheduler"] is not None:
            self._trainer.lr_scheduler.load_state_dict(state["scheduler"])
        self._before_epoch = state["before_epoch"]
        self._trainer.state.log_history = list(state["log_history"])

    @property
    def _is_over(self) -> bool:
        return self._rounds.steps >= self._course.steps

    def _refuse_trainers_checkpoints(self) -> None:
        for found in Path(self._trainer.args.output_dir).glob("checkpoint-*/trainer_state.json"):
            raise ValueError(
                f"resume=True cannot go on from {found.parent}, which Trainer.train has written. "
                "Finish that run with the Trainer, or load its model with from_pretrained and "
                "train that in another output_dir."
            )

    def _catch_up(self) -> None:
        state, steps = self._trainer.state, self._rounds.steps
        state.global_step, state.epoch = steps, self._course.epoch_after(steps)

    def _next_mark(self, steps: int) -> int:
        args, state = self._trainer.args, self._trainer.state
        periods = [state.logging_steps] * (args.logging_strategy == "steps")
        periods += [state.eval_steps] * (args.eval_strategy == "steps")
        marks = [int((steps // each + 1) * each) for each in periods]
        marks += [1] * (args.logging_first_step and not steps)
        return min([*marks, max(self._course.steps, steps + 1)])

    def _plan_pause(self, event: Event) -> None:
        """The first multiple of this that the fit's own count of steps reaches is the mark."""
        self.every_steps = event.steps + self._next_mark(self._rounds.steps) - self._rounds.steps

    def _flow(self, event: str, step: int) -> Any:
        """What the Trainer's own callback wants done."""
        trainer, flow = self._trainer, self._transformers.DefaultFlowCallback()
        with lending(trainer.state, {"global_step": step}):
            return getattr(flow, event)(trainer.args, trainer.state, type(trainer.control)())

    def _act(self, control: Any) -> Figures:
        trainer = self._trainer
        if control.should_log and (loss := self._rounds.take_loss()) is not None:
            trainer.log({"loss": loss, "learning_rate": self._last_rate()})
        if not control.should_evaluate:
            return {}
        scores = self._evaluate()
        if waits_for_metric(trainer.lr_scheduler):
            name = f"eval_{trainer.args.metric_for_best_model.removeprefix('eval_')}"
            if name not in scores:
                raise ValueError(f"metric_for_best_model is {name!r}, not one of {sorted(scores)}.")
            trainer.lr_scheduler.step(scores[name])
        return {name: value for name, value in scores.items() if name.startswith("eval_")}

    def _last_rate(self) -> float:
        """That of the step just taken, where the schedule can tell. It has moved on since."""
        scheduler = self._trainer.lr_scheduler
        if hasattr(scheduler, "lr_lambdas"):
            return float(scheduler.base_lrs[0] * scheduler.lr_lambdas[0](scheduler.last_epoch - 1))
        return float(self._trainer.optimizer.param_groups[0]["lr"])

    def _evaluate(self) -> Figures:
        trainer, own = self._trainer, vars(self._trainer.model)
        before = dict(own)
        try:
            with evaluating(trainer.model), lending(trainer, {"is_in_train": True}):
                return trainer.evaluate()
        finally:
            # Accelerate has put the model's forward under autocast, which could not be pickled.
            for name in ("forward", "_original_forward", "_is_accelerate_prepared"):
                own.pop(name, None)
                own.update({name: before[name]} if name in before else {})
            if trainer.accelerator.native_amp:
                trainer.accelerator.free_memory()  # So that it does that again the next time.

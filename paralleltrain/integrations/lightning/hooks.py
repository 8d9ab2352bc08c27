"""The module's hooks between epochs, and the schedulers that the Builder does not step."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from paralleltrain.compat.optimizer_steps import HAS_STEPPED
from paralleltrain.integrations.lightning import logs, metrics
from paralleltrain.integrations.lightning.logs import Log, Totals
from paralleltrain.integrations.lightning.optimizers import SchedulerConfig
from paralleltrain.integrations.lightning.steps import NO_VALIDATION_STEP
from paralleltrain.integrations.lightning.trainer import (
    BATCH,
    BATCHES,
    EPOCH,
    FOR_EPOCH,
    METRICS,
    Setup,
    Trainer,
)
from paralleltrain.integrations.refusals import check_kept
from paralleltrain.integrations.rounds import RoundFollower
from paralleltrain.job.job import evaluating
from paralleltrain.listeners import Event, Listener
from paralleltrain.listeners.framework import Figures, FitOutline, Framework
from paralleltrain.metrics.accumulator import MetricAccumulator

logger = logging.getLogger("paralleltrain")


class LightningHooks(Framework, Listener):
    """Checkpoints know it by its class's name.

    Args:
        schedulers: Those that the Builder has not been given.
        made: The Builder's config, as `from_lightning` has made it.
        own_step: Why the module cannot have the built-in step, if it cannot.
    """

    def __init__(
        self,
        module: Any,
        setup: Setup,
        schedulers: Sequence[SchedulerConfig],
        made: Any,
        own_step: str | None,
    ) -> None:
        assert setup.driver is not None
        self._module, self._setup, self._state = module, setup, setup.driver
        self._schedulers, self._made, self._own_step = schedulers, made, own_step
        self._rounds = RoundFollower()
        self.listeners = self._rounds, self
        per_step = module.automatic_optimization and any(c.interval == "step" for c in schedulers)
        self.every_batches = 1 if per_step else None
        #: A validation that has failed is run again, but the schedulers must not step again.
        self._last_scheduled_epoch = -1
        self._takes_epoch = False

    def check(self, config: Any) -> None:
        check_kept("from_lightning", self._made, config)
        settings = config.chosen()
        if self._own_step is not None and settings.accumulate > 1:
            raise ValueError(f"accumulate cannot be honoured, as {self._own_step}. Leave it out.")
        if self._own_step is not None and settings.precision == "fp16":
            raise ValueError(
                f"precision('fp16') cannot be honoured, as {self._own_step}. Use bf16."
            )
        if self.every_batches and not settings.is_exact:
            raise ValueError(
                "A scheduler with interval='step' and a frequency, a monitor or lr_scheduler_step "
                "needs the default training mode, in which each round is one step."
            )

    @contextlib.contextmanager
    def fitting(self, fit: FitOutline) -> Iterator[None]:
        if fit.has_validation and "validation_step" not in self._setup.hooks:
            raise ValueError(NO_VALIDATION_STEP)
        if not fit.has_validation and {"validation_step", "val_dataloader"} <= self._setup.hooks:
            logger.warning(
                "The module's val_dataloader is not used. To validate, pass "
                "validation=module.val_dataloader() to fit."
            )
        setattr(self._module, BATCHES, math.inf if fit.batches is None else fit.batches)
        self._setup.is_exact, self._takes_epoch = fit.is_exact, fit.numbers_epochs
        with metrics.states_as_buffers(self._metrics() if fit.is_exact else ()):
            yield

    def on_fit_start(self, event: Event) -> None:
        if self._takes_epoch and event.epoch != getattr(self._module, EPOCH):
            setattr(self._module, EPOCH, event.epoch)
            self._last_scheduled_epoch = -1
        self._call("on_fit_start", None)
        self._call("on_train_start", self._state.training)

    def begin_epoch(self) -> None:
        setattr(self._module, BATCH, 0)
        self._call("on_train_epoch_start", self._state.training)
        metrics.drop_caches(self._metrics())

    def on_round_end(self, event: Event) -> None:
        self._note_latest()
        self._step_schedulers("step", getattr(self._module, BATCH), (False, True))

    def end_epoch(self, trained: MetricAccumulator, validate: Callable[[], Figures]) -> Figures:
        totals, epoch = self._state.training, getattr(self._module, EPOCH)
        self._note_latest()
        if self._last_scheduled_epoch != epoch:
            self._last_scheduled_epoch = epoch
            self._step_schedulers("epoch", epoch + 1, (False,))
        validated, weights = validate(), trained.weights()
        for_epoch = getattr(self._module, FOR_EPOCH).splitlines()
        for reported, mean in trained.means().items():
            if reported != "loss" and weights[reported] and logs.logged_name(reported) in for_epoch:
                totals.add(logs.logged_name(reported), mean, weight=weights[reported])
        lines = (each.split("\t") for each in getattr(self._module, METRICS).splitlines())
        logged = {name: self._module.get_submodule(path) for name, path in lines}
        totals.metrics |= {name: each for name, each in logged.items() if name in for_epoch}
        self._note(figures := totals.figures(), "_epoch")
        self._call("on_train_epoch_end", later := Totals())
        self._note(figures := figures | later.figures())
        totals.metrics |= logged
        totals.reset()
        later.reset()
        self._step_schedulers("epoch", epoch + 1, (True,))
        setattr(self._module, EPOCH, epoch + 1)
        return {logs.reported_name(name): value for name, value in figures.items()} | validated

    def evaluate(self, run: Callable[[], Figures]) -> Figures:
        if "validation_step" not in self._setup.hooks:
            raise ValueError(NO_VALIDATION_STEP)
        totals, self._state.validated_batches = self._state.validation, 0
        try:
            self._call_in_validation("on_validation_start", "on_validation_epoch_start")
            scores = run()
            means = logs.validation_means(scores)
            self._note(means | totals.figures(), "_epoch")
            self._call_in_validation("on_validation_epoch_end")
            self._note(logged := means | totals.figures())
            self._call_in_validation("on_validation_end")
        finally:
            totals.reset()
        others = {
            name: value
            for name, value in scores.items()
            if not name.endswith(logs.WEIGHT) and name + logs.WEIGHT not in scores
        }
        figures = others | {logs.reported_name(name): value for name, value in logged.items()}
        figures["loss"] = logged.get("val_loss", logged.get("loss", scores["loss"]))
        return figures

    def name_in_history(self, score: str) -> str:
        is_logged = logs.logged_name(score) == score != "loss"
        return score if is_logged and score in self._state.callback_metrics else f"val_{score}"

    def on_fit_end(self, event: Event) -> None:
        self._call("on_train_end", None)
        self._call("on_fit_end", None)

    def state_dict(self) -> dict[str, Any]:
        return {
            "schedulers": [each.scheduler.state_dict() for each in self._schedulers],
            "last_scheduled_epoch": self._last_scheduled_epoch,
            "logged": dict(self._state.training.numbers),
            "callback_metrics": dict(self._state.callback_metrics),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for each, saved in zip(self._schedulers, state["schedulers"], strict=True):
            each.scheduler.load_state_dict(saved)
        self._last_scheduled_epoch = state["last_scheduled_epoch"]
        self._state.training.numbers = dict(state["logged"])
        self._state.callback_metrics = dict(state["callback_metrics"])

    def _metrics(self) -> list[Any]:
        return [self._module.get_submodule(each) for each in self._setup.metrics]

    def _call(self, hook: str, totals: Totals | None, stage: str = "training") -> None:
        if hook in self._setup.hooks:
            trainer = Trainer(self._setup, self._module, stage)
            with trainer.attached(Log(totals)):
                trainer.call(hook)

    def _call_in_validation(self, *hooks: str) -> None:
        for hook in (each for each in hooks if each in self._setup.hooks):
            with evaluating(self._module), torch.no_grad():
                totals = None if hook == "on_validation_end" else self._state.validation
                self._call(hook, totals, "validating")

    def _note_latest(self) -> None:
        self._note({logs.logged_name(n): v for n, v in self._rounds.latest.items()}, "_step")

    def _note(self, figures: Mapping[str, float], suffix: str = "") -> None:
        """Lightning also has a value that is logged for both steps and epochs under a suffix."""
        for name, value in figures.items():
            for each in (name, name + suffix):
                self._state.callback_metrics[each] = torch.tensor(value)

    def _step_schedulers(self, interval: str, count: int, on_plateau: tuple[bool, ...]) -> None:
        module, known = self._module, self._state.callback_metrics
        for each in self._schedulers if module.automatic_optimization else ():
            is_due = each.interval == interval and count % each.frequency == 0
            if not is_due or each.reduce_on_plateau not in on_plateau:
                continue
            value = known.get(each.monitor or "") if each.reduce_on_plateau else None
            if each.reduce_on_plateau and value is None:
                problem = (
                    f"The {type(each.scheduler).__name__} monitors {each.monitor!r}, but the "
                    f"module has logged only {sorted(known)}. Log it, or pass validation= to fit."
                )
                if each.strict:
                    raise ValueError(problem)
                logger.warning("%s", problem)
                continue
            for optimizer in self._state.optimizers:  # It has, but perhaps on workers.
                setattr(optimizer, HAS_STEPPED, True)
            with Trainer(self._setup, module, "training").attached(Log(None)):
                module.lr_scheduler_step(each.scheduler, value)

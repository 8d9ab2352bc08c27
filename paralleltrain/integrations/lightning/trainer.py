"""What a LightningModule finds in place of its Trainer, in the driver and on workers."""

import contextlib
import dataclasses
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from paralleltrain.integrations.lightning.logs import Log, Totals
from paralleltrain.integrations.lightning.optimizers import SchedulerConfig
from paralleltrain.integrations.sending import Absent, lending

# Plain attributes of the module, which workers keep in step, a death rewinds and checkpoints hold.
EPOCH, STEPS = "_paralleltrain_epoch", "_paralleltrain_steps"
#: The batches that this epoch has had, and all that it will have.
BATCH, BATCHES = "_paralleltrain_batch", "_paralleltrain_batches"
#: The names that training has logged with on_epoch=True, one on each line.
FOR_EPOCH = "_paralleltrain_for_epoch"
#: The TorchMetrics objects that training has logged: on each line a name, a tab and a path.
METRICS = "_paralleltrain_metrics"
FIRST_VALUES = {EPOCH: 0, STEPS: 0, BATCH: 0, BATCHES: math.inf, FOR_EPOCH: "", METRICS: ""}


@dataclasses.dataclass
class DriverState:
    """It is None on workers, where a scheduler, say, would be out of date."""

    optimizers: list[Any] = dataclasses.field(default_factory=list)
    schedulers: list[SchedulerConfig] = dataclasses.field(default_factory=list)
    training: Totals = dataclasses.field(default_factory=Totals)
    validation: Totals = dataclasses.field(default_factory=Totals)
    callback_metrics: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    validated_batches: int = 0

    def __reduce__(self) -> Any:
        return type(None), ()


@dataclasses.dataclass
class Setup:
    """All that the steps know of the module, other than the module itself."""

    #: "lightning.pytorch" or "pytorch_lightning".
    package: str
    attributes: Mapping[str, Any]
    #: The overridden hooks that are to be called.
    hooks: frozenset[str]
    driver: DriverState | None
    #: The paths of the LightningModules within it, and of the TorchMetrics objects.
    inner: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    #: Whether the wrapper's mode gives a plain loop's result.
    is_exact: bool = True
    #: For each scheduler, the number of its optimizer.
    scheduled: tuple[int | None, ...] = ()


class Trainer:
    """It says what one Trainer on one device would, as the result is that Trainer's."""

    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero = True
    sanity_checking = testing = fast_dev_run = False
    progress_bar_callback = gradient_clip_val = gradient_clip_algorithm = None
    loggers = ()

    def __init__(self, setup: Setup, module: Any, stage: str, optimizer: Any = None) -> None:
        """`optimizer` is the one that the engine has given to a step, or its dict of them."""
        self._setup, self._optimizer = setup, optimizer
        self.lightning_module = self.model = module
        self.training, self.validating = stage == "training", stage == "validating"
        self.predicting = stage == "predicting"
        self.current_epoch, self.global_step = getattr(module, EPOCH), getattr(module, STEPS)
        #: Of `manual_backward`.
        self.losses: list[torch.Tensor] = []
        self._was_asked_for_logger = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self._setup.attributes:
            return self._setup.attributes[name]
        raise ValueError(
            f"The module uses self.trainer.{name}, but no Trainer runs it. Give its value, as in "
            f"from_lightning(module, trainer_attributes={{{name!r}: ...}})."
        )

    @property
    def logger(self) -> None:
        self._was_asked_for_logger = True

    @property
    def num_training_batches(self) -> Any:
        batches = getattr(self.model, BATCHES)
        return self.__getattr__("num_training_batches") if batches == math.inf else batches

    @property
    def is_last_batch(self) -> bool:
        return bool(getattr(self.model, BATCH) + 1 >= self.num_training_batches)

    @property
    def optimizers(self) -> Any:
        if (own := self._optimizer) is not None:
            return list(own.values()) if isinstance(own, dict) else [own]
        return driver.optimizers if (driver := self._setup.driver) else Absent("self.optimizers()")

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        if (driver := self._setup.driver) is not None:
            return driver.schedulers
        return [_AbsentConfig(self, number) for number in self._setup.scheduled]

    @property
    def callback_metrics(self) -> Any:
        driver = self._setup.driver
        return driver.callback_metrics if driver else Absent("self.trainer.callback_metrics")

    @property
    def precision_plugin(self) -> Any:
        """For `clip_gradients`."""
        return importlib.import_module(f"{self._setup.package}.plugins").Precision()

    @contextlib.contextmanager
    def attached(self, log: Log) -> Iterator[None]:
        module = self.model
        tensors = itertools.chain(module.parameters(), module.buffers())
        lent = {
            "_trainer": self,
            # Workers move the tensors without telling the module.
            "_device": next((each.device for each in tensors), module.device),
            "_param_requires_grad_state": {},
            "log": log,
            "optimizers": self._wrapped_optimizers,
            "manual_backward": self.backward,
            "all_gather": _gather,
        }
        with contextlib.ExitStack() as stack:
            for each in (module, *map(module.get_submodule, self._setup.inner)):
                stack.enter_context(lending(each, lent))
            try:
                yield
            except AttributeError as error:
                if not (self._was_asked_for_logger and "'NoneType'" in str(error)):
                    raise
                raise ValueError(
                    f"The module uses self.logger.{error.name}, but no Trainer runs it, so its "
                    "logger is None. Put that under `if self.logger:`, and log with listeners."
                ) from error

    def call(self, hook: str, *arguments: Any, **options: Any) -> Any:
        """Call the module's hook, if it has one of its own."""
        is_own = hook in self._setup.hooks
        return getattr(self.model, hook)(*arguments, **options) if is_own else None

    def backward(self, loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
        self.losses.append(loss.detach())
        self.call("on_before_backward", loss)
        self.model.backward(loss, *arguments, **options)
        self.call("on_after_backward")

    def _wrapped_optimizers(self, use_pl_optimizer: bool = True) -> Any:
        found = [Optimizer(each, self) if use_pl_optimizer else each for each in self.optimizers]
        return found[0] if len(found) == 1 else found


class Optimizer:
    """As Lightning's wrapper, it counts the steps and calls the hooks before each."""

    def __init__(self, optimizer: Any, trainer: Trainer) -> None:
        vars(self).update(optimizer=optimizer, _trainer=trainer)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("optimizer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.optimizer, name, value)

    def toggle_model(self, sync_grad: bool = True) -> Any:
        return self._trainer.model.toggled_optimizer(self)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        trainer, module = self._trainer, self._trainer.model
        kind = module.device.type
        # The optimizer itself runs outside autocast.
        dtype, is_on = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def with_hooks() -> Any:
            with torch.autocast(kind, dtype) if is_on else contextlib.nullcontext():
                loss = closure and closure()
            trainer.call("on_before_optimizer_step", self.optimizer)
            if module.automatic_optimization:
                trainer.call(
                    "configure_gradient_clipping",
                    self.optimizer,
                    gradient_clip_val=None,
                    gradient_clip_algorithm=None,
                )
            return loss

        if closure is None:
            with_hooks()
        result = self.optimizer.step(**options, **{"closure": with_hooks} if closure else {})
        trainer.global_step += not module.automatic_optimization
        return result


class _AbsentConfig(Absent):
    def __init__(self, trainer: Trainer, number: int | None) -> None:
        super().__init__("the configuration of a scheduler")
        self.scheduler = _AbsentScheduler(trainer, number)


class _AbsentScheduler(Absent):
    """Only its rates can be had on a worker."""

    def __init__(self, trainer: Trainer, number: int | None) -> None:
        super().__init__("self.lr_schedulers()")
        self._trainer, self._number = trainer, number

    def get_last_lr(self) -> list[Any]:
        if self._number is None:
            self._refuse(".get_last_lr")
        return [group["lr"] for group in self._trainer.optimizers[self._number].param_groups]


def _gather(data: Any, group: Any = None, sync_grads: bool = False) -> Any:
    return data

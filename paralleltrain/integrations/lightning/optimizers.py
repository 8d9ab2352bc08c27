"""Reading each form that `configure_optimizers` may return."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

_FORMS = (
    "an optimizer, a list of them, two lists of optimizers and schedulers, a dict with the key "
    "'optimizer', or a list of such dicts"
)


@dataclasses.dataclass(frozen=True)
class SchedulerConfig:
    """With the keys and defaults of Lightning's dict."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def read_optimizers(given: Any, is_automatic: bool) -> tuple[list[Any], list[SchedulerConfig]]:
    optimizers, schedulers = _unpack(given)
    if not optimizers or not all(map(_is_optimizer, optimizers)):
        raise ValueError(f"configure_optimizers must return {_FORMS}, but returned {given!r}.")
    if is_automatic and len(optimizers) > 1:
        raise ValueError(
            "configure_optimizers returns several optimizers, which needs manual optimization. "
            "Set self.automatic_optimization = False, and step them in training_step."
        )
    return optimizers, [_config_of(*each, is_automatic) for each in schedulers]


def _unpack(given: Any) -> tuple[list[Any], list[tuple[Any, str | None]]]:
    """The optimizers, and the schedulers, each with the monitor that stands beside it."""
    parts = list(given) if isinstance(given, list | tuple) else [given]
    if len(parts) == 2 and isinstance(parts[0], list):
        schedulers = parts[1] if isinstance(parts[1], list) else [parts[1]]
        return parts[0], [(each, None) for each in schedulers]
    if not all(isinstance(each, Mapping) for each in parts):
        return parts, []
    for each in parts:
        _check_keys(each, {"optimizer", "lr_scheduler", "monitor"}, "optimizer")
    scheduled = [each for each in parts if "lr_scheduler" in each]
    return (
        [each["optimizer"] for each in parts],
        [(each["lr_scheduler"], each.get("monitor")) for each in scheduled],
    )


def _config_of(given: Any, monitor: str | None, is_automatic: bool) -> SchedulerConfig:
    fields = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(fields, {each.name for each in dataclasses.fields(SchedulerConfig)}, "scheduler")
    is_plateau = isinstance(fields["scheduler"], ReduceLROnPlateau)
    config = SchedulerConfig(**{"reduce_on_plateau": is_plateau, "monitor": monitor, **fields})
    name = type(config.scheduler).__name__
    if not all(hasattr(config.scheduler, each) for each in ("state_dict", "load_state_dict")):
        raise ValueError(
            f"configure_optimizers returns a {name} as a scheduler, but that has no state_dict "
            "and load_state_dict."
        )
    if not is_automatic:  # The module steps them itself.
        return config
    if config.interval not in ("step", "epoch"):
        raise ValueError(f"The {name}'s interval is 'step' or 'epoch', not {config.interval!r}.")
    if not isinstance(config.frequency, int) or config.frequency < 1:
        raise ValueError(f"The {name}'s frequency is at least 1, not {config.frequency!r}.")
    if config.reduce_on_plateau and config.monitor is None:
        raise ValueError(f"The {name} needs a 'monitor': the name of a value that you log.")
    return config


def _check_keys(given: Mapping[str, Any], known: set[str], needed: str) -> None:
    if unknown := given.keys() - known:
        raise ValueError(
            f"configure_optimizers returns a dict with the unknown keys {sorted(unknown)} beside "
            f"its {needed}. Use only {sorted(known)} there."
        )
    if needed not in given:
        raise ValueError(f"configure_optimizers returns a dict that lacks the key {needed!r}.")


def _is_optimizer(value: Any) -> bool:
    return hasattr(value, "param_groups") and hasattr(value, "step")

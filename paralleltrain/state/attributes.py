"""Plain values on the model: attributes, training modes, and which parameters are frozen."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from paralleltrain.compat.huggingface import HOOKS_INSTALLED
from paralleltrain.job.job import Job
from paralleltrain.state.model_state import plain_attributes
from paralleltrain.state.values import same_value

logger = logging.getLogger("paralleltrain")

_MOST_NAMED = 5


class ModuleAttributes:
    """A checkpoint restores those that the run has changed, in a step or a listener.

    The others are settings, such as a device's name, and stay as the user has built them.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._first: dict[str, Any] | None = None

    def begin_fit(self) -> None:
        if self._first is None:
            self._first = self._values()

    def state_dict(self) -> dict[str, Any]:
        values = self._values()
        return {"values": values, "changed": self._changed(values)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        owners, values = self._owners(), self._values()
        changed, kept = {*state["changed"], *self._changed(values)}, []
        for name, saved in state["values"].items():
            path, _, attribute = name.rpartition(".")
            if (
                path not in owners
                or attribute == HOOKS_INSTALLED
                or same_value(values.get(name), saved)
            ):
                continue
            if name in changed:
                setattr(owners[path], attribute, saved)
            elif name in values and attribute != "training":
                kept.append(f"{name} was {saved!r}, and is now {values[name]!r}")
        if kept:
            named = "; ".join(kept[:_MOST_NAMED])
            logger.warning(
                "The model is built otherwise than in the checkpoint, and stays so: %s.", named
            )

    def _changed(self, values: Mapping[str, Any]) -> list[str]:
        first = self._first or {}
        return [name for name, value in values.items() if not same_value(first.get(name), value)]

    def _owners(self) -> dict[str, Any]:
        return {
            path: owner
            for prefix, root in self._job.named_roots().items()
            for path, owner in (*root.named_modules(prefix=prefix), *root.named_parameters(prefix))
        }

    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for path, owner in self._owners().items():
            own = (
                plain_attributes(owner)
                if isinstance(owner, nn.Module)
                else {"requires_grad": owner.requires_grad}
            )
            values |= {f"{path}.{n}": v for n, v in own.items()}
        return values

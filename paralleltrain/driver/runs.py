"""A wrapper's run: all that lasts from one fit to the next, and that a checkpoint holds."""

import collections
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paralleltrain.checkpoint import checkpoint, weights
from paralleltrain.checkpoint.tables import tables_to_save, without_tables
from paralleltrain.config.optimizers import Scheduling
from paralleltrain.driver.driver import Driver
from paralleltrain.errors import CheckpointError
from paralleltrain.input.cursor import Cursor
from paralleltrain.job.job import Job
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.results import Record
from paralleltrain.serialization import tree
from paralleltrain.state.attributes import ModuleAttributes

logger = logging.getLogger("paralleltrain")


@dataclass
class Run:
    job: Job
    optimizer: Any
    scheduling: Scheduling
    driver: Driver
    attributes: ModuleAttributes
    record: Record = field(default_factory=Record)
    #: For each directory, the last checkpoint that this run wrote or resumed from.
    newest_own: dict[Path, int] = field(default_factory=dict)

    def capture(
        self, data: Any, cursor: Cursor | None, seed: int, listeners: Sequence[Any]
    ) -> checkpoint.Packed:
        schedulers = self.scheduling.schedulers
        state = {
            "record": self.record.state_dict(),
            "seed": seed,
            "traits": self.attributes.state_dict(),
            "scheduler types": self._scheduler_types(),
            "schedulers": [tree.without_objects(each.state_dict()) for each in schedulers],
            "listeners": _states_of(listeners),
            **self.driver.capture(data, cursor),
        }
        try:
            tables = tables_to_save(self.job, optimizers_in(self.optimizer))
            return checkpoint.pack(without_tables(self.job, "model"), state, tables)
        except tree.NotStorableError as error:
            raise CheckpointError(f"No checkpoint can be taken: {error}") from None

    def restore(self, data: Any, saved: checkpoint.Checkpoint, listeners: Sequence[Any]) -> None:
        state = saved.state
        found = self.driver.differences(saved)
        if (was := state["scheduler types"]) != (now := self._scheduler_types()):
            found.append(f"the scheduler was {was}, and is now {now}")
        weights.refuse(saved.path, found)
        own = _stateful(listeners)
        for name, listener_state in state["listeners"].items():
            if name in own:
                own[name].load_state_dict(listener_state)
            else:
                logger.warning(
                    "The checkpoint has state for the listener %s, which this fit lacks.", name
                )
        for scheduler, each in zip(self.scheduling.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(completed(each, scheduler.state_dict()))
        self.attributes.load_state_dict(state["traits"])
        self.record.load_state_dict(state["record"])
        built = self._starting_rates()
        self.driver.restore(data, saved)
        if (rates := self._starting_rates()) != built and not self.scheduling.moves_rates_freely:
            logger.warning(
                "The checkpoint's learning rate, %s, replaces your %s. To change it, do so in a "
                "listener's on_fit_start.",
                rates,
                built,
            )

    def _starting_rates(self) -> str:
        groups = (group for each in optimizers_in(self.optimizer) for group in each.param_groups)
        rates = (group.get("initial_lr", group.get("lr")) for group in groups)
        return ", ".join(f"{float(each):g}" for each in rates if each is not None)

    def _scheduler_types(self) -> str:
        return " and ".join(type(each).__name__ for each in self.scheduling.schedulers) or "none"


def check_storable(listeners: Sequence[Any]) -> None:
    """Before training, so that the first checkpoint is not the first to find out."""
    tree.flatten(_states_of(listeners), {}, "listeners")


def _states_of(listeners: Sequence[Any]) -> dict[str, Any]:
    return {name: each.state_dict() for name, each in _stateful(listeners).items()}


def _stateful(listeners: Sequence[Any]) -> dict[str, Any]:
    """The listeners that are checkpointed, by their class's name and their number within it."""
    found, seen = {}, collections.Counter[str]()
    for listener in listeners:
        if all(callable(getattr(listener, n, None)) for n in ("state_dict", "load_state_dict")):
            name = type(listener).__name__
            seen[name] += 1
            found[name if seen[name] == 1 else f"{name} {seen[name]}"] = listener
    return found


def completed(saved: Any, live: Any) -> Any:
    """What was stored, with the live scheduler's values for what could not be."""
    if type(saved) is dict and type(live) is dict:
        return live | {key: completed(value, live.get(key)) for key, value in saved.items()}
    if type(saved) is list and type(live) is list and len(saved) == len(live):
        return list(map(completed, saved, live))
    return saved

"""What fits have changed of those places, for checkpoints."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from paralleltrain.input.batches import to_device
from paralleltrain.job.job import Job
from paralleltrain.state.model_state import ModelState
from paralleltrain.state.reachable.places import Generator, OtherOptimizer, Place
from paralleltrain.state.reachable.walk import storable_places_in


class ReachableState:
    """Numbers, tensors, containers of them, and random generators, wherever the job finds them.

    A place is named by the path that leads to it, which a resumed script has too. What only the
    script changes, between fits, is left to the script.
    """

    def __init__(self) -> None:
        self._places: dict[str, Place] = {}
        #: By place, the names of its parts that a fit has changed.
        self._changed: dict[str, set[str]] = {}

    def begin_fit(self, job: Job, state: ModelState, listeners: Iterable[Any]) -> None:
        counts: collections.Counter[str] = collections.Counter()
        self._places = {}
        for each in storable_places_in(job, state, listeners):
            name = f"{type(each).__name__.lower()} {each.label}"
            counts[name] += 1
            self._places[f"{name} {counts[name]}"] = each

    def state_dict(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name, place in self._places.items():
            if place.has_changed(thorough=True):
                self._changed.setdefault(name, set()).update(place.changed_parts())
            if parts := self._changed.get(name):
                found[name] = place.state_dict(sorted(parts))
        return found

    def load_state_dict(self, saved: Mapping[str, Mapping[str, Any]], device: torch.device) -> None:
        for name in (name for name in saved if name in self._places):
            place = self._places[name]
            is_placed = isinstance(place, Generator | OtherOptimizer)  # They know where it belongs.
            place.load_state_dict(saved[name] if is_placed else to_device(saved[name], device))
            self._changed.setdefault(name, set()).update(saved[name])

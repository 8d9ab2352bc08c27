"""What a run has changed of those places, for checkpoints."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from paralleltrain.state.reachable.places import MISSING, Place


class ReachableState:
    """Numbers, tensors, containers of them, and random generators, wherever the job finds them.

    A place is named by the path that led to it before the run, which a resumed script has too.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        counts: collections.Counter[str] = collections.Counter()
        self._places: dict[str, Place] = {}
        for each in places:
            name = f"{type(each).__name__.lower()} {each.path}"
            counts[name] += 1
            self._places[f"{name} {counts[name]}"] = each

    def state_dict(self) -> dict[str, Any]:
        changed = {n: each.state() for n, each in self._places.items() if each.has_changed(True)}
        return {name: state for name, state in changed.items() if state is not MISSING}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name, state in saved.items():
            if name in self._places:
                self._places[name].restore(state)

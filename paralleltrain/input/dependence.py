"""Data that depends on the run: it uses the model, or reads what a step or a listener changes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import nn

from paralleltrain.input.references import References, Snapshot, has_weights, identity, part_names

#: For so many rounds, what both the step and the data can reach is watched after each.
_WATCHED_ROUNDS = 2


class Dependence:
    """What the data shares with the run, and what follows from that for reading it.

    Args:
        trained: The model, the loss, the optimizers and the schedulers.
        steps: All that runs in a step.
        waiting: The hooks that are called between rounds, while the workers wait.
        passing: Those that are called while the workers go on.
    """

    def __init__(
        self,
        data: Any,
        trained: Sequence[Any],
        steps: Sequence[Any],
        waiting: Sequence[Any],
        passing: Sequence[Any],
    ) -> None:
        references = References({"data": data})
        #: The path by which the data reaches the model or what trains it, if it does.
        self.path_to_model = _path_to(references, trained)
        self._objects: dict[Hashable, tuple[str, Any]] = {}
        self._variables: dict[Hashable, Any] = {}
        of_step = _references_of(steps)
        self._meets_step, self._is_assigned_by_step = self._meets(references, of_step)
        self._shared_with_step = list(self._objects.values()), list(self._variables.values())
        #: What reading a batch changes for the step to read, as a mixup's ratio, if anything.
        self.written_for_step = _assigned_for(references, of_step)
        self._meets_waiting, _ = self._meets(references, _references_of(waiting))
        #: Whether a listener that does not wait for the weights may change the data.
        self.meets_passing, _ = self._meets(references, _references_of(passing))
        self._rounds = 0
        self._has_changed = False
        self.begin_pass()

    def begin_pass(self) -> None:
        """Workers have the data set as it is by now."""
        self._snapshot = Snapshot(self._objects.values(), self._variables.values())

    def look(self) -> None:
        """Before each segment."""
        self._rounds += 1
        if not self._has_changed and (self._meets_step or self._meets_listener):
            is_unsure = self._meets_listener and not self._snapshot.is_complete
            self._has_changed = is_unsure or any(self._snapshot.changes())

    def watch(self) -> Snapshot | None:
        """All that the run may change for the data, as it is now; None if that cannot be told."""
        snapshot = Snapshot(self._objects.values(), self._variables.values())
        return snapshot if snapshot.is_complete and self.path_to_model is None else None

    def written_by(self, read: Callable[[], None]) -> str | None:
        """What this reading of the data changes of all that the step can reach."""
        before = Snapshot(*self._shared_with_step)
        read()
        path = next((path for path, _ in before.changes()), None)
        self.written_for_step = self.written_for_step or path
        return path

    @property
    def is_watched(self) -> bool:
        """Whether the data and the step may change something that both can reach."""
        is_early = self._has_changed or self._rounds <= _WATCHED_ROUNDS
        is_assigned = self._is_assigned_by_step or self.written_for_step is not None
        return is_assigned or (self._meets_step and is_early)

    @property
    def is_loaded_in_driver(self) -> bool:
        """Whether a copy of the data set would be out of date."""
        return self.path_to_model is not None or self._has_changed or bool(self.written_for_step)

    @property
    def pauses_each_round(self) -> bool:
        """Whether anything that it reads may change where the workers would not wait."""
        return self.path_to_model is not None or self.meets_passing or self.is_watched

    @property
    def allows_reading_ahead(self) -> bool:
        return not (self.pauses_each_round or self._meets_waiting)

    @property
    def _meets_listener(self) -> bool:
        return self._meets_waiting or self.meets_passing

    def _meets(self, data: References, other: References) -> tuple[bool, bool]:
        """Whether they share anything, and whether the other visibly assigns to some of that."""
        objects = data.objects.keys() & other.objects.keys()
        variables = data.variables.keys() & other.assigned
        # A class's attributes are assigned to through the class.
        variables |= {
            key
            for key in data.variables.keys() & other.variables.keys()
            if type(data.variables[key].namespace) is not dict
        }
        self._objects |= {key: data.objects[key] for key in objects}
        self._variables |= {key: data.variables[key] for key in variables}
        names = {data.variables[key].name for key in variables}
        names = names.union(*(part_names(data.objects[key][1]) for key in objects))
        return bool(objects or variables), not names.isdisjoint(other.assigned_names)


def _references_of(code: Sequence[Any]) -> References:
    return References({"code": tuple(code)}, enters_networks=True, skips_ours=True)


def _assigned_for(data: References, step: References) -> str | None:
    """The name of something that the data's code assigns to, and the step's reads."""
    for key in data.assigned & step.variables.keys():
        return data.variables[key].name
    if names := data.assigned_names & step.names:
        for path, each in (data.objects[key] for key in data.objects.keys() & step.objects.keys()):
            for name in names.intersection(part_names(each)):
                return f"{path}.{name}"
    return None


def _path_to(data: References, trained: Sequence[Any]) -> str | None:
    networks = nn.ModuleList(each for each in trained if isinstance(each, nn.Module))
    own: set[Hashable] = {id(each) for each in trained if not isinstance(each, nn.Module)}
    own |= {identity(each) for each in networks.parameters() if each.requires_grad}
    weights = set(map(id, networks.parameters()))
    for key, (path, each) in data.objects.items():
        is_part = has_weights(each) and not weights.isdisjoint(map(id, each.parameters()))
        if key in own or is_part or type(each).__module__ == "paralleltrain.wrapper":
            return path
    return None

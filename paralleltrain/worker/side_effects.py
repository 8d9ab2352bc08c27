"""Noticing what a step changes on a worker, and would not change in the user's process."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from paralleltrain.compat.compiled import eagerly
from paralleltrain.compat.overrides import unpatched
from paralleltrain.errors import NotSplitError
from paralleltrain.input.batches import leaves_of
from paralleltrain.input.positions import batch_checksum
from paralleltrain.input.seeds import derive_seed
from paralleltrain.serialization.user_code import is_users
from paralleltrain.state.model_state import ATTRIBUTE, Key, ModelState
from paralleltrain.state.reachable.layers import Flags
from paralleltrain.state.reachable.places import MISSING, Generator, Namespace, Opaque, Place

# So many of the small values nearest to the job are read whole after every step.
_ALWAYS_READ = 16
_ONLY_FORM = ("__get__", "size", "dim", "__len__", "numel")


class SideEffects:
    """For a job that can go on in the driver, where any change is a reason to do so."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._watch(places)

    def _watch(self, places: Sequence[Place]) -> None:
        small = set([id(each) for each in places if each.is_small][:_ALWAYS_READ])
        self._places = [(each, id(each) in small) for each in places]

    def check(self, thorough: bool) -> None:
        """Large values are read only if `thorough`. A write to a tensor shows in any case."""
        for place, is_read in self._places:
            if place.has_changed(thorough or is_read):
                self._on_change(place)

    def refuse_unsendable(self) -> None:
        for place, _ in self._places:
            if isinstance(place, Opaque) and place.first is None:
                raise NotSplitError(
                    f"The step uses {place.path}, of which each worker would have its own. Use "
                    "that in a listener instead."
                )

    def _on_change(self, place: Place) -> None:
        if isinstance(place, Namespace):
            raise _lost(place.name_of(next(iter(place.changes()))))
        raise _lost(place.path)


class LocalSideEffects(SideEffects):
    """For workers that take steps of their own. Only a change that would be lost is refused.

    A cache is no such change, and nor is a tensor that a layer keeps from its last forward pass.
    """

    def __init__(self, find: Callable[[], list[Place]], state: ModelState, workers: int) -> None:
        super().__init__(find())
        self._find, self._has_new_objects = find, False
        self._modules, self._workers = state.modules, workers
        self._numbers = {id(each): number for number, each in enumerate(state.modules)}
        #: The tensor attributes that steps assign, and those of them that the next step may read.
        self._assigned: set[Key] = set()
        self._doubtful: dict[Key, str] = {}
        self._unread: set[Key] = set()
        self._flags: dict[Key, bool] = {}

    def _watch(self, places: Sequence[Place]) -> None:
        super()._watch([each for each in places if not isinstance(each, Generator)])
        self._generators = [
            (each, batch_checksum(each.first)) for each in places if isinstance(each, Generator)
        ]

    def check(self, thorough: bool) -> None:
        super().check(thorough)
        if self._has_new_objects:
            self._has_new_objects = False
            self._watch(self._find())

    def take_assigned(self) -> dict[Key, Any]:
        """The tensor attributes and the flags that steps have set, for the user's model."""
        flags, self._flags = self._flags, {}
        return {key: self._value(key) for key in self._assigned} | flags

    @contextlib.contextmanager
    def around_step(self, seed: int, part: int) -> Iterator[None]:
        doubting = self._refusing_carried_state() if self._doubtful else contextlib.nullcontext()
        with self.seeded(seed, part), doubting:
            yield

    @contextlib.contextmanager
    def seeded(self, seed: int, part: int | str) -> Iterator[None]:
        """The job's own generators are seeded for each step, as the global ones are."""
        for number, (generator, own) in enumerate(self._generators):
            generator.seed(derive_seed(seed, "generator", part, number, own))
        yield
        for generator, _ in self._generators:
            generator.restore(generator.first)

    @contextlib.contextmanager
    def _refusing_carried_state(self) -> Iterator[None]:
        doubtful, self._doubtful = self._doubtful, {}
        before = {key: self._value(key) for key in doubtful}
        with eagerly(), _Reads() as reads:
            yield
        for key in (key for key, value in before.items() if self._value(key) is not value):
            if not reads.ids.isdisjoint(map(id, _tensors_in(before[key]))):
                raise _lost(doubtful[key])
            self._unread.add(key)

    def _value(self, key: Key) -> Any:
        return vars(self._modules[key[1]]).get(key[2])

    def _on_change(self, place: Place) -> None:
        if isinstance(place, Flags):
            self._flags |= place.changes()
            return place.accept()
        if place.was_moved():
            self._has_new_objects = True
            return None
        if not isinstance(place, Namespace):
            raise _lost(place.path)
        number = self._numbers.get(id(place.value))
        for name, value in place.changes().items():
            before = place.before.get(name, MISSING)
            if number is not None and (_are_tensors(value) or _are_tensors(before)):
                self._assigned.add(key := (ATTRIBUTE, number, name))
                if not all(each.is_cpu for each in _tensors_in(value)):
                    place.unread.add(name)
                if key not in self._unread and self._workers > 1:
                    self._doubtful[key] = place.name_of(name)
            elif before is MISSING or before is None:  # Each worker makes it on first use.
                self._has_new_objects = True
            elif name != "training" and not (name.startswith("_") and _is_librarys(place.value)):
                raise _lost(place.name_of(name))
        return place.accept()


class _Reads(TorchFunctionMode):
    """Notes the tensors whose values torch's functions are given."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        result = unpatched(function)(*args, **kwargs or {})
        if name not in _ONLY_FORM or isinstance(result, torch.Tensor):
            self.ids.update(map(id, leaves_of([args, kwargs])))
        return result


def _is_librarys(owner: Any) -> bool:
    return type(owner).__module__ != "builtins" and not is_users(type(owner).__module__)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for each in leaves_of(value) if isinstance(each, torch.Tensor)]


def _are_tensors(value: Any) -> bool:
    return bool(tensors := _tensors_in(value)) and len(tensors) == len(list(leaves_of(value)))


def _lost(name: str) -> NotSplitError:
    return NotSplitError(
        f"The step changes {name}. Workers can keep only parameters, dense buffers and numbers on "
        "the model in step. Keep it in one of those, return it from forward, change it in a "
        "listener or, if it is a scheduler, give it to the Builder's scheduler(). A hidden state "
        "that goes from batch to batch needs one process in any form.",
        NotSplitError.CHANGED_STATE,
    )

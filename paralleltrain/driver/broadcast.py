"""What rank 0 tells the others after a call: its result or failure, and the trained state."""

import builtins
import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from paralleltrain import errors
from paralleltrain.checkpoint import weights
from paralleltrain.config.optimizers import Scheduling
from paralleltrain.driver.runs import completed
from paralleltrain.errors import ParallelTrainError, WorkerError
from paralleltrain.job.job import Job
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.serialization import tree, wire
from paralleltrain.state.attributes import ModuleAttributes

_SAME_CALLS = "Every rank must build the same objects, and make the same calls in the same order."


@dataclass(frozen=True)
class Call:
    #: With what tells it from another call of the same method.
    name: str
    #: Among this wrapper's calls, from 1.
    number: int
    trains: bool


@dataclass(frozen=True)
class Objects:
    """The driver's own, on one rank."""

    job: Job
    optimizer: Any
    scheduling: Scheduling
    attributes: ModuleAttributes

    def capture(self) -> dict[str, Any]:
        state = {
            "modules": [dict(each.state_dict()) for each in self.job.modules()],
            "steppers": [each.state_dict() for each in self._steppers()],
            "kinds": self._kinds(),
            "traits": self.attributes.state_dict(),
        }
        tensors: dict[str, torch.Tensor] = {}
        return {"tree": tree.flatten(tree.without_objects(state), tensors), "tensors": tensors}

    def restore(self, captured: Mapping[str, Any]) -> None:
        state = tree.rebuild(captured["tree"], captured["tensors"])
        modules = list(zip(self.job.modules(), state["modules"], strict=False))
        found = [text for module, saved in modules for text in weights.differences(saved, module)]
        if state["kinds"] != self._kinds():
            found.append(f"it has {state['kinds']}, and this rank {self._kinds()}")
        if found:
            raise ParallelTrainError(
                f"What rank 0 has trained does not fit this rank: {found[0]}. {_SAME_CALLS}"
            )
        for module, saved in modules:
            weights.load_into(module, saved)
        self.attributes.begin_fit()
        self.attributes.load_state_dict(state["traits"])
        for each, saved in zip(self._steppers(), state["steppers"], strict=True):
            live = each.state_dict()
            if isinstance(each, torch.optim.Optimizer):
                live["state"] = {}
            each.load_state_dict(completed(saved, live))

    def _steppers(self) -> list[Any]:
        return [*optimizers_in(self.optimizer), *self.scheduling.schedulers]

    def _kinds(self) -> str:
        return ", ".join(type(each).__name__ for each in (*self.job.modules(), *self._steppers()))


def call_name(method: str, data: Any, **limits: float) -> str:
    given = [f"{name}={value}" for name, value in limits.items() if value != math.inf]
    with contextlib.suppress(TypeError, NotImplementedError):
        given.insert(0, f"{len(data)} batches")
    return f"{method}({', '.join(given)})"


def spread(
    action: Callable[[], Any], call: Call, objects: Objects, announce: Callable[[bytes], None]
) -> Any:
    """On rank 0: do `action`, and tell the others how that went."""
    try:
        result = action()
    except Exception as error:
        # The others learn that something is wrong anyway, when this wrapper closes.
        with contextlib.suppress(ParallelTrainError):
            announce(_write(call, objects, None, error))
        raise
    announce(_write(call, objects, result, None))
    return result


def _write(call: Call, objects: Objects, result: Any, failure: Exception | None) -> bytes:
    heading = {"name": call.name, "number": call.number}
    try:
        state = objects.capture() if call.trains else None
        described = None if failure is None else _describe(failure)
        return wire.encode({**heading, "result": result, "failure": described, "state": state})
    except (TypeError, ValueError, OverflowError) as error:
        unsent = ParallelTrainError(f"Rank 0 cannot pass on what {call.name} gave it. {error}")
        return wire.encode({**heading, "failure": _describe(failure or unsent), "state": None})


def read(payload: bytes, call: Call, objects: Objects) -> Any:
    """Load the state into `objects`, then return the result or raise the failure."""
    news = wire.decode(payload)
    if (news["name"], news["number"]) != (call.name, call.number):
        raise ParallelTrainError(
            f"This rank has called {call.name} (its call {call.number}), but rank 0 "
            f"{news['name']} (its call {news['number']}). {_SAME_CALLS} Remove any `if rank == 0:` "
            "around one, and give each rank the whole data: the wrapper shares it out."
        )
    if news["state"] is not None:
        objects.restore(news["state"])
    if news["failure"] is not None:
        raise _rebuild(**news["failure"])
    return news["result"]


def _describe(error: Exception) -> dict[str, Any]:
    kinds = [each.__name__ for each in type(error).__mro__ if _known(each.__name__) is each]
    if isinstance(error, WorkerError):
        return {"kinds": kinds, "arguments": [error.args[0], error.rank, error.traceback]}
    name = "" if kinds[0] == type(error).__name__ else f"{type(error).__name__}: "
    return {"kinds": kinds, "arguments": [f"On rank 0: {name}{error}"]}


def _rebuild(kinds: list[str], arguments: list[Any]) -> Exception:
    """As the nearest class of ours or Python's, so that an `except` acts alike on every rank."""
    for kind in filter(None, map(_known, kinds)):
        with contextlib.suppress(TypeError):  # Some, such as UnicodeError's, take more.
            return kind(*arguments)
    return ParallelTrainError(*arguments)


def _known(name: str) -> type[Exception] | None:
    kind = vars(errors).get(name) or vars(builtins).get(name)
    return kind if isinstance(kind, type) and issubclass(kind, Exception) else None

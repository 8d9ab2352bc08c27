"""What rank 0 tells the others after a call: its result or failure, and the trained state."""

import builtins
import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from paralleltrain import errors
from paralleltrain.checkpoint import train_state
from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.errors import ParallelTrainError, WorkerError
from paralleltrain.serialization import tree, wire
from paralleltrain.state.train_state import TrainState

_SAME_CALLS = "Every rank must build the same objects, and make the same calls in the same order."


@dataclass(frozen=True)
class Call:
    #: With what tells it from another call of the same method.
    name: str
    #: Among this wrapper's calls, from 1.
    number: int
    trains: bool


def call_name(method: str, data: Any, **limits: float) -> str:
    given = [f"{name}={value}" for name, value in limits.items() if value != math.inf]
    with contextlib.suppress(TypeError, NotImplementedError):
        given.insert(0, f"{len(data)} batches")
    return f"{method}({', '.join(given)})"


def run_and_send(
    action: Callable[[], Any], call: Call, state: TrainState, announce: Callable[[bytes], None]
) -> Any:
    """On rank 0: do `action`, and tell the others how that went."""
    try:
        result = action()
    except Exception as error:
        # The others learn that something is wrong anyway, when this wrapper closes.
        with contextlib.suppress(ParallelTrainError):
            announce(_write(call, state, None, error))
        raise
    announce(_write(call, state, result, None))
    return result


def _write(call: Call, state: TrainState, result: Any, failure: Exception | None) -> bytes:
    heading = {"name": call.name, "number": call.number}
    try:
        trained = _capture(state) if call.trains else None
        described = None if failure is None else _describe(failure)
        return wire.encode({**heading, "result": result, "failure": described, "state": trained})
    except (TypeError, ValueError, OverflowError) as error:
        unsent = ParallelTrainError(f"Rank 0 cannot pass on what {call.name} gave it. {error}")
        return wire.encode({**heading, "failure": _describe(failure or unsent), "state": None})


def receive(payload: bytes, call: Call, state: TrainState) -> Any:
    """Load what was trained into `state`, and return the result or raise the failure."""
    outcome = wire.decode(payload)
    if (outcome["name"], outcome["number"]) != (call.name, call.number):
        raise ParallelTrainError(
            f"This rank has called {call.name} (its call {call.number}), but rank 0 "
            f"{outcome['name']} (its call {outcome['number']}). {_SAME_CALLS} Remove any "
            "`if rank == 0:` around one, and give each rank the whole data: the wrapper shares it "
            "out."
        )
    if outcome["state"] is not None:
        _restore(state, outcome["state"])
    if outcome["failure"] is not None:
        raise _rebuild(**outcome["failure"])
    return outcome["result"]


def _capture(state: TrainState) -> dict[str, Any]:
    """The part of a checkpoint that is about the user's objects."""
    objects = train_state.capture_objects(_with_plain_tables(state))
    both = tree.without_objects([dict(state.job.model.state_dict()), objects])
    tensors: dict[str, torch.Tensor] = {}
    return {"tree": tree.flatten(both, tensors), "tensors": tensors}


def _restore(state: TrainState, captured: Mapping[str, Any]) -> None:
    model, objects = tree.rebuild(captured["tree"], captured["tensors"])
    state, saved = _with_plain_tables(state), Checkpoint(Path(), model, objects, tables=[])
    if found := train_state.differences(state, saved):
        raise ParallelTrainError(
            f"What rank 0 has trained does not fit this rank: {found[0]}. {_SAME_CALLS}"
        )
    state.attributes.begin_fit()
    train_state.restore_objects(state, saved)


def _with_plain_tables(state: TrainState) -> TrainState:
    """A view of the same objects, in which placed tables are weights like any other."""
    job, strategy = replace(state.job, table_placement=None), state.per_worker.strategy
    view = TrainState(job, state.optimizer, state.schedulers, 1, strategy)
    view.attributes, view.ema_model = state.attributes, state.ema_model
    return view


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

"""A `TrainState`, to and from what a checkpoint holds. The names in quotes are the format's."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from paralleltrain.checkpoint import checkpoint, groups, schedulers, weights
from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.checkpoint.histories import Histories
from paralleltrain.checkpoint.naming import Names
from paralleltrain.checkpoint.tables import load_tables, tables_to_save, with_forms, without_tables
from paralleltrain.compat.modules import is_persistent
from paralleltrain.errors import CheckpointError
from paralleltrain.input.cursor import Cursor
from paralleltrain.job.job import Job
from paralleltrain.optim import views
from paralleltrain.optim.groups import parameters_in
from paralleltrain.serialization import tree
from paralleltrain.state.frozen import is_frozen
from paralleltrain.state.hyperparameters import read_settings, write_settings
from paralleltrain.state.model_state import (
    BUFFER,
    IRREGULAR,
    LOCAL,
    OPTIMIZER,
    PARAMETER,
    SCALER,
    STRATEGY,
    Key,
    ModelState,
    only,
)
from paralleltrain.state.per_worker import OpenRound
from paralleltrain.state.strategy_state import STATELESS, SYNCHRONOUS
from paralleltrain.state.train_state import TrainState
from paralleltrain.state.values import same_value

logger = logging.getLogger("paralleltrain")

# The second goes on from the residuals of the first, which is the default in stored runs of 0.1.0.
_RULE_AND_SUCCESSOR = "TopKAccumulator", "DecayingTopKAccumulator (keeping velocity, residual)"


def pack(
    state: TrainState,
    data: Any,
    cursor: Cursor | None,
    extras: Mapping[str, Any],
    histories: Histories,
) -> checkpoint.Packed:
    """All of it, with the position of `cursor`, or else in `data`. The workers must be idle."""
    # The model's file gets the weights to be used, which an optimizer may not be training at.
    with views.evaluating(state.optimizers) as kept:
        trained = [[state.optimizers.index(each), own] for each, own in kept.items()]
        extras = {**extras, "training weights": trained} if kept else extras
        return _pack(state, data, cursor, extras, histories)


def _pack(
    state: TrainState,
    data: Any,
    cursor: Cursor | None,
    extras: Mapping[str, Any],
    histories: Histories,
) -> checkpoint.Packed:
    stored = capture_objects(state)
    names, workers = Names(state.job, state.model_state), state.per_worker.get()
    workers[0] = only(workers[0], STRATEGY)  # The user's objects hold the rest.
    stored["training"] |= {
        "workers": [names.of(each) for each in workers],
        "private optimizers": state.per_worker.has_optimizers,
        "open round": [_name_open_round(each, names) for each in state.open_rounds or ()],
        "batches": state.counters.all_batches,
        "needs flush": state.needs_flush,
        "step cost": state.step_cost,
        "reachable": state.reachable.state_dict(),
        "earlier groups": [each for each in state.earlier_groups if each != names.groups],
    }
    position = _position(state, data, cursor)
    stored |= {"record": state.counters.state_dict(), "data": position, **extras}
    try:
        tables = tables_to_save(state.job, state.optimizers)
        model, frozen = without_tables(state.job, "model"), _frozen_names(state, stored)
        return checkpoint.pack(model, stored, tables, frozen, histories)
    except tree.NotStorableError as error:
        raise CheckpointError(f"No checkpoint can be taken: {error}") from None


def note_groups(state: TrainState) -> None:
    """As a fit begins: a run that is built with these parameter groups may resume later ones."""
    state.rebind()
    if (own := Names(state.job, state.model_state).groups) not in state.earlier_groups:
        state.earlier_groups.append(own)


def restore(
    state: TrainState,
    saved: Checkpoint,
    data: Any,
    open_pass: Callable[..., Cursor],
) -> None:
    """Go back to what `pack` returned, which must have no `differences`."""
    training = saved.state["training"]
    if not is_held(state, saved):
        restore_objects(state, saved)
        for number, trained in saved.state.get("training weights", ()):
            views.go_on_from(state.optimizers[number], trained)
        state.reachable.load_state_dict(training.get("reachable", {}), state.job.device)
    elif training["open round"] and not _has_saved_weights(state, saved):
        training = training | {"open round": []}
    state.counters.load_state_dict(saved.state["record"])
    names = Names(state.job, state.model_state)
    earlier = training.get("earlier groups", ())
    state.earlier_groups += [each for each in earlier if each not in state.earlier_groups]
    state.step_cost, name = training.get("step cost"), state.per_worker.strategy.name
    if name == SYNCHRONOUS or (name in STATELESS and name != training["rule"]):
        # The user's objects hold the replicas' mean, also of a round that was left open.
        training = training | {"workers": [{}], "open round": []}
        training |= {"private optimizers": False, "needs flush": False}
    workers = [names.keyed(each) for each in training["workers"]]
    if training["private optimizers"]:
        workers[0] |= only(names.keyed(training["common"]), OPTIMIZER)
    is_placed_alike = bool(saved.tables) == bool(state.job.placed_tables())
    if not is_placed_alike:
        workers = _with_tables_as_now(workers, state.model_state)
    state.per_worker.set(workers, training["private optimizers"])
    state.needs_flush = training["needs flush"]
    if training["open round"] and is_placed_alike and not state.per_worker.is_regrouped:
        state.reopen([_key_open_round(each, names) for each in training["open round"]])
    _restore_position(state, saved.state["data"], data, open_pass)


def is_held(state: TrainState, saved: Checkpoint) -> bool:
    """Whether the last fit ended with it, so that only the user can have changed anything since."""
    is_own = state.ended_saved and saved.path.parent in state.last_checkpoints
    return is_own and saved.state["training"]["batches"] == state.counters.all_batches


def _has_saved_weights(state: TrainState, saved: Checkpoint) -> bool:
    with views.evaluating(state.optimizers):
        own = state.job.model.state_dict()
        return all(same_value(own.get(name), each) for name, each in saved.model.items())


def capture_objects(state: TrainState) -> dict[str, Any]:
    """The user's objects, but for the model's weights and placed tables. Nothing is copied."""
    state.rebind()
    job, model_state = state.job, state.model_state
    names = Names(job, model_state)
    common = _beyond_weights(job, model_state)
    local = tree.without_objects(only(model_state.local_state(), SCALER, IRREGULAR))
    settings = tree.without_objects(read_settings(state.optimizers))
    return {
        "traits": state.attributes.state_dict(),
        "scheduler types": _scheduler_types(state),
        "schedulers": list(map(schedulers.state_of, state.schedulers)),
        "scheduler functions": groups.function_sources(state.schedulers),
        "training": {
            **_set_up(state, names),
            "loss": [without_tables(job, "loss") for _ in _losses(job)],
            "hyperparameters": [[*key, value] for key, value in settings.items()],
            "common": names.of(common | local),
        },
    }


def differences(state: TrainState, saved: Checkpoint) -> list[str]:
    """Why it cannot be restored, if it cannot."""
    state.rebind()
    job, training = state.job, saved.state["training"]
    found = weights.differences(with_forms(saved.model, saved.tables, "model"), job.model)
    losses, of_loss = _losses(job), with_forms(_loss_of(training), saved.tables, "loss")
    for loss in losses:
        found += [f"in the loss, {text}" for text in weights.differences(of_loss, loss)]
    if of_loss and not losses:
        found.append("the loss had weights, and now has none")
    now = _set_up(state, names := Names(job, state.model_state))
    is_stateless = training["rule"] in STATELESS and now["rule"] in STATELESS
    is_followed = (training["rule"], now["rule"]) == _RULE_AND_SUCCESSOR
    for name in ("optimizers",) if is_stateless or is_followed else ("optimizers", "rule"):
        if training[name] != now[name]:
            found.append(f"the {name.rstrip('s')} was {training[name]}, and is now {now[name]}")
    earlier = training.get("earlier groups")
    if not found and (text := groups.difference(training["groups"], earlier, names)):
        found.append(text)
    if (types := saved.state["scheduler types"]) != _scheduler_types(state):
        found.append(f"the scheduler was {types}, and is now {_scheduler_types(state)}")
    elif text := groups.function_difference(saved.state, state.schedulers):
        found.append(text)
    return found


def restore_objects(state: TrainState, saved: Checkpoint) -> None:
    job, training = state.job, saved.state["training"]
    if (names := Names(job, state.model_state)).groups != training["groups"]:
        groups.restore(state.optimizers, training["groups"], names)
        state.rebind()
    model_state = state.model_state
    groups.restore_functions(saved.state, state.schedulers)
    for scheduler, each in zip(state.schedulers, saved.state["schedulers"], strict=True):
        schedulers.restore(scheduler, each)
    state.attributes.load_state_dict(saved.state["traits"])
    weights.load_into(job.model, saved.model)
    for loss in _losses(job):
        weights.load_into(loss, _loss_of(training))
    row_states = load_tables(job, state.optimizers, saved.tables)
    write_settings(state.optimizers, {tuple(key): v for *key, v in training["hyperparameters"]})
    for optimizer in model_state.stateful_optimizers:
        optimizer.state.clear()
    common, current = Names(job, model_state).keyed(training["common"]), model_state.scan()
    for key, value in only(common, PARAMETER, BUFFER, OPTIMIZER).items():
        model_state.write(key, current.get(key), value)
    for optimizer, weight, name, value in row_states:
        optimizer.state[weight][name] = value
    model_state.set_local_state(only(common, *LOCAL))
    state.rebind()
    state.ema_model.is_stale = True
    state.ema_model.refresh()
    if job.ema is None and any(
        n.startswith("ema.") for n in training["common"].get("parameters", ())
    ):
        logger.warning(
            "The checkpoint has a moving average of the weights, which this run's checkpoints will "
            "lack. To keep it, add ema(decay) to the Builder."
        )


def _position(state: TrainState, data: Any, cursor: Cursor | None) -> dict[str, Any]:
    return {
        "passes begun": state.passes_begun,
        "tasks begun": state.tasks_begun,
        **state.passes.stored(data, cursor),
    }


def _restore_position(
    state: TrainState,
    saved: Mapping[str, Any],
    data: Any,
    open_pass: Callable[..., Cursor],
) -> None:
    state.passes_begun, state.tasks_begun = saved["passes begun"], saved["tasks begun"]
    state.passes.restore(saved, data, open_pass)


def _with_tables_as_now(
    states: Sequence[dict[Key, Any]], state: ModelState
) -> list[dict[Key, Any]]:
    """Workers have their own state for the rows of replicated tables, but not of placed ones."""
    replicated = state.scan()
    placed = state.scan(with_placed=True).keys() - replicated.keys()
    added = {k: v for k, v in replicated.items() if k[0] == OPTIMIZER and k not in states[0]}
    return [added | {key: v for key, v in own.items() if key not in placed} for own in states]


def _set_up(state: TrainState, names: Names) -> dict[str, Any]:
    strategy = state.per_worker.strategy
    buffers = f" (keeping {', '.join(strategy.buffers)})" if strategy.buffers else ""
    return {
        "optimizers": " and ".join(type(each).__name__ for each in state.optimizers),
        "groups": names.groups,
        "rule": strategy.name + buffers,
    }


def _scheduler_types(state: TrainState) -> str:
    return " and ".join(type(each).__name__ for each in state.schedulers) or "none"


def _beyond_weights(job: Job, state: ModelState) -> dict[Key, Any]:
    """What the `state_dict`s of the model and the loss lack."""
    inside = set(map(id, nn.ModuleList([job.model, *_losses(job)]).modules()))

    def is_beyond(key: Key) -> bool:
        if key[0] == OPTIMIZER or id(module := state.modules[key[1]]) not in inside:
            return True
        return key[0] == BUFFER and not is_persistent(module, key[2])

    return {key: value for key, value in state.scan().items() if is_beyond(key)}


def _losses(job: Job) -> list[nn.Module]:
    return [job.loss] if isinstance(job.loss, nn.Module) else []


def _loss_of(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    return saved["loss"][0] if saved["loss"] else {}


def _frozen_names(state: TrainState, stored: Mapping[str, Any]) -> set[str]:
    """Of the tensors that training is not expected to change, as a checkpoint names them."""
    trained = {id(p) for each in state.optimizers for p in parameters_in(each) if p.requires_grad}
    trained.update(map(id, () if state.job.ema is None else state.job.ema.parameters()))

    def is_kept(value: Any) -> bool:
        if not tree.is_plain_tensor(value) or nn.parameter.is_lazy(value):
            return False
        if isinstance(value, nn.Parameter):
            return id(value) not in trained
        return is_frozen((BUFFER,), value)

    job, common = state.job, stored["training"]["common"]
    places = {f"training/common/{k}/": common.get(k, {}) for k in ("parameters", "buffers")}
    for prefix, root in zip(("", "training/loss/0/"), [job.model, *_losses(job)], strict=False):
        places[prefix] = root.state_dict(keep_vars=True)
    return {at + name for at, found in places.items() for name, v in found.items() if is_kept(v)}


def _name_open_round(own: OpenRound, names: Names) -> dict[str, Any]:
    changed = names.of(dict.fromkeys(own.changed, True))
    return {**own._asdict(), "values": names.of(own.values), "changed": changed}


def _key_open_round(saved: Mapping[str, Any], names: Names) -> OpenRound:
    values, changed = names.keyed(saved["values"]), list(names.keyed(saved["changed"]))
    return OpenRound(saved["steps"], saved["weight"], values, changed)

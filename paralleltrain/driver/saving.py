"""The driver's objects and every slot's own state, to and from what a checkpoint holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from paralleltrain.checkpoint import weights
from paralleltrain.checkpoint.checkpoint import Checkpoint
from paralleltrain.checkpoint.naming import Names
from paralleltrain.checkpoint.tables import load_tables, with_forms, without_tables
from paralleltrain.driver.plan import Plan
from paralleltrain.serialization import tree
from paralleltrain.state.agreed import AgreedState
from paralleltrain.state.hyperparameters import read_settings, write_settings
from paralleltrain.state.model_state import ATTRIBUTE, BUFFER, OPTIMIZER, Key, ModelState
from paralleltrain.state.per_worker import OpenRound


def capture(plan: Plan, agreed: AgreedState) -> dict[str, Any]:
    """All but the model's weights and traits, and placed tables.

    The workers must be idle; tensors are not copied.
    """
    agreed.rebind()
    state, names = agreed.state, Names(plan.job, agreed.state)
    found = state.scan()
    slots, private_optimizers = agreed.slots()
    common = {key: value for key, value in found.items() if _is_beyond_weights(key, agreed)}
    slots[0] = {key: value for key, value in slots[0].items() if key not in common}
    settings = tree.without_objects(read_settings(state.optimizers))
    loose = {key: value for key, value in state.loose().items() if key[0] != ATTRIBUTE}
    return {
        **_set_up(plan, names, agreed),
        "loss": [without_tables(plan.job, "loss") for _ in plan.job.modules()[1:]],
        "hyperparameters": [[*key, value] for key, value in settings.items()],
        "common": names.of(common | tree.without_objects(loose)),
        "workers": [names.of(each) for each in slots],
        "private optimizers": private_optimizers,
        "open round": [_name_open_round(each, names) for each in agreed.unclosed or ()],
        "batches": agreed.batches,
        "needs flush": agreed.needs_flush,
    }


def differences(plan: Plan, agreed: AgreedState, checkpoint: Checkpoint) -> list[str]:
    agreed.rebind()
    saved = checkpoint.state["training"]
    model = with_forms(checkpoint.model, checkpoint.tables, "model")
    of_loss = with_forms(_loss_of(saved), checkpoint.tables, "loss")
    found = weights.differences(model, plan.job.model)
    losses = plan.job.modules()[1:]
    for loss in losses:
        found += [f"in the loss, {text}" for text in weights.differences(of_loss, loss)]
    if of_loss and not losses:
        found.append("the loss had weights, and now has none")
    now = _set_up(plan, Names(plan.job, agreed.state), agreed)
    for name in ("optimizers", "rule"):
        if saved[name] != now[name]:
            found.append(f"the {name.rstrip('s')} was {saved[name]}, and is now {now[name]}")
    if not found and saved["groups"] != now["groups"]:
        found.append(_group_difference(saved["groups"], now["groups"]))
    return found


def restore(plan: Plan, agreed: AgreedState, checkpoint: Checkpoint) -> None:
    """Load what has no `differences`."""
    saved = checkpoint.state["training"]
    weights.load_into(plan.job.model, checkpoint.model)
    for loss in plan.job.modules()[1:]:
        weights.load_into(loss, _loss_of(saved))
    state, names = agreed.state, Names(plan.job, agreed.state)
    row_states = load_tables(plan.job, state.optimizers, checkpoint.tables)
    write_settings(state.optimizers, {tuple(key): v for *key, v in saved["hyperparameters"]})
    common, current = names.keyed(saved["common"]), state.scan()
    for optimizer in state.optimizers:
        optimizer.state.clear()
    for key, value in common.items():
        if key[0] in (BUFFER, OPTIMIZER):
            state.write(key, current.get(key) if key[0] == BUFFER else None, value)
    for optimizer, weight, name, value in row_states:
        optimizer.state[weight][name] = value
    state.set_loose({key: v for key, v in common.items() if key[0] not in (BUFFER, OPTIMIZER)})
    agreed.rebind()
    slots = [names.keyed(each) for each in saved["workers"]]
    if saved["private optimizers"]:
        slots[0] |= {key: value for key, value in common.items() if key[0] == OPTIMIZER}
    is_placed_alike = bool(checkpoint.tables) == bool(plan.job.placed_tables())
    if not is_placed_alike:
        slots = _with_tables_as_now(slots, state)
    agreed.set_slots(slots, saved["private optimizers"], plan.syncing(agreed.workers).rules)
    agreed.batches, agreed.needs_flush = saved["batches"], saved["needs flush"]
    if saved["open round"] and is_placed_alike and not agreed.is_regrouped:
        agreed.reopen([_key_open_round(each, names) for each in saved["open round"]])


def _with_tables_as_now(slots: Sequence[dict[Key, Any]], state: ModelState) -> list[dict[Key, Any]]:
    """Slots have state of their own for the rows of replicated tables, and none for placed ones."""
    replicated = state.scan()
    placed = state.scan(with_placed=True).keys() - replicated.keys()
    added = {k: v for k, v in replicated.items() if k[0] == OPTIMIZER and k not in slots[0]}
    return [added | {key: v for key, v in own.items() if key not in placed} for own in slots]


def _set_up(plan: Plan, names: Names, agreed: AgreedState) -> dict[str, Any]:
    syncing = plan.syncing(agreed.workers)
    rules = syncing.rules
    buffers = f" (keeping {', '.join(rules[0].buffers)})" if rules and rules[0].buffers else ""
    return {
        "optimizers": " and ".join(type(each).__name__ for each in agreed.state.optimizers),
        "groups": names.groups,
        "rule": syncing.name + buffers,
    }


def _is_beyond_weights(key: Key, agreed: AgreedState) -> bool:
    if key[0] == BUFFER:
        return key[2] in agreed.state.modules[key[1]]._non_persistent_buffers_set
    return key[0] == OPTIMIZER


def _loss_of(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    return saved["loss"][0] if saved["loss"] else {}


def _group_difference(saved: Sequence[Any], own: Sequence[Any]) -> str:
    def sizes(optimizers: Sequence[Any]) -> list[int]:
        return [len(group) for groups in optimizers for group in groups]

    if sizes(saved) == sizes(own):
        return "the optimizer's groups hold other parameters, or the same in another order"
    return f"the optimizer's groups held {sizes(saved)} parameters, and now hold {sizes(own)}"


def _name_open_round(own: OpenRound, names: Names) -> dict[str, Any]:
    changed = names.of(dict.fromkeys(own.changed, True))
    return {**own._asdict(), "values": names.of(own.values), "changed": changed}


def _key_open_round(saved: Mapping[str, Any], names: Names) -> OpenRound:
    values, changed = names.keyed(saved["values"]), list(names.keyed(saved["changed"]))
    return OpenRound(saved["steps"], saved["weight"], values, changed)

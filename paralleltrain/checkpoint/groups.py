"""Parameter groups that a run has changed, as when it thaws layers, and its schedulers for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

from paralleltrain.checkpoint.naming import Names

#: For each optimizer and each of its groups, the names of its parameters.
Groups = Sequence[Sequence[Sequence[str]]]


def difference(saved: Groups, earlier: Sequence[Groups] | None, names: Names) -> str | None:
    """None if the optimizers have the saved groups, or had theirs earlier in the saved run.

    Where `earlier` is not known, they may lack the last groups.
    """
    own = names.groups
    if own == saved:
        return None
    lacks_last = all(mine == was[: len(mine)] for mine, was in zip(own, saved, strict=True))
    if lacks_last if earlier is None else own in earlier:
        changed = (
            group
            for mine, was in zip(own, saved, strict=True)
            for at, group in enumerate(was)
            if [group] != mine[at : at + 1]
        )
        if all(name in names.parameters for group in changed for name in group):
            return None
        return "the run gave the optimizer tensors from outside the model; add them before fit"
    if _sizes(saved) == _sizes(own):
        return "the optimizer's groups hold other parameters, or the same in another order"
    return f"the optimizer's groups held {_sizes(saved)} parameters, and now hold {_sizes(own)}"


def restore(optimizers: Sequence[Optimizer], saved: Groups, names: Names) -> None:
    """Give them the saved groups, which must have no `difference`. Their settings are left."""
    for optimizer, own, was in zip(optimizers, names.groups, saved, strict=True):
        groups = optimizer.param_groups
        del groups[len(was) :]
        is_named = any("param_names" in each for each in groups)
        for at, held in enumerate(was):
            if own[at : at + 1] == [held]:
                continue
            parameters = [names.parameters[name] for name in held]
            labels = [name.partition(".")[2] for name in held]
            if at < len(groups):
                groups[at] |= {"params": parameters} | ({"param_names": labels} if is_named else {})
            else:
                labelled = list(zip(labels, parameters, strict=True))
                optimizer.add_param_group({"params": labelled if is_named else parameters})


def function_sources(schedulers: Sequence[Any]) -> list[list[int]]:
    """For each of their lists of functions, as LambdaLR has, where each function is first in it."""
    return [
        [next(at for at, other in enumerate(functions) if other is each) for each in functions]
        for functions in _function_lists(schedulers)
    ]


def function_difference(saved: Mapping[str, Any], schedulers: Sequence[Any]) -> str | None:
    for sources, functions in zip(_sources(saved), _function_lists(schedulers), strict=False):
        if max(sources, default=0) >= len(functions):
            return (
                "the run gave the scheduler a new function for a group, which cannot be stored; "
                "add that group and its function before fit"
            )
    return None


def restore_functions(saved: Mapping[str, Any], schedulers: Sequence[Any]) -> None:
    """Added groups get the functions that they shared with earlier ones."""
    for sources, functions in zip(_sources(saved), _function_lists(schedulers), strict=False):
        functions += [functions[at] for at in sources[len(functions) :]]


def _sources(saved: Mapping[str, Any]) -> Sequence[Sequence[int]]:
    if "scheduler functions" in saved:
        return saved["scheduler functions"]
    # Before version 3, only the number of functions is known.
    return [range(len(each["lr_lambdas"])) for each in saved["schedulers"] if "lr_lambdas" in each]


def _function_lists(schedulers: Sequence[Any]) -> Iterator[list[Any]]:
    for scheduler in schedulers:
        for value in getattr(scheduler, "__dict__", {}).values():
            if isinstance(value, list | tuple) and all(hasattr(v, "optimizer") for v in value):
                yield from _function_lists(value)
            elif type(value) is list and all(map(callable, value)):
                yield value


def _sizes(optimizers: Groups) -> list[int]:
    return [len(group) for groups in optimizers for group in groups]

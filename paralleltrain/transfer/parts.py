"""One side of a cut, as a module that runs the model's own layers."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from paralleltrain.compat.modules import children_of, set_child, share_tensors
from paralleltrain.input.batches import map_leaves


@dataclasses.dataclass(frozen=True)
class _Value:
    """An input or an earlier step's result, by number."""

    number: int


class _Step(NamedTuple):
    kind: str
    target: Any
    args: Any
    kwargs: Any
    #: The values that no later step reads.
    freed: tuple[int, ...]


class Program:
    """Some nodes of a graph as plain data. A pickled GraphModule is traced again on loading."""

    def __init__(
        self, inputs: Sequence[fx.Node | None], nodes: Sequence[fx.Node], output: Any
    ) -> None:
        numbers = {node: number for number, node in enumerate((*inputs, *nodes))}
        last_reader: dict[fx.Node, fx.Node | None] = {
            source: node for node in nodes for source in node.all_input_nodes
        }
        fx.node.map_arg(output, lambda node: last_reader.pop(node, None))

        def numbered(value: Any) -> Any:
            return _map(lambda v: _Value(numbers[v]) if isinstance(v, fx.Node) else v, value)

        def step(node: fx.Node) -> _Step:
            freed = tuple(numbers[n] for n in node.all_input_nodes if last_reader.get(n) is node)
            return _Step(node.op, node.target, numbered(node.args), numbered(node.kwargs), freed)

        self.input_count = len(inputs)
        self.steps = [step(node) for node in nodes]
        self._output = numbered(output)

    def paths(self, kind: str) -> list[str]:
        return [step.target for step in self.steps if step.kind == kind]

    def run(self, root: nn.Module, inputs: Iterable[Any]) -> Any:
        # Copies, as a layer that works in place would spoil them for the next epoch.
        values = [map_leaves(copied, each) for each in inputs]

        def look_up(leaf: Any) -> Any:
            return values[leaf.number] if isinstance(leaf, _Value) else copied(leaf)

        for step in self.steps:
            args, kwargs = _map(look_up, step.args), _map(look_up, step.kwargs)
            if step.kind == "get_attr":
                values.append(find(root, step.target))
            elif step.kind == "call_module":
                values.append(find(root, step.target)(*args, **kwargs))
            elif step.kind == "call_method":
                values.append(getattr(args[0], step.target)(*args[1:], **kwargs))
            else:
                values.append(step.target(*args, **kwargs))
            for number in step.freed:
                values[number] = None
        return _map(look_up, self._output)


class UnfrozenModel(nn.Module):
    """The layers after the cut: the full model's own objects, under the names that they have there.

    There is a program for each mode, as a `forward` that reads `self.training` has two graphs.
    """

    def __init__(
        self, model: nn.Module, training: Program, evaluating: Program, required_features: int
    ) -> None:
        super().__init__()
        self.required_features = required_features
        self._programs = {True: training, False: evaluating}
        layers = {*training.paths("call_module"), *evaluating.paths("call_module")}
        tensors = {*training.paths("get_attr"), *evaluating.paths("get_attr")}
        _share_parts(self, model, layers, tensors)

    def forward(self, *features: Any) -> Any:
        program = self._programs[self.training]
        if not self.required_features <= len(features) <= program.input_count:
            raise TypeError(
                f"The unfrozen model takes {self.required_features} feature(s), not "
                f"{len(features)}. Give it what featurize returns, spreading a tuple: "
                "unfrozen(*features)."
            )
        return program.run(self, [*features, *[None] * (program.input_count - len(features))])


def find(root: nn.Module, path: str) -> Any:
    """The layer, parameter or buffer at `path`; None if there is none."""
    found: Any = root
    for name in path.split("."):
        found = getattr(found, name, None)
    return found


def copied(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def _share_parts(
    holder: nn.Module, original: nn.Module, layers: set[str], tensors: set[str]
) -> None:
    """Give `holder` the layers and tensors of `original` that are at these paths below it."""
    holder.training = original.training
    share_tensors(holder, original, tensors)
    for name, child in children_of(original).items():
        below = [
            {path.removeprefix(f"{name}.") for path in paths if path.startswith(f"{name}.")}
            for paths in (layers, tensors)
        ]
        if name in layers:
            set_child(holder, name, child)
        elif any(below):
            set_child(holder, name, inner := nn.Module())
            _share_parts(inner, child, *below)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    """Over the containers of a node's arguments, turning fx's own into Python's."""
    if isinstance(value, slice):
        return slice(*_map(function, (value.start, value.stop, value.step)))
    if isinstance(value, dict):
        return {key: _map(function, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_map(function, part) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    return function(value)

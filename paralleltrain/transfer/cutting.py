"""Where a model's graph divides into a frozen part and the rest."""

import operator
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from paralleltrain.compat.modules import children_of
from paralleltrain.transfer.parts import Program, UnfrozenModel, find
from paralleltrain.transfer.tracing import is_within, join, trace

_SHAPE_METHODS = ("size", "dim", "numel")
_SHAPE_ATTRIBUTES = ("shape", "ndim", "dtype", "device")


class Cut(NamedTuple):
    #: From the model's inputs to a tuple of features, in evaluation mode.
    frozen: Program
    unfrozen: UnfrozenModel
    #: Of the layers, and of all that feeds them.
    parameters: set[nn.Parameter]


def cut_after(model: nn.Module, layers: Sequence[str], inputs: Sequence[str]) -> Cut:
    """Changes nothing in the model."""
    partitions = [_Partition(trace(model, layers, inputs, mode), layers) for mode in (False, True)]
    evaluating, training = partitions
    frozen = [node for each in partitions for node in each.frozen]
    called = [str(node.target) for node in frozen if node.op == "call_module"]
    for layer in layers:
        if not any(is_within(path, [layer]) for path in called):
            raise ValueError(
                f"The model's forward pass never calls {layer!r}. Name a layer that it does call."
            )

    wanted = {each.keys[node] for each in partitions for node in each.boundary}
    features = [node for node, key in evaluating.keys.items() if key in wanted]
    if len(features) < len(wanted) or not evaluating.frozen.issuperset(features):
        raise ValueError(
            "In training, the layers after the cut read something that the frozen part does not "
            "compute in evaluation mode. Cut elsewhere."
        )
    # What is only handed on to the output comes last, and is left out if it is None, as
    # `hidden_states` is in most calls of a Transformers model.
    required = {each.keys[node] for each in partitions for node in each.computed_with()}
    features.sort(key=lambda node: evaluating.keys[node] not in required)
    keys = [evaluating.keys[node] for node in features]
    unfrozen = UnfrozenModel(model, training.after(keys), evaluating.after(keys), len(required))

    parameters = {p for layer in layers for p in find(model, layer).parameters()}
    parameters |= _parameters(model, (node for each in partitions for node in each.feeding()))
    if not any(p.requires_grad and p not in parameters for p in unfrozen.parameters()):
        raise ValueError(
            f"With {', '.join(map(repr, layers))} frozen, and all that feeds it, nothing is left "
            "to train. Name an earlier layer, or set requires_grad = True on those after it."
        )
    _refuse_shared_statistics(model, called, unfrozen)
    return Cut(evaluating.before(features), unfrozen, parameters)


def frozen_layers(model: nn.Module, inputs: Sequence[str]) -> list[str]:
    """The layers that are frozen already, and that nothing trainable feeds."""
    layers = list(_wholly_frozen(model, ""))
    if not layers:
        return []
    changing: set[fx.Node] = set()
    is_fixed: dict[str, bool] = {}
    for node in trace(model, layers, inputs, training=False).nodes:
        trains = any(each.requires_grad for each in _parameters(model, [node]))
        if trains or changing.intersection(node.all_input_nodes):
            changing.add(node)
        if node.op == "call_module" and is_within(node.target, layers):
            is_fixed[node.target] = is_fixed.get(node.target, True) and node not in changing
    return [path for path, fixed in is_fixed.items() if fixed]


class _Partition:
    """The graph of one mode, divided."""

    def __init__(self, graph: fx.Graph, layers: Collection[str]) -> None:
        _detach_shape_queries(graph)
        *self._nodes, self._output = graph.nodes
        self.keys = _keys(self._nodes)
        self._inputs = [node for node in self._nodes if node.op == "placeholder"]
        calls = [n for n in self._nodes if n.op == "call_module" and is_within(n.target, layers)]
        self.frozen = _ancestors([*self._inputs, *calls])

        # Sizes and constants are worked out again after the cut, so features can be batched anew.
        from_samples: set[fx.Node] = set()
        for node in self._nodes:
            sources = node.all_input_nodes
            if node.op in ("placeholder", "call_module") or (
                from_samples.intersection(sources) and node.target is not _expand_empty
            ):
                from_samples.add(node)
                if node.target in _NARROWING and self.frozen.issuperset(sources):
                    self.frozen.add(node)
        storable = self.frozen & from_samples
        writes = [n for n in self._nodes if n.meta.get("writes") and n not in self.frozen]
        reached = _ancestors([self._output, *writes], stop_at=storable)
        # A part of something that crosses the cut anyway is not stored a second time.
        storable -= {
            n for n in reached if n.target in _NARROWING and n.all_input_nodes[0] in reached
        }
        reached = _ancestors([self._output, *writes], stop_at=storable)
        self.boundary = reached & storable
        self._unfrozen = reached - storable

    def feeding(self) -> Iterator[fx.Node]:
        """The frozen nodes, without parameters of which they read only the shape or type."""
        for node in self.frozen:
            readers = self.frozen.intersection(node.users)
            if node.op != "get_attr" or any(each.target is not _empty_of_shape for each in readers):
                yield node

    def computed_with(self) -> set[fx.Node]:
        """The features that go into more than the output's containers."""
        computing = (node for node in self._unfrozen if not isinstance(node.target, type))
        steps = (node for node in computing if node is not self._output)
        return self.boundary.intersection(n for node in steps for n in node.all_input_nodes)

    def before(self, features: Sequence[fx.Node]) -> Program:
        needed = _ancestors(features).difference(self._inputs)
        return Program(self._inputs, [n for n in self._nodes if n in needed], tuple(features))

    def after(self, keys: Sequence[Any]) -> Program:
        boundary = {self.keys[node]: node for node in self.boundary}
        nodes = [node for node in self._nodes if node in self._unfrozen]
        return Program([boundary.get(key) for key in keys], nodes, self._output.args[0])


def _keys(nodes: Iterable[fx.Node]) -> dict[fx.Node, Any]:
    """What tells that a node in one mode's graph is the same as one in the other's."""
    keys: dict[fx.Node, Any] = {}
    seen: Counter[Any] = Counter()
    for node in nodes:
        sources = () if node.op == "call_module" else tuple(keys[n] for n in node.all_input_nodes)
        key = (node.op, node.target, hash(sources))
        keys[node] = (*key, seen[key])
        seen[key] += 1
    return keys


def _ancestors(nodes: Iterable[fx.Node], stop_at: Collection[fx.Node] = ()) -> set[fx.Node]:
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += [] if node in stop_at else node.all_input_nodes
    return found


def _detach_shape_queries(graph: fx.Graph) -> None:
    """Put questions about shapes to empty stand-ins, which cost nothing if they cross the cut."""
    for node in filter(_asks_for_shape, list(graph.nodes)):
        with graph.inserting_before(node):
            empty = graph.call_function(_empty_of_shape, node.args[:1])
            node.update_arg(0, graph.call_function(_expand_empty, (empty,)))


def _empty_of_shape(value: Any) -> Any:
    return value.new_empty((*value.shape, 0)) if isinstance(value, torch.Tensor) else value


def _expand_empty(value: Any) -> Any:
    return value.new_zeros(()).expand(value.shape[:-1]) if torch.is_tensor(value) else value


#: Done before the cut where they can be, so that no more is stored than is used.
_NARROWING = (operator.getitem, getattr, _empty_of_shape)


def _asks_for_shape(node: fx.Node) -> bool:
    if node.op == "call_method":
        return node.target in _SHAPE_METHODS
    return node.target is getattr and node.args[1] in _SHAPE_ATTRIBUTES


def _parameters(model: nn.Module, nodes: Iterable[fx.Node]) -> set[nn.Parameter]:
    found: set[nn.Parameter] = set()
    for node in nodes:
        if node.op == "call_module":
            found.update(find(model, str(node.target)).parameters())
        elif node.op == "get_attr":
            tensor = find(model, str(node.target))
            found.update([tensor] if isinstance(tensor, nn.Parameter) else [])
    return found


def _wholly_frozen(module: nn.Module, path: str) -> Iterator[str]:
    for name, child in children_of(module).items():
        trains = [each.requires_grad for each in child.parameters()]
        if trains and not any(trains):
            yield join(path, name)
        else:
            yield from _wholly_frozen(child, join(path, name))


def _refuse_shared_statistics(model: nn.Module, frozen: list[str], unfrozen: nn.Module) -> None:
    later = set(unfrozen.modules())
    inside = (each for path in frozen for each in find(model, path).named_modules(prefix=path))
    for path, module in inside:
        if module in later and getattr(module, "track_running_stats", False):
            raise ValueError(
                f"{path!r} runs on both sides of the cut, so training would move statistics that "
                "the features depend on. Cut before its first use, or after its last."
            )

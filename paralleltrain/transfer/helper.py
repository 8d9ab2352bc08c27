"""`TransferLearningHelper`."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from paralleltrain import checks
from paralleltrain.checks import describe
from paralleltrain.diagnostics import summary
from paralleltrain.errors import DataError, ParallelTrainError
from paralleltrain.input.batches import is_numeric_array, leaves_of, map_leaves, tensor_of
from paralleltrain.job.job import evaluating
from paralleltrain.results import FitResult
from paralleltrain.transfer import cutting
from paralleltrain.transfer.parts import copied, find
from paralleltrain.wrapper import Builder, ParallelWrapper

_TENSORS = torch.Tensor | PackedSequence
_ONE_INPUT = _TENSORS | np.ndarray


class TransferLearningHelper:
    """Cuts a model in two, so that its frozen part runs once and not in every epoch.

    Args:
        frozen_layer_names: As in `model.named_modules()`. These layers, and all that feeds them,
            are frozen in place. With none, the cut comes after the layers that are frozen already.
        inputs: The arguments of `model.forward` that batches supply. By default, those that have
            no default value, or else the first.
    """

    def __init__(
        self, model: nn.Module, *frozen_layer_names: str, inputs: Sequence[str] | None = None
    ) -> None:
        checks.model(model)
        if isinstance(model, torch.jit.ScriptModule):
            raise TypeError("A TorchScript model cannot be cut. Pass the module it was made from.")
        self._model = model
        self._inputs = _input_names(model, inputs)
        self._layers: tuple[str, ...] = ()
        names = frozen_layer_names or cutting.frozen_layers(model, self._inputs)
        if not names:
            raise ValueError(
                "The model does not begin with frozen layers. Name the last layer to freeze: "
                "TransferLearningHelper(model, name). paralleltrain.summary(model) lists them."
            )
        self.freeze(*names)

    def freeze(self, *layer_names: str) -> TransferLearningHelper:
        """Freeze these layers too, and all that feeds them. If that is refused, nothing changes.

        Features and unfrozen models from before belong to the old cut.
        """
        if not layer_names:
            raise TypeError("freeze takes the name of at least one layer.")
        _check_names(self._model, layer_names)
        names = tuple(dict.fromkeys((*self._layers, *layer_names)))
        self._cut = cutting.cut_after(self._model, names, self._inputs)
        self._layers, self._is_verified = names, False
        self._traced = self._attributes()
        for parameter in self._cut.parameters:
            # An optimizer would go on stepping by a gradient that is left over.
            parameter.requires_grad, parameter.grad = False, None
        return self

    def featurize(self, batch: Any) -> Any:
        """One batch, with its inputs replaced by what the frozen part makes of them.

        `(inputs, target)` and a mapping with "labels" give `(features, target)`. The features are
        a tensor, or a tuple if several values cross the cut. They are computed in evaluation mode.
        """
        self._follow_attributes()
        if isinstance(batch, _ONE_INPUT):
            return self._features([batch])
        if isinstance(batch, Mapping):
            if not {*self._inputs} <= batch.keys() <= {*self._inputs, "labels"}:
                raise self._other_inputs(describe(batch))
            features = self._features([batch[name] for name in self._inputs])
            return (features, batch["labels"]) if "labels" in batch else (features,)
        if not isinstance(batch, list | tuple) or len(batch) not in (1, 2):
            raise DataError(
                f"featurize takes one batch, such as (inputs, target), not {describe(batch)}. "
                "For many, use map(helper.featurize, batches)."
            )
        several = isinstance(batch[0], list | tuple) and not isinstance(batch[0], _ONE_INPUT)
        inputs = batch[0] if several else [batch[0]]
        if len(inputs) != len(self._inputs):
            raise self._other_inputs(f"one of {len(inputs)} input(s)")
        return (self._features(inputs), *batch[1:])

    def unfrozen_model(self) -> nn.Module:
        """The part after the cut, from features to the model's output.

        It is made of the model's own layers, so training it trains the model.
        """
        held = self._cut.unfrozen.named_parameters()
        if replaced := [name for name, each in held if find(self._model, name) is not each]:
            raise ParallelTrainError(
                f"The model's {replaced[0]} was replaced after the model was cut, so training "
                "would not reach it. Make the TransferLearningHelper after replacing layers."
            )
        self._follow_attributes()
        return self._cut.unfrozen

    def summary(self) -> summary.ParameterCounts:
        """Print the model's layers and the place of the cut, and return the parameters' totals."""
        counts = summary.summary(self._model)
        print(f"Features are taken after {', '.join(self._layers)}")
        return counts

    def fit_featurized(
        self,
        data: Iterable[Any],
        epochs: int | None = 1,
        *,
        optimizer: Any,
        loss: Callable[[Any, Any], torch.Tensor] | None = None,
        configure: Callable[[Builder], Any] | None = None,
        **fit_arguments: Any,
    ) -> FitResult:
        """Train the unfrozen model on featurized batches, in a ParallelWrapper made for this call.

        Args:
            optimizer: As for the Builder. A factory is given the unfrozen model.
            configure: `f(builder)` makes any other settings.
            fit_arguments: Those of `ParallelWrapper.fit`, such as `validation`.
        """
        try:
            inspect.signature(ParallelWrapper.fit).bind(None, data, epochs, **fit_arguments)
        except TypeError as error:
            raise TypeError(
                f"fit_featurized {error}. Builder settings go in configure, as in "
                "configure=lambda builder: builder.workers(2)."
            ) from None
        unfrozen = self.unfrozen_model()
        if isinstance(optimizer, torch.optim.Optimizer):
            held = {each for group in optimizer.param_groups for each in group["params"]}
            if held.difference(unfrozen.parameters()):
                raise ValueError(
                    "The optimizer holds parameters that the unfrozen model lacks. Make it from "
                    "helper.unfrozen_model().parameters()."
                )
        builder = Builder(unfrozen).optimizer(optimizer)
        if loss is not None:
            builder.loss(loss)
        if configure is not None:
            checks.function("configure", configure, "f(builder)")(builder)
        with builder.build() as wrapper:
            return wrapper.fit(data, epochs, **fit_arguments)

    def _attributes(self) -> list[Any]:
        """The plain values of the modules that the cut runs through, which the trace has fixed."""
        paths = {name[:end] for name in self._layers for end, c in enumerate(name) if c == "."}
        return [
            (path, name, repr(value))
            for path in ("", *sorted(paths))
            for name, value in vars(self._model.get_submodule(path)).items()
            if isinstance(value, int | float | str) and name != "training"
        ]

    def _follow_attributes(self) -> None:
        if self._attributes() != self._traced:
            self.freeze(*self._layers)

    def _features(self, inputs: Sequence[Any]) -> Any:
        """On the device that the inputs came on, so that a list of them does not fill a GPU."""
        inputs = map_leaves(_as_tensor, list(inputs))
        device = next((each.device for each in _tensors_in(inputs)), "cpu")
        inputs = _moved(inputs, next(self._model.parameters()).device)
        with torch.no_grad():
            paths = self._cut.frozen.paths("call_module")
            with evaluating(*(find(self._model, path) for path in paths)):
                features = self._cut.frozen.run(self._model, inputs)
            if not self._is_verified:
                self._verify(inputs, features)
            # A copy of a slice does not keep the whole tensor alive.
            features = map_leaves(copied, _moved(features, device))
        while len(features) > self._cut.unfrozen.required_features and features[-1] is None:
            features = features[:-1]
        is_one_tensor = len(features) == 1 and isinstance(features[0], torch.Tensor)
        return features[0] if is_one_tensor else features

    def _verify(self, inputs: Sequence[Any], features: Sequence[Any]) -> None:
        """Code such as `isinstance(x, Tensor)` takes another path without data, unnoticed."""

        def whole() -> Any:
            return self._model(**dict(zip(self._inputs, map_leaves(copied, inputs), strict=True)))

        with evaluating(self._model, self._cut.unfrozen):
            expected, found = whole(), self._cut.unfrozen(*features)
            # A model that is random even in evaluation mode cannot be compared.
            if not _are_close(expected, found) and _are_close(expected, whole()):
                raise ParallelTrainError(
                    f"Cut at {', '.join(map(repr, self._layers))}, the model's two parts do not "
                    "give the output of the whole. A forward pass around the cut may test a "
                    "tensor's type, keep state, or write to a view. Cut elsewhere, or train the "
                    "whole model."
                )
        self._is_verified = True

    def _other_inputs(self, batch: str) -> DataError:
        return DataError(
            f"The model was cut for the inputs {list(self._inputs)}, but the batch is {batch}. "
            "Name the arguments of forward in TransferLearningHelper(..., inputs=[...]). "
            "featurize takes one batch; for many, use map(helper.featurize, batches)."
        )


def _input_names(model: nn.Module, given: Any) -> tuple[str, ...]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    if given is None:
        if not named:
            raise ValueError(
                f"The model, a {type(model).__name__}, has no forward method with named arguments. "
                "If it wraps another model, as torch.compile's result does, pass that one."
            )
        return tuple(p.name for p in named if p.default is p.empty) or (named[0].name,)
    if not isinstance(given, list | tuple) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"inputs takes a list of names of forward's arguments, not {given!r}.")
    try:
        if not given or len(set(given)) < len(given):
            raise TypeError("name at least one, and each once")
        inspect.signature(model.forward).bind(**dict.fromkeys(given))
    except TypeError as error:
        raise ValueError(
            f"inputs={given!r} does not fit the model's forward, which takes "
            f"{[p.name for p in named]}: {error}."
        ) from None
    return tuple(given)


def _check_names(model: nn.Module, names: Sequence[Any]) -> None:
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for name in names:
        if checks.text("Each layer's name", name) not in known:
            near = [each for each in known if each.endswith(f".{name}")][:3]
            near = near or difflib.get_close_matches(name, known)
            guess = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise ValueError(
                f"The model has no layer {name!r}.{guess} paralleltrain.summary(model) lists them."
            )


def _as_tensor(leaf: Any) -> Any:
    return tensor_of(leaf) if is_numeric_array(leaf) else leaf


def _moved(value: Any, device: Any) -> Any:
    return map_leaves(lambda leaf: leaf.to(device) if isinstance(leaf, _TENSORS) else leaf, value)


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf.data for leaf in leaves_of(value) if isinstance(leaf, _TENSORS)]


def _are_close(first: Any, second: Any) -> bool:
    """Loosely, as some kernels differ from run to run."""
    ours, theirs = _tensors_in(first), _tensors_in(second)
    return len(ours) == len(theirs) and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and torch.allclose(a, b, 1e-3, 1e-5, True)
        for a, b in zip(ours, theirs, strict=True)
    )

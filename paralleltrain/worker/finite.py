"""Keeping one worker's infinities and NaNs from the others."""

from collections.abc import Iterable, Mapping

import torch

from paralleltrain.compat.tensor_internals import sparse_parts
from paralleltrain.errors import NotFiniteError
from paralleltrain.serialization.tensors import count_not_finite, has_finite_sum
from paralleltrain.state.model_state import Key

_ADVICE = (
    "Nothing was shared from this step. Lower the learning rate, clip gradients, or look for a bad "
    "batch; a train_step may also skip optimizer.step()."
)


class FiniteCheck:
    """Values that were not finite from the start, such as a mask's, are let be."""

    def __init__(self, weights: Mapping[Key, torch.Tensor], names: Mapping[int, str]) -> None:
        self._weights = weights
        self._names = names
        self._allowed = {key: count_not_finite(weight) for key, weight in weights.items()}

    def check_weights(self, flat_buffers: Iterable[torch.Tensor]) -> None:
        """`flat_buffers` hold the weights, and are quicker to read than each of them."""
        if all(map(has_finite_sum, flat_buffers)):
            return
        for key, weight in self._weights.items():
            if count_not_finite(weight) > self._allowed[key]:
                raise NotFiniteError(
                    f"The parameter {self._names[id(weight)]} is no longer finite. {_ADVICE}"
                )

    def check_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            gradient = weight.grad
            if gradient is not None and (gradient.is_sparse or not has_finite_sum(gradient)):
                self.check_gradient(weight, gradient)

    def check_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        if count_not_finite(sparse_parts(gradient)[1] if gradient.is_sparse else gradient):
            name = self._names[id(weight)]
            raise NotFiniteError(f"The gradient of {name} is not finite. {_ADVICE}")

"""Keeping one worker's infinities and NaNs from the others."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from paralleltrain.compat.modules import own_buffers
from paralleltrain.compat.tensor_internals import sparse_parts, write_count
from paralleltrain.errors import NotFiniteError
from paralleltrain.job.job import Job
from paralleltrain.serialization.pickling import SHARED_BUFFER_BYTES
from paralleltrain.serialization.tensors import count_not_finite, has_finite_sum, is_dense
from paralleltrain.state.model_state import Key

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_ADVICE = (
    "Nothing was shared from this step. Lower the learning rate, clip gradients, or look for a bad "
    "batch; a train_step may also skip optimizer.step()."
)


class FiniteCheck:
    """Values that were not finite from the start, such as a mask's, are let be.

    A buffer may hold infinities on purpose, unless it is a running mean or variance.
    """

    def __init__(self, weights: Mapping[Key, torch.Tensor], job: Job) -> None:
        self._weights = weights
        self._names = job.parameter_names()
        self._tables = [
            (path, own_buffers(module))
            for prefix, root in job.named_roots().items()
            for path, module in root.named_modules(prefix="" if prefix == "model" else prefix)
            if own_buffers(module)
        ]
        #: Each buffer's NaNs at the start, and whether it had no infinity either.
        self._buffers = {
            name: (0, True) if has_finite_sum(each) else (int(each.isnan().sum()), False)
            for name, each in self._float_buffers()
        }
        self._versions: dict[str, tuple[int, int]] = {}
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

    def check_buffers(self, flat_buffers: Iterable[torch.Tensor] | None = None) -> None:
        """Without `flat_buffers`, a large one is read only if torch has written to it."""
        if flat_buffers is not None and all(map(has_finite_sum, flat_buffers)):
            return
        for name, each in self._float_buffers():
            if each.nbytes >= SHARED_BUFFER_BYTES:
                if self._versions.get(name) == (version := (id(each), write_count(each))):
                    continue
                self._versions[name] = version
            if count_not_finite(each):
                nans, was_finite = self._buffers.get(name, (0, False))
                is_statistic = was_finite and name.endswith(("_mean", "_var"))
                if is_statistic or int(each.isnan().sum()) > nans:
                    raise NotFiniteError(f"The buffer {name} is no longer finite. {_ADVICE}")

    def _float_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        for path, table in self._tables:
            for name, each in table.items():
                is_float = each is not None and each.dtype in _FLOATS
                if is_float and type(each) is torch.Tensor and is_dense(each):
                    yield f"{path}.{name}".lstrip("."), each

    def check_gradients(self, weights: Iterable[torch.Tensor]) -> None:
        for weight in weights:
            gradient = weight.grad
            if gradient is not None and (gradient.is_sparse or not has_finite_sum(gradient)):
                self.check_gradient(weight, gradient)

    def check_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        if count_not_finite(sparse_parts(gradient)[1] if gradient.is_sparse else gradient):
            name = self._names[id(weight)]
            raise NotFiniteError(f"The gradient of {name} is not finite. {_ADVICE}")

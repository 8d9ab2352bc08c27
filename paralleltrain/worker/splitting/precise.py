"""A rehearsal in which rounding cannot pass for a step that mixes samples.

In a deep network with batch norm, the last digits of the statistics switch so many ReLUs that the
gradients move by percents, and 16 bits move them further still.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from paralleltrain.compat import operators
from paralleltrain.compat.switches import full_float32
from paralleltrain.state.model_state import PARAMETER, only
from paralleltrain.worker.splitting.rehearsal import Rehearsal

_NARROW = (torch.bfloat16, torch.float16)
#: The backward operators of activations whose slope jumps.
_JUMPING = {f"{name}_backward" for name in ("threshold", "leaky_relu", "hardtanh", "hardswish")}
# It leaves gradients about as large as a ReLU does.
_SLOPE = 0.75


class PreciseRehearsal(Rehearsal):
    """It computes in full float32, and back-propagates through a ReLU as if that had one slope.

    Its gradients are not the model's, but they add up over samples wherever the model's do.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        weights = only(self._tensors, PARAMETER).values()
        self._widens = not any(each.dtype in _NARROW for each in weights)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        with super().undone(), full_float32():
            yield

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operators.name_of(operator)
        # Not a hinge in the loss, whose idle terms would outweigh the others.
        if name in _JUMPING and args[0].ndim > 1:
            return args[0] * _SLOPE
        # Every autocast casts by this operator, also one that the step enters by itself.
        if name == "_to_copy" and self._widens and kwargs.get("dtype") in _NARROW:
            kwargs = kwargs | {"dtype": torch.float32}
        return super().run(operator, args, kwargs)

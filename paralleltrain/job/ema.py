"""The exponential moving average of a model's weights, and its update."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from paralleltrain.compat.modules import is_persistent, own_buffers, own_parameters
from paralleltrain.compat.tensor_internals import copy_each, interpolate_each
from paralleltrain.serialization.tensors import count_not_finite, is_dense

#: Begins the name of each of its tensors. They have no gradient, and yet are not frozen.
PREFIX = "moving:"
_BEGUN = f"{PREFIX}:begun"
#: Where a model keeps a tensor. A layer may put another in a buffer's place at any time.
_Place = tuple[dict[str, Any], str]


class MovingAverage(nn.Module):
    """Has only the averages, as parameters, so that they travel and are stored like any state."""

    def __init__(self, decay: float, uses_buffers: bool) -> None:
        super().__init__()
        self.decay, self.uses_buffers = decay, uses_buffers
        self.register_parameter(_BEGUN, nn.Parameter(torch.zeros((), device="cpu"), False))

    @property
    def tensors(self) -> dict[str, Any]:
        """By their names."""
        return own_parameters(self)

    @property
    def begun(self) -> torch.Tensor:
        """1 once there has been an update."""
        return self.tensors[_BEGUN]

    @torch.no_grad()
    def follow(self, model: nn.Module) -> None:
        """Have an average for what the model trains now. One that is new begins at its value."""
        own, wanted = self.tensors, {_BEGUN}
        for name, (table, key) in self._places(model):
            source = table[key]
            if name not in own and not self._is_wanted(source):
                continue
            wanted.add(name)
            # In 16 bits, an update by a thousandth would be rounded away.
            dtype = torch.promote_types(source.dtype, torch.float32)
            if name not in own or own[name].shape != source.shape:
                own[name] = nn.Parameter(source.detach().to(dtype, copy=True))
            elif (own[name].dtype, own[name].device) != (dtype, source.device):
                own[name].data = own[name].data.to(source.device, dtype)
        for name in list(own):
            own[name].requires_grad_(False)
            if name not in wanted:
                del own[name]

    def pairs(self, model: nn.Module) -> list[tuple[torch.Tensor, _Place]]:
        """Each average, with the place of what it follows."""
        own = self.tensors
        return [(own[name], place) for name, place in self._places(model) if name in own]

    def by_source(self, model: nn.Module) -> dict[int, torch.Tensor]:
        """By the ids of the model's tensors."""
        return {id(table[key]): average for average, (table, key) in self.pairs(model)}

    def _places(self, model: nn.Module) -> Iterator[tuple[str, _Place]]:
        seen = set()
        for path, module in model.named_modules():
            places = [(own_parameters(module), key) for key in own_parameters(module)]
            buffers = own_buffers(module) if self.uses_buffers else {}
            places += [(buffers, key) for key in buffers if is_persistent(module, key)]
            for table, key in places:
                if _can_be_averaged(tensor := table[key]) and id(tensor) not in seen:
                    seen.add(id(tensor))
                    yield PREFIX + f"{path}.{key}".lstrip(".").replace(".", ":"), (table, key)

    @staticmethod
    def _is_wanted(source: torch.Tensor) -> bool:
        if isinstance(source, nn.Parameter):
            return source.requires_grad
        return not count_not_finite(source)  # A mask's infinities would turn into NaN.


class AverageUpdates:
    """As those of torch's `AveragedModel`: the first takes the weights as they are.

    Args:
        left_out: The ids of the weights whose averages another keeps up.
    """

    def __init__(
        self, average: MovingAverage, model: nn.Module, left_out: Collection[int] = ()
    ) -> None:
        self._average, self._has_begun = average, False
        self.follow(model, left_out)

    def follow(self, model: nn.Module, left_out: Collection[int] = ()) -> None:
        pairs = self._average.pairs(model)
        self._pairs = [(each, at) for each, at in pairs if id(at[0][at[1]]) not in left_out]

    @torch.no_grad()
    def __call__(self, steps: int = 1, agreed: Mapping[int, torch.Tensor] | None = None) -> float:
        """Move as far as so many steps do, and return the weights' share in the result.

        Args:
            agreed: By the ids of the model's tensors, values to take in place of theirs.
        """
        if not steps:
            return 0.0
        # Only the first look waits for a device.
        is_first = not (self._has_begun or self._average.begun.item())
        share, self._has_begun = 1.0 if is_first else 1 - self._average.decay**steps, True
        if is_first:
            self._average.begun.fill_(1)
        averages, sources = [each for each, _ in self._pairs], []
        for average, (table, key) in self._pairs:
            source = agreed.get(id(table[key]), table[key]) if agreed else table[key]
            if source.shape != average.shape:
                raise ValueError(
                    f"A step has changed the shape of {key}, which a moving average cannot follow. "
                    "Change it between fits, or if it is a buffer, leave use_buffers out of ema."
                )
            sources.append(source.to(average))
        if averages and is_first:
            copy_each(averages, sources)
        elif averages:
            interpolate_each(averages, sources, share)
        return share


def _can_be_averaged(tensor: torch.Tensor | None) -> bool:
    if tensor is None or nn.parameter.is_lazy(tensor) or not is_dense(tensor):
        return False
    return tensor.is_floating_point() or tensor.is_complex()

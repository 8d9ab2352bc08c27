"""Running a step so that it leaves no trace, and draws the same numbers however it is split."""

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from paralleltrain.compat import operators
from paralleltrain.compat.modules import own_buffers
from paralleltrain.errors import NotSplitError
from paralleltrain.input.seeds import derive_seed
from paralleltrain.serialization.tensors import is_dense
from paralleltrain.state.frozen import is_frozen
from paralleltrain.state.hyperparameters import changes, read_settings, write_settings
from paralleltrain.state.model_state import (
    ATTRIBUTE,
    BUFFER,
    PARAMETER,
    SCALER,
    Key,
    ModelState,
    only,
)

#: Arguments that hold the rate of a dropout within a larger operator.
_DROPOUT_RATES = ("dropout_p", "dropout")


class Rehearsal(operators.OperatorMode):
    """One pass over some rows of a batch.

    Dropout keeps everything. Other draws with a row for each sample depend only on which sample
    that is. A draw for the batch as a whole stays random, so a step that makes one is not split.

    Args:
        shared: The ids of the parameters that all workers use, and none may write to.
    """

    def __init__(self, state: ModelState, shared: Collection[int], rows: slice, seed: int) -> None:
        super().__init__()
        self._state, self._shared, self._rows, self._seed = state, shared, rows, seed
        self._draws = 0
        self._tensors = only(state.scan(with_placed=True), PARAMETER, BUFFER)
        self._places = {key: each.data for key, each in self._tensors.items()}
        self._by_storage: dict[int, list[Key]] = {}
        for key, each in self._tensors.items():
            self._by_storage.setdefault(each.untyped_storage().data_ptr(), []).append(key)
        # Batch norm's operators write to buffers without declaring it.
        self._saved = {
            key: each.detach().clone()
            for key, each in only(self._tensors, BUFFER).items()
            if not is_frozen(key, each)
        }
        self._values = self._plain_values()
        #: The machine epsilon of the coarsest type that the step has computed in.
        self.epsilon = 0.0

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Around the pass, and the reading of its effects."""
        state = self._state
        parameters = only(self._tensors, PARAMETER).values()
        gradients = [(each, each.grad, each.requires_grad) for each in parameters]
        buffers = [(own_buffers(each), dict(own_buffers(each))) for each in state.modules]
        modes = [each.training for each in state.modules]
        for each in parameters:
            each.grad = None
        try:
            yield
        finally:
            for table, before in buffers:
                table.update(before)
            for key, place in self._places.items():
                if self._tensors[key].data_ptr() != place.data_ptr():
                    self._tensors[key].data = place
                if key in self._saved:
                    place.copy_(self._saved[key])
            for parameter, gradient, requires_grad in gradients:
                parameter.requires_grad, parameter.grad = requires_grad, gradient
            for module, mode in zip(state.modules, modes, strict=True):
                module.training = mode
            self._restore_plain_values()

    def changed_tensors(self) -> dict[Key, torch.Tensor]:
        """By how much each parameter and buffer that the pass may have written to has moved."""
        found = {}
        for key, now in only(self._state.scan(with_placed=True), PARAMETER, BUFFER).items():
            place = self._places.get(key)
            if place is None or key in self._saved or now.data_ptr() != place.data_ptr():
                if id(now) in self._shared:
                    raise _writes_weights()
                before = self._saved.get(key, place)
                if before is None or before.shape != now.shape or not torch.equal(before, now):
                    found[key] = now.detach()
        return found

    def changed_values(self) -> dict[Key, Any]:
        """The attributes, loss scales and hyperparameters that the pass has changed."""
        return changes(self._values, self._plain_values())

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for each in filter(is_dense, operators.written_by(operator, args, kwargs)):
            for key in self._by_storage.get(each.untyped_storage().data_ptr(), ()):
                if id(self._tensors[key]) in self._shared:
                    raise _writes_weights()
                if key not in self._saved:
                    self._saved[key] = self._places[key].clone()
        if operators.is_random(operator):
            result = self._draw(operator, operators.named_arguments(operator, args, kwargs))
        else:
            result = operator(*args, **kwargs)
        if isinstance(result, torch.Tensor) and any(getattr(a, "requires_grad", 0) for a in args):
            self.epsilon = max(self.epsilon, _epsilon(result.dtype))
        return result

    def _draw(self, operator: Any, arguments: dict[str, Any]) -> Any:
        name = operators.name_of(operator)
        if any(operators.takes(operator, each) for each in _DROPOUT_RATES):
            rates = {each: 0.0 for each in _DROPOUT_RATES if each in arguments}
            return operators.call(operator, arguments | rates)
        if name == "native_dropout":
            return operators.call(operator, arguments | {"p": 0.0})
        is_dropout = name == "bernoulli_" and not torch.is_tensor(arguments.get("p"))
        if is_dropout and arguments["self"].numel() > 1:
            return arguments["self"].fill_(1)
        result = operators.call(operator, arguments)
        if isinstance(result, torch.Tensor) and result.ndim and name != "randperm":
            self._draw_by_rows(operator, arguments, result, is_dropout)
        return result

    def _draw_by_rows(
        self, operator: Any, arguments: dict[str, Any], result: torch.Tensor, is_dropout: bool
    ) -> None:
        rows = range(self._rows.start, self._rows.stop)
        length, remainder = divmod(len(result), len(rows))
        if is_dropout and len(rows) == 1:
            result.fill_(1)
        if remainder or not length or is_dropout:
            return
        self._draws += 1
        for number, row in enumerate(rows):
            own = slice(number * length, (number + 1) * length)
            for_row = {
                name: value[own] if _has_rows(value, len(result)) else value
                for name, value in arguments.items()
            }
            if "size" in for_row:
                for_row["size"] = [length, *result.shape[1:]]
            torch.manual_seed(derive_seed(self._seed, self._draws, row))
            result[own] = operators.call(operator, for_row)
        torch.manual_seed(derive_seed(self._seed, self._draws, rows.start, rows.stop))

    def _plain_values(self) -> dict[Key, Any]:
        local = only(self._state.local_state(), ATTRIBUTE, SCALER)
        return local | read_settings(self._state.optimizers)

    def _restore_plain_values(self) -> None:
        state, changed = self._state, self.changed_values()
        for key in only(changed, ATTRIBUTE).keys() - self._values.keys():
            delattr(state.modules[key[1]], key[2])
        before = {key: self._values[key] for key in changed if key in self._values}
        state.set_local_state(only(before, ATTRIBUTE, SCALER))
        write_settings(state.optimizers, {k: v for k, v in before.items() if type(k[0]) is int})


@contextlib.contextmanager
def gradients_on_host(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """The last step's, which a train_step may add to, leave the device to a rehearsal's."""
    moved = []
    for each in parameters:
        if each.grad is not None and not each.is_cpu:
            moved.append((each, each.grad.detach().cpu()))
            each.grad = None
    try:
        yield
    finally:
        for each, gradient in moved:
            each.grad = gradient.to(each.device)


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape[:1] == (rows,)


@functools.cache
def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def _writes_weights() -> NotSplitError:
    return NotSplitError("The model writes to its own weights.", NotSplitError.NEEDS_REPLICAS)

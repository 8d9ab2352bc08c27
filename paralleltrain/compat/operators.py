"""Operators below torch's public functions, and the means of watching every one."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    """Inside this context `run` is called for each operator, those of backward passes too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not hasattr(operator, "_schema"):
            return operator(*args, **kwargs or {})
        return self.run(operator, args, kwargs or {})

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def name_of(operator: Any) -> str:
    """Such as "add_", for every overload of aten::add_."""
    return operator._schema.name.rpartition(":")[2]


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, in the schema's order."""
    names = (each.name for each in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def call(operator: Any, arguments: dict[str, Any]) -> Any:
    """With what `named_arguments` returned. An argument named "self" cannot be passed by name."""
    by_name = {each.name for each in operator._schema.arguments if each.kwarg_only}
    args = [value for name, value in arguments.items() if name not in by_name]
    return operator(*args, **{name: arguments[name] for name in by_name & arguments.keys()})


def takes(operator: Any, argument: str) -> bool:
    return any(each.name == argument for each in operator._schema.arguments)


def written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that it declares it will change."""
    if not operator._schema.is_mutable:
        return []
    given = named_arguments(operator, args, kwargs)
    declared = (each for each in operator._schema.arguments if each.alias_info)
    values = (given.get(each.name) for each in declared if each.alias_info.is_write)
    lists = (each if isinstance(each, list | tuple) else [each] for each in values)
    return [each for members in lists for each in members if isinstance(each, torch.Tensor)]


def is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def batch_statistics(input: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Each channel's mean and biased variance, in `dtype`, which may be wider than the input's."""
    # The operator takes its results' dtype from the running statistics.
    running = input.new_zeros((2, input.shape[1]), dtype=dtype)
    return torch.batch_norm_update_stats(input, running[0], running[1], 0.0)


def batch_norm_backward(
    gradient: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
    eps: float,
    needs_input: bool,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """In evaluation mode: the gradients of the input, the weight and the bias."""
    saved = mean, (variance + eps).rsqrt()  # CUDA's kernels read these in place of the others.
    return torch.ops.aten.native_batch_norm_backward(
        gradient, input, weight, mean, variance, *saved, False, eps, [needs_input, True, True]
    )

"""What torch keeps on a tensor, or does for a subclass of one, under private names."""

from collections.abc import Callable

import torch

#: A context in which a subclass's `__torch_function__` is not called.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
#: `make_subclass(kind, tensor, requires_grad)` is a leaf of that class, on the same memory.
make_subclass = torch.Tensor._make_subclass
#: The function that `Module.to` asks whether it can keep a parameter object.
CAN_KEEP_PARAMETER = "_has_compatible_shallow_copy_type"
#: `copy_` and `mul_` for a list of tensors, in one call.
copy_each, multiply_each = torch._foreach_copy_, torch._foreach_mul_
#: `interpolate_each(tensors, ends, weight)` is their `lerp_`.
interpolate_each = torch._foreach_lerp_
#: `norm_of_each(tensors, order)`
norm_of_each = torch._foreach_norm


def write_count(tensor: torch.Tensor) -> int:
    """It rises with each change in place. Inference tensors do not count theirs."""
    return 0 if tensor.is_inference() else tensor._version


def gradient_hooks(tensor: torch.Tensor) -> list[list[Callable]]:
    """Those of `register_hook`, then those of `register_post_accumulate_grad_hook`."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [list(each.values()) if each else [] for each in tables]


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A COO tensor's indices and values. The public methods refuse one with duplicates."""
    return tensor._indices(), tensor._values()


def has_other_views(tensor: torch.Tensor) -> bool:
    """Whether another tensor, anywhere, uses its memory."""
    # One reference is the tensor's own, and one is that of the storage's Python object.
    storage = tensor.untyped_storage()  # In torch 2.8 that one counts only while it is held.
    return torch._C._storage_Use_Count(storage._cdata) > 2


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base

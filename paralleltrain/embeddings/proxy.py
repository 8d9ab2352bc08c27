"""What a worker's model has in place of a placed table's weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from paralleltrain.compat.tensor_internals import (
    CAN_KEEP_PARAMETER,
    as_plain_tensors,
    make_subclass,
    sparse_parts,
)
from paralleltrain.embeddings.ids import check_ids
from paralleltrain.errors import DataError

#: What can be asked of it, as the answer does not depend on its values.
_HARMLESS = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "nbytes", "element_size"),
    *("dtype", "device", "layout", "is_cpu", "is_cuda", "is_meta", "is_sparse", "is_quantized"),
    *("is_nested", "is_floating_point", "is_complex", CAN_KEEP_PARAMETER),
    *("grad", "grad_fn", "is_leaf", "requires_grad", "requires_grad_", "retains_grad"),
    *("register_hook", "register_post_accumulate_grad_hook", "__hash__"),
    *("new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"),
}


class TableProxy(nn.Parameter):
    """It has the table's shape and a sparse gradient, and no values but through a lookup."""

    table: str
    #: From ids on the CPU to their rows.
    read: Callable[[torch.Tensor], torch.Tensor]

    def bind(self, read: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> None:
        self.read = read
        with as_plain_tensors():
            self.data = torch.zeros((), dtype=self.dtype, device=device).expand(self.shape)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<the placed table {self.table}>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", name)
        with as_plain_tensors():
            if name in _HARMLESS:
                return func(*args, **kwargs)
            if func is functional.embedding:
                return _embedding(*args, **kwargs)
            if func is functional.embedding_bag:
                return _embedding_bag(*args, **kwargs)
            # These two are how `Module.to` leaves a parameter where it is.
            if name == "to" and _stays(*args, **kwargs):
                return args[0]
            if name == "data" and len(args) == 2 and args[0] is args[1]:
                return None
        raise _misuse(name, [*args, *kwargs.values()])


def make_proxy(table: str, shape: tuple[int, ...], dtype: torch.dtype, trained: bool) -> TableProxy:
    made = make_subclass(TableProxy, torch.zeros((), dtype=dtype).expand(shape), trained)
    made.table = table
    return made


def _stays(weight: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    probe = weight.new_empty(0)
    return probe.to(*args, **kwargs) is probe


def _misuse(operation: str, arguments: list[Any]) -> DataError:
    nested = (e for each in arguments for e in (each if isinstance(each, list | tuple) else [each]))
    table = next((each.table for each in nested if isinstance(each, TableProxy)), "weight")
    return DataError(
        f"The table {table} is placed outside the workers, which can only look rows up by calling "
        f"its module, but `{operation}` was used on the whole of it. Work on the rows that a "
        "lookup returns, or give that embedding sparse=False."
    )


def _embedding(
    ids: torch.Tensor, weight: TableProxy, padding_idx: int | None, **options: Any
) -> Any:
    rows = _Lookup.apply(weight, _flat(ids, weight, options), padding_idx)
    return rows.view(*ids.shape, weight.shape[1])


def _embedding_bag(ids: torch.Tensor, weight: TableProxy, **options: Any) -> Any:
    from paralleltrain.embeddings.row_kernels import distinct  # The driver never needs numba.

    found, places = distinct(_flat(ids, weight, options))
    if options["padding_idx"] is not None:
        is_padding = found == options["padding_idx"] % len(weight)
        options["padding_idx"] = int(is_padding.nonzero()) if is_padding.any() else None
    rows = _Lookup.apply(weight, found, None)
    return functional.embedding_bag(places.view(ids.shape).to(ids), rows, **options)


def _flat(ids: torch.Tensor, weight: TableProxy, options: dict[str, Any]) -> torch.Tensor:
    if options["max_norm"] is not None or options["scale_grad_by_freq"]:
        raise DataError(
            f"The table {weight.table} is placed, so a lookup can use neither max_norm nor "
            "scale_grad_by_freq. Leave that out, or give the embedding sparse=False."
        )
    flat = ids.reshape(-1).cpu()
    check_ids(weight.table, len(weight), flat)
    return flat.long()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: TableProxy, ids: torch.Tensor, padding: int | None) -> Any:
        context.save_for_backward(ids)
        context.shape, context.padding = weight.shape, padding
        return weight.read(ids).to(weight.device)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        from paralleltrain.embeddings.row_kernels import sum_by_id

        (ids,), (rows,) = context.saved_tensors, gradients
        ids, rows = ids.to(rows.device), rows.detach()
        if rows.is_sparse:  # From a bag.
            indices, rows = sparse_parts(rows)
            ids = ids[indices[0]]
        if context.padding is not None:
            counted = ids != context.padding % context.shape[0]
            ids, rows = ids[counted], rows[counted]
        if rows.is_cpu:
            ids, rows = sum_by_id(ids, rows)
        gradient = torch.sparse_coo_tensor(ids[None], rows, context.shape, check_invariants=False)
        return gradient if rows.is_cpu else gradient.coalesce(), None, None

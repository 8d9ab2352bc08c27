"""Finding, copying and summing tables' rows, with compiled kernels.

`torch.unique` sorts, and takes ten times as long.
"""

from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from paralleltrain.sync.compiling import kernel

# In a large table nearly every row misses the caches, so several are asked for at once.
_ROWS_AHEAD = 24


def distinct(ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The different ids in the order of their first coming, and each id's place among them."""
    found, places = _distinct(ids.contiguous().numpy())
    return torch.from_numpy(found), torch.from_numpy(places)


def sum_by_id(ids: torch.Tensor, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct ids, each with the sum of its rows, taken in their order."""
    if len(ids) != len(rows):
        raise ValueError(f"{len(ids)} ids have come with {len(rows)} rows.")
    found, places = distinct(ids)
    sums = rows.new_zeros(len(found), rows.shape[1])
    _add_rows(sums.numpy(), places.numpy(), rows.contiguous().numpy())
    return found, sums


def take_rows(table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """`table[ids]`."""
    if not _suits_kernels(table):
        return table.index_select(0, ids.to(table.device))
    rows = table.new_empty(len(ids), table.shape[1])
    _copy_rows(table.numpy(), ids.contiguous().numpy(), rows.numpy(), False)
    return rows


def put_rows(table: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
    """`table[ids] = rows`."""
    if _suits_kernels(table) and rows.shape == (len(ids), table.shape[1]):
        _copy_rows(table.numpy(), ids.contiguous().numpy(), rows.cpu().contiguous().numpy(), True)
    else:
        table.index_copy_(0, ids.to(table.device), rows.to(table.device))


def shard_of(ids: torch.Tensor, rows: torch.Tensor, shard: int, shards: int) -> list[torch.Tensor]:
    if shards == 1:
        return [ids, rows]
    places = places_in_shard(ids, shard, shards)
    return [ids.index_select(0, places), take_rows(rows, places)]


def places_in_shard(ids: torch.Tensor, shard: int, shards: int) -> torch.Tensor:
    return torch.from_numpy((ids.numpy() % shards == shard).nonzero()[0])


def merged(gradients: Sequence[Sequence[torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's sum is taken in the order of the gradients, so its bits depend on nothing else."""
    ids, rows = zip(*gradients, strict=True)
    return sum_by_id(torch.cat(ids), torch.cat(rows))


def _suits_kernels(table: torch.Tensor) -> bool:
    return table.is_cpu and table.dtype in (torch.float32, torch.float64) and table.is_contiguous()


def compile_for(dtype: torch.dtype) -> None:
    table = torch.zeros(2, 2, dtype=dtype)
    if dtype in (torch.float32, torch.float64):
        ids = torch.arange(2)
        put_rows(table, *sum_by_id(ids, take_rows(table, ids)))


@kernel
def _distinct(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    bits = 4
    while (1 << bits) < 2 * len(ids):
        bits += 1
    cells, mask = np.full(1 << bits, -1, np.int32), (1 << bits) - 1
    found, places, count = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64), 0
    for i in range(len(ids)):
        # Fibonacci hashing, as ids often differ only in their high bits, or by a stride.
        cell = np.int64((np.uint64(ids[i]) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(64 - bits))
        while cells[cell] >= 0 and found[cells[cell]] != ids[i]:
            cell = (cell + 1) & mask
        if cells[cell] < 0:
            cells[cell], found[count] = count, ids[i]
            count += 1
        places[i] = cells[cell]
    return found[:count], places


@kernel
def _add_rows(sums: np.ndarray, places: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(places)):
        place = np.uintp(places[i])
        for column in range(rows.shape[1]):
            sums[place, column] += rows[i, column]


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        form = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(values[0], pointer), word(0), word(3), word(1)])

    return numba.void(numba.intp), generate


@kernel
def _copy_rows(table: np.ndarray, ids: np.ndarray, rows: np.ndarray, into_table: bool) -> None:
    start, last = np.intp(table.ctypes.data), len(ids) - 1
    for i in range(len(ids)):
        _prefetch(start + ids[min(i + _ROWS_AHEAD, last)] * table.strides[0])
        place = np.uintp(ids[i])
        if place >= len(table):
            raise IndexError("An id is out of range.")
        if into_table:
            for column in range(rows.shape[1]):
                table[place, column] = rows[i, column]
        else:
            for column in range(rows.shape[1]):
                rows[i, column] = table[place, column]

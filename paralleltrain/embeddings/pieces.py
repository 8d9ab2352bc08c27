"""Going through a table piece by piece, with no temporary of its size."""

from collections.abc import Iterator

import torch

_PIECE_BYTES = 1 << 21
_WORDS = {1: torch.int8, 2: torch.int16}


def rows_per_piece(table: torch.Tensor) -> int:
    return max(_PIECE_BYTES // max(table.shape[1] * table.element_size(), 1), 1)


def pieces(table: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Each with the number of its first row."""
    count = rows_per_piece(table)
    for start in range(0, len(table), count):
        yield start, table.detach()[start : start + count]


def row_checksums(rows: torch.Tensor) -> torch.Tensor:
    # In 32 bits, two changes of sign would cancel.
    kind = _WORDS.get(rows.element_size(), torch.int32)
    parts = rows.detach().split(rows_per_piece(rows))
    return torch.cat([each.contiguous().view(kind).sum(1) for each in parts])


def checksum_of_rows(ids: torch.Tensor, rows: torch.Tensor) -> int:
    """Their part of `table_checksum`, which is the sum of all parts modulo 2**64."""
    return int((row_checksums(rows) * (2 * ids + 1)).sum())


def table_checksum(table: torch.Tensor) -> int:
    parts = (
        checksum_of_rows(torch.arange(start, start + len(rows)), rows)
        for start, rows in pieces(table)
    )
    return sum(parts) % 2**64

"""Transposing a matrix in memory, several times as fast as `t().contiguous()` does."""

import math

import torch

_BLOCK_ROWS, _LEAST_BLOCK_ROWS = 64, 16


def contiguous(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.is_contiguous() or not (source := matrix.t()).is_contiguous():
        return matrix.contiguous()
    rows, columns = source.shape
    block = rows if rows <= 2 * _BLOCK_ROWS else math.gcd(rows, _BLOCK_ROWS)
    if block < _LEAST_BLOCK_ROWS:
        return matrix.contiguous()
    # Shuffling the channels of one channels-last pixel is torch's only vectorised transposition.
    pixels = source.view(-1, 1, 1, block * columns).permute(0, 3, 1, 2)
    blocks = torch.channel_shuffle(pixels, block).reshape(-1, columns, block)
    return blocks.transpose(0, 1).reshape(columns, rows).contiguous()

"""One bit for each element of some matrices, with error feedback.

A message holds two float32 for each row: the mean of its elements that are not negative, and of
those that are. Then, for each matrix, come its elements' signs, as in `ternary`.
"""

from collections.abc import Sequence

import numpy as np
import torch

from paralleltrain.sync.codecs import (
    MessageError,
    operations_for,
    require_length,
    to_bytes,
    to_device,
)


def encode(matrices: Sequence[torch.Tensor], residuals: Sequence[torch.Tensor]) -> bytes:
    """Round each matrix plus its residual, and leave the rounding error in the residual."""
    means, bits = [], []
    for matrix, residual in zip(matrices, residuals, strict=True):
        operations = operations_for(matrix)
        row_means, negative = operations.round_to_signs(matrix, residual)
        means.append(row_means)
        bits.append(operations.pack_bits(negative.view(-1)))
    message = to_bytes([*means, *bits])
    if not np.isfinite(np.frombuffer(message, "<f4", sum(map(torch.numel, means)))).all():
        raise FloatingPointError("A gradient is too large to send.")
    return message


def add_decoded(message: bytes, matrices: Sequence[torch.Tensor]) -> None:
    """Raises MessageError for bytes that do not fit these matrices."""
    rows = [len(matrix) for matrix in matrices]
    lengths = [-(-matrix.numel() // 8) for matrix in matrices]
    require_length(message, 8 * sum(rows) + sum(lengths))
    means = torch.from_numpy(np.frombuffer(message, "<f4", 2 * sum(rows)).copy()).view(-1, 2)
    if not means.isfinite().all():
        raise MessageError("A message has a mean that is not finite.")
    bits = torch.from_numpy(np.frombuffer(message, np.uint8)[8 * sum(rows) :].copy())
    if not matrices:
        return
    means, bits = (to_device(each, matrices[0].device) for each in (means, bits))
    parts = zip(matrices, means.split(rows), bits.split(lengths), strict=True)
    for matrix, row_means, packed in parts:
        operations = operations_for(matrix)
        negative = operations.unpack_bits(packed, matrix.numel())
        operations.add_signs(matrix, row_means, negative.view(matrix.shape))

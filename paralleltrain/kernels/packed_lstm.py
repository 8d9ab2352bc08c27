"""An LSTM on packed sequences, by oneDNN's kernel for padded ones.

torch takes packed sequences through a dozen operators for each time step. Here each layer gets one
more input, which is 1 in the padding. It shuts the input gate and opens the forget gate, so that
the cell keeps the state with which its sequence ended.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paralleltrain.compat.dispatcher import is_transformed
from paralleltrain.compat.processors import cpu_has_bf16
from paralleltrain.kernels.sizes import rounded_up

# For the input, forget, cell and output gates. No sum of real inputs comes near it.
_GATES = (-1e9, 1e9, 0.0, 0.0)
# The padded batch may be so many times as large as the sequences.
_MOST_PADDING = 5


def lstm(
    data: Tensor,
    batch_sizes: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, Tensor, Tensor] | None:
    if is_transformed() or not _suits(data, batch_sizes, hx, params):
        return None
    directions, per_cell = 1 + bidirectional, 4 if has_biases else 2
    padding = _Padding(batch_sizes)
    hidden, cells = [], []
    for layer in range(layers):
        data = functional.dropout(data, dropout, train) if layer else data
        outputs = []
        for direction in range(directions):
            at = layer * directions + direction
            start = [each[at : at + 1] for each in hx]
            weights = params[at * per_cell : (at + 1) * per_cell]
            output, last, cell = padding.run(data, start, weights, bool(direction), train)
            outputs.append(output)
            hidden.append(last)
            cells.append(cell)
        data = torch.cat(outputs, 1) if bidirectional else outputs[0]
    return data, torch.stack(hidden), torch.cat(cells)


def _suits(
    data: Tensor, batch_sizes: Tensor, hx: Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    return bool(
        torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and type(data) is Tensor
        and data.ndim == 2
        and (not torch.is_autocast_enabled("cpu") or _autocasts_to_fast_bf16())
        and all(each.dtype is torch.float32 for each in (data, *hx, *params))
        and len(hx) == 2
        and hx[0].shape == hx[1].shape  # oneDNN has no projections.
        and data.numel() > 0
        and hx[0].shape[1] == int(batch_sizes[0])
        and len(batch_sizes) * hx[0].shape[1] <= _MOST_PADDING * len(data)
    )


def _autocasts_to_fast_bf16() -> bool:
    """In other types, or without the instructions, oneDNN may have no LSTM and raise."""
    return torch.get_autocast_dtype("cpu") is torch.bfloat16 and cpu_has_bf16()


class _Padding:
    """Where the packed rows lie in a padded batch whose time and batch axes are flattened."""

    def __init__(self, batch_sizes: Tensor) -> None:
        self._steps, self._batch = rounded_up(len(batch_sizes)), int(batch_sizes[0])
        sequences = torch.arange(self._batch, device="cpu")
        is_real = sequences < batch_sizes[:, None]
        lengths, (times, owners) = is_real.sum(0), is_real.nonzero(as_tuple=True)
        self._forwards = times * self._batch + owners
        self._backwards = (lengths[owners] - 1 - times) * self._batch + owners
        self._ends = (lengths - 1) * self._batch + sequences

    def run(
        self, data: Tensor, start: list[Tensor], weights: Sequence[Tensor], back: bool, train: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """One direction of a layer: its packed outputs, and its last hidden state and cell."""
        places, (of_input, *others) = self._backwards if back else self._forwards, weights
        padded = data.new_zeros(self._steps * self._batch, data.shape[1] + 1)
        padded[:, -1] = 1
        padded = padded.index_copy(0, places, functional.pad(data, (0, 1)))
        gates = data.new_tensor(_GATES).repeat_interleave(len(of_input) // 4)
        extended = [torch.cat([of_input, gates[:, None]], 1), *others]
        padded, has_biases = padded.view(self._steps, self._batch, -1), len(weights) == 4
        output, _, cell = torch.lstm(
            padded, start, extended, has_biases, 1, 0.0, train, False, False
        )
        output = output.flatten(0, 1).float()  # Under autocast, too, torch's own gives float32.
        return output.index_select(0, places), output.index_select(0, self._ends), cell.float()

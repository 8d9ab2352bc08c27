"""What a replica tells its sparse embedding tables, which are exchanged row by row."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from paralleltrain.metrics.accumulator import MetricAccumulator
from paralleltrain.state.layout import Entry, RowEntry
from paralleltrain.state.model_state import Key, ModelState
from paralleltrain.sync.flat_buffers import Contribution


class Tables:
    """Serves a model without any. `PlacedTables` and `ReplicatedTables` each fill in their part."""

    needs_every_snapshot = False

    def __contains__(self, key: Key) -> bool:
        return False

    def follow(self, state: ModelState, saved: Mapping[Key, Any]) -> None:
        """Find the tables. `saved` is the strategy's state, or an open round's."""

    def table_of(self, entry: Entry) -> Key | None:
        """The replicated table whose weights or optimizer state this is."""
        return None

    def hook_owners(self) -> list[Any]:
        """The objects that hooks on the model refer to."""
        return []

    def restart(self) -> None:
        """Any row may have been overwritten."""

    def note_gradient(self, key: Key, gradient: torch.Tensor) -> None:
        """Of one that did not come from this worker's backward pass."""

    def take_gradients(self, optimizer: Optimizer) -> None:
        """Just before it steps."""

    def end_step(self, weight: float) -> None:
        """`weight` is what the step counts for."""

    def end_round(self, number: int, weight: float, totals: MetricAccumulator) -> None:
        """Before the workers' vote. The rest of a round's calls follow, in this order."""

    def audit(self) -> bool:
        """Whether the user's code has written to rows that had no gradient."""
        return False

    def forget_snapshots(self) -> None:
        """The snapshot store has a new layout."""

    def changed_rows(self) -> list[torch.Tensor]:
        """End the round's changes, and return the weights that they touched."""
        return []

    def average(self, entries: Sequence[RowEntry], contributions: Sequence[Contribution]) -> None:
        """The rows that any worker has changed."""

    def write_snapshot(self, entries: Sequence[RowEntry], half: int) -> None:
        """Write this worker's share of the agreed rows, and its private ones, to a snapshot."""

    def open_round(self) -> dict[Key, Any]:
        """What a round that ends early needs in order to go on."""
        return {}

    def reopen(self, values: Mapping[Key, Any]) -> None:
        """Go on from what `open_round` returned."""

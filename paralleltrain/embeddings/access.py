"""What a worker is told of the placed tables, and what it needs of the place that holds them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from paralleltrain.errors import NotFiniteError
from paralleltrain.optim.updates import ROW_UPDATES, Settings
from paralleltrain.serialization.tensors import count_not_finite
from paralleltrain.system.shared_memory import Block
from paralleltrain.transport.addresses import Address

SHORTAGE_ADVICE = (
    "Use fewer or narrower rows, an optimizer with less state, or ParameterServer(hosts='remote') "
    "with embeddings.from_factory."
)


class Spec(NamedTuple):
    name: str
    rows: int
    width: int
    dtype: torch.dtype
    #: Its optimizer's key in ROW_UPDATES; None if it is not trained.
    update: str | None

    @property
    def parts(self) -> int:
        """The tensors of its shape: the weights, then the optimizer's."""
        return 1 + (len(ROW_UPDATES[self.update].state) if self.update else 0)

    @property
    def part_bytes(self) -> int:
        return self.rows * self.width * self.dtype.itemsize

    def part_in(self, memory: np.ndarray) -> torch.Tensor:
        """The start of these bytes, as a tensor of its shape."""
        values = torch.from_numpy(memory).view(self.dtype)
        return values[: self.rows * self.width].view(self.rows, self.width)

    def step(
        self, rows: Sequence[torch.Tensor], gradient: torch.Tensor, settings: Settings
    ) -> None:
        """Update copies of some rows of each part."""
        assert self.update is not None
        ROW_UPDATES[self.update].apply(rows, gradient, settings)
        if count_not_finite(rows[0]):
            raise NotFiniteError(
                f"The table {self.name} would no longer be finite, and was left as it is. Lower "
                "the learning rate, clip gradients, or look for a bad batch."
            )


class Endpoint(NamedTuple):
    """Where a server listens: at a path in a private folder, or on TCP."""

    address: str | Address
    #: Other hosts then reach it by the address at which they reach the driver.
    is_on_driver: bool


class Access(NamedTuple):
    specs: list[Spec]
    cache_rows: int | None
    is_for_training: bool
    #: In host memory: each table's parts, and its journal if it is trained.
    blocks: Sequence[Sequence[Block]] = ()
    journals: Sequence[Block | None] = ()
    #: On servers, which take pushes only under the current `session`.
    endpoints: Sequence[Endpoint] = ()
    secret: bytes = b""
    session: int = 0
    timeout_seconds: float = 0.0


class RowStep(NamedTuple):
    """One worker's part of a table's step. The sum over all workers is the gradient."""

    ids: torch.Tensor
    gradient: torch.Tensor
    settings: Settings


class Store(Protocol):
    access: Access
    #: Beyond what the collective counts.
    bytes_sent: int

    def read(self, table: int, ids: torch.Tensor, parts: int = 1) -> list[torch.Tensor]:
        """Copies of these rows as of the last round, from each of the table's first `parts`."""

    def update(self, round_number: int, steps: Mapping[int, RowStep]) -> None:
        """All workers call this together, with the same tables. The round can still be undone."""

    def close(self) -> None: ...


def sizes_in_words(specs: Sequence[Spec]) -> str:
    named = ", ".join(f"{each.name} ({each.rows:,} x {each.width:,})" for each in specs[:5])
    more = f" and {len(specs) - 5} more" * (len(specs) > 5)
    return f"the table{'s' * (len(specs) > 1)} {named}{more}, with any optimizer state,"


class ServerLaunch(NamedTuple):
    """A server's command line, as JSON."""

    address: str | Address
    threads: int
    search_path: list[str]
    #: Holds the socket's name, and goes with the server.
    folder: str
    #: Inherited descriptors: a pipe that ends with the starter, the socket that listens, and a
    #: pipe that holds the secret, which a command line would show to all.
    parent_fd: int
    listener: int
    secret: int
    has_large_model: bool = False

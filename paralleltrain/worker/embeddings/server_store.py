"""A worker's use of tables on parameter servers."""

from collections.abc import Callable, Mapping

import torch

from paralleltrain.embeddings import client
from paralleltrain.embeddings.access import Access, RowStep
from paralleltrain.embeddings.row_kernels import (
    distinct,
    places_in_shard,
    put_rows,
    shard_of,
    take_rows,
)
from paralleltrain.transport.collective import Collective

_GRACE_SECONDS = 2.0


class ServerStore:
    """Of S servers, number `id % S` holds a row, as its row `id // S`.

    Args:
        driver: On a remote host, the address by which that reaches the driver.
    """

    def __init__(
        self,
        access: Access,
        collective: Collective,
        driver: str | None,
        on_wait: Callable[[], None],
    ) -> None:
        self.access, self._collective = access, collective
        addresses = [
            address._replace(host=driver)
            if driver and is_there and not isinstance(address, str)
            else address
            for address, is_there in access.endpoints
        ]
        # A push also waits for the other workers', and the driver must find a silent one first.
        timeout = 2 * access.timeout_seconds + _GRACE_SECONDS
        self._client = client.ServerClient(addresses, access.secret, timeout, on_wait)
        self.bytes_sent = 0

    def read(self, table: int, ids: torch.Tensor, parts: int = 1) -> list[torch.Tensor]:
        servers, spec = len(self._client), self.access.specs[table]
        found, places = distinct(ids)
        shares = [places_in_shard(found, server, servers) for server in range(servers)]
        answers = self._ask(
            [["pull", table, found.index_select(0, each) // servers, parts] for each in shares]
        )
        rows = [torch.empty(len(found), spec.width, dtype=spec.dtype) for _ in range(parts)]
        for share, answer in zip(shares, answers, strict=True):
            for part, values in zip(rows, answer, strict=True):
                put_rows(part, share, values)
        return [take_rows(each, places) for each in rows]

    def update(self, round_number: int, steps: Mapping[int, RowStep]) -> None:
        servers, collective = len(self._client), self._collective
        heading = ["push", self.access.session, round_number, collective.rank, collective.size]
        requests = []
        for server in range(servers):
            shares = []
            for table, step in steps.items():
                ids, gradient = shard_of(step.ids, step.gradient, server, servers)
                shares.append([table, ids // servers, gradient, step.settings])
            requests.append([*heading, shares])
        self._ask(requests)

    def _ask(self, requests: list[list[object]]) -> list[list[torch.Tensor]]:
        answers = self._client.ask(dict(enumerate(requests)))
        self.bytes_sent += self._client.bytes_sent
        self._client.bytes_sent = 0
        return answers

    def close(self) -> None:
        self._client.close()

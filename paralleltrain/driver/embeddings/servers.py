"""Tables on parameter servers. A segment's end brings the rows that it changed to the driver."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.embeddings import client
from paralleltrain.embeddings.access import Access, Endpoint
from paralleltrain.embeddings.pieces import checksum_of_rows, pieces
from paralleltrain.embeddings.placements import ParameterServer
from paralleltrain.errors import ParallelTrainError, ServerError
from paralleltrain.launch import processes
from paralleltrain.launch.pool import Pool, release_if_own
from paralleltrain.launch.servers import Started, start_server
from paralleltrain.launch.slots import START_SECONDS
from paralleltrain.protocol import host_messages
from paralleltrain.serialization import wire
from paralleltrain.state.model_state import Key, ModelState
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address


class _ServerGroup:
    """The server processes. This host's end with it, and another host's with its connection."""

    def __init__(self, wishes: ParameterServer, pool: Pool) -> None:
        self.secret, self.endpoints = keys.new_secret(), []
        self._local: dict[int, Started] = {}
        resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, release_if_own, resources, os.getpid())
        local, *remote = pool.hosts
        hosts = {"local": [local], "remote": remote, "all": [local, *remote]}[wishes.hosts]
        if not hosts:
            raise ParallelTrainError(
                "ParameterServer(hosts='remote') has no remote host to run on. Raise "
                "min_workers in listen(), so that a call waits for one."
            )
        self.hosts = list(itertools.islice(itertools.cycle(hosts), wishes.servers))
        addresses = {host: self._start_remote(host, pool) for host in set(self.hosts) - {local}}
        for number, host in enumerate(self.hosts):
            if host is local:
                self._local[number] = start_server(pool.interface, self.secret, resources)
            address = self._local[number].address if host is local else addresses[host].pop(0)
            self.endpoints.append(Endpoint(address, host is local))
        self.timeout_seconds = pool.placement.timeout_seconds
        self.lines = client.ServerClient(
            [each.address for each in self.endpoints], self.secret, self.timeout_seconds
        )
        resources.callback(self.lines.close)

    def _start_remote(self, host: Any, pool: Pool) -> list[Address]:
        ports: list[int] = []
        count = self.hosts.count(host)
        host.ask(ports.extend, host_messages.SERVERS, count, host.interface, self.secret)
        pool.wait_for_hosts()
        if len(ports) != count:
            raise ParallelTrainError(f"Host {host.name} left before it had started its servers.")
        return [Address(host.interface, int(port)) for port in ports]

    @property
    def pids(self) -> list[int]:
        return [each.process.pid for each in self._local.values()]

    def explained(self, error: ServerError) -> ServerError:
        if (started := self._local.get(error.server)) is None:
            return ServerError(error.server, f"on {self.hosts[error.server].name} {error.fate}")
        process, fate = started.process, error.fate
        if processes.has_ended(process):
            fate = processes.cause_of_death(process.returncode)
        return ServerError(error.server, f"(pid {process.pid}) {fate}")


class ServerTableManager(TableManager):
    _servers: _ServerGroup | None = None
    _sessions = 0
    #: Once a server is lost, the others' rows are of no use either.
    _loss: ServerError | None = None

    @property
    def _wishes(self) -> ParameterServer:
        assert isinstance(self._job.table_placement, ParameterServer)
        return self._job.table_placement

    def start(self, pool: Pool) -> None:
        super().start(pool)
        if self._wishes.hosts == "local":
            self._ensure_servers()

    def _ensure_servers(self) -> None:
        if self._servers is None or (self._parts and not self._is_whole()):
            self._end_servers()
            self._servers = _ServerGroup(self._wishes, self._pool)
            self.server_pids = self._servers.pids

    def reopen(self, state: ModelState, slots: Iterable[Mapping[Key, Any]]) -> None:
        self._ensure_servers()  # First, as losing a host in this ends the load with no `settle`.
        super().reopen(state, slots)

    def refresh(self, pool: Pool) -> bool:
        self._ensure_servers()
        return super().refresh(pool)

    def _publish(self) -> None:
        with self._talking(least_seconds=START_SECONDS) as lines:
            self._upload(lines)
        self._checksums = self._read_checksums()

    def _is_whole(self) -> bool:
        """One that was lost while idle held nothing that the driver lacks."""
        with contextlib.suppress(ServerError), self._talking() as lines:
            lines.ask_all(client.PING)
            return True
        return False

    def _upload(self, lines: client.ServerClient) -> None:
        servers = len(lines)
        for server in range(servers):
            shapes = [
                [name, len(range(server, rows, servers)), width, wire.dtype_name(dtype), update]
                for name, rows, width, dtype, update in self._specs
            ]
            lines.ask({server: [client.CREATE, *shapes]})
            for table, parts in enumerate(self._parts):
                for number, part in enumerate(parts):
                    for start, rows in pieces(part[server::servers]):
                        lines.ask({server: [client.WRITE, table, number, start, rows]})

    def access(self, is_for_training: bool) -> Access:
        assert self._servers is not None
        if is_for_training:
            self._sessions += 1
            with self._talking() as lines:
                lines.ask_all(client.BEGIN, self._sessions)
        return Access(
            self._specs,
            self._wishes.vocab_cache_size,
            is_for_training,
            endpoints=self._servers.endpoints,
            secret=self._servers.secret,
            session=self._sessions,
            timeout_seconds=self._servers.timeout_seconds,
        )

    def settle(self, committed: int, is_cut_short: bool) -> None:
        with self._talking() as lines:
            if is_cut_short:
                lines.ask_all(client.BEGIN, None)
            lines.ask_all(client.SETTLE, committed)
            for table, server in itertools.product(range(len(self._parts)), range(len(lines))):
                while len((changed := lines.ask({server: [client.CHANGES, table]})[0])[0]):
                    self._write(table, changed[0] * len(lines) + server, changed[1])
        super().settle(committed, is_cut_short)

    def _write(self, table: int, ids: Any, rows: Sequence[Any]) -> None:
        assert self._checksums is not None
        checksums = self._checksums[table]
        for number, (part, new) in enumerate(zip(self._parts[table], rows, strict=True)):
            change = checksum_of_rows(ids, new) - checksum_of_rows(ids, part.index_select(0, ids))
            checksums[number] = (checksums[number] + change) % 2**64
            part.index_copy_(0, ids, new)

    @contextlib.contextmanager
    def _talking(self, least_seconds: float = 0.0) -> Iterator[client.ServerClient]:
        servers = self._servers
        assert servers is not None
        if self._loss is not None:
            raise self._loss
        servers.lines.timeout_seconds = max(least_seconds, servers.timeout_seconds)
        try:
            yield servers.lines
        except ServerError as error:
            self._loss = servers.explained(error)
            raise self._loss from None

    def close(self) -> None:
        super().close()
        self._end_servers()

    def _end_servers(self) -> None:
        if self._servers is not None:
            self._servers.close()
        self._servers, self._loss, self._parts, self.server_pids = None, None, [], []

"""Tables on parameter servers. A segment's end brings the rows that it changed to the driver."""

import contextlib
import itertools
import subprocess
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paralleltrain.driver.embeddings.manager import TableManager
from paralleltrain.embeddings import client
from paralleltrain.embeddings.access import Access, Endpoint
from paralleltrain.embeddings.pieces import checksum_of_rows, pieces
from paralleltrain.embeddings.placements import ParameterServer
from paralleltrain.errors import ParallelTrainError, ServerError
from paralleltrain.launch import processes
from paralleltrain.launch.pool import Pool
from paralleltrain.launch.processes import start_server
from paralleltrain.protocol import host_messages
from paralleltrain.serialization.tensors import dtype_name
from paralleltrain.state.model_state import Key, ModelState
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address


class _ServerGroup:
    """The server processes. This host's end with it, and another host's with its connection."""

    def __init__(self, placement: ParameterServer, pool: Pool) -> None:
        self.secret, self.endpoints = keys.new_secret(), []
        self.local: dict[int, subprocess.Popen[bytes]] = {}
        self._loss: ServerError | None = None
        resources, self.close = processes.owned_by(self)
        local, *remote = pool.hosts
        hosts = {"local": [local], "remote": remote, "all": [local, *remote]}[placement.hosts]
        if not hosts:
            raise ParallelTrainError(
                "ParameterServer(hosts='remote') has no remote host to run on. Raise "
                "min_workers in listen(), so that a call waits for one."
            )
        self.hosts = list(itertools.islice(itertools.cycle(hosts), placement.servers))
        addresses = {host: self._start_remote(host, pool) for host in set(self.hosts) - {local}}
        address: str | Address
        for number, host in enumerate(self.hosts):
            if host is local:
                address, self.local[number] = start_server(pool.interface, self.secret, resources)
            else:
                address = addresses[host].pop(0)
            self.endpoints.append(Endpoint(address, host is local))
        self.timeout_seconds = pool.placement.timeout_seconds
        self._connection = client.ServerClient(
            [each.address for each in self.endpoints], self.secret, self.timeout_seconds
        )
        resources.callback(self._connection.close)

    def _start_remote(self, host: Any, pool: Pool) -> list[Address]:
        ports: list[int] = []
        count = self.hosts.count(host)
        host.ask(ports.extend, host_messages.SERVERS, count, host.interface, self.secret)
        pool.wait_for_hosts()
        if len(ports) != count:
            raise ParallelTrainError(f"Host {host.name} left before it had started its servers.")
        return [Address(host.interface, int(port)) for port in ports]

    @contextlib.contextmanager
    def connected(self, least_seconds: float = 0.0) -> Iterator[client.ServerClient]:
        """Once a server is lost, the others' rows are of no use either, and this always raises."""
        if self._loss is not None:
            raise self._loss
        self._connection.timeout_seconds = max(least_seconds, self.timeout_seconds)
        try:
            yield self._connection
        except ServerError as error:
            number, cause = error.args
            if process := self.local.get(number):
                cause = f"(pid {process.pid}) {processes.cause_of_death(process) or cause}"
            else:
                cause = f"on {self.hosts[number].name} {cause}"
            self._loss = ServerError(number, cause)
            raise self._loss from None


class ServerTableManager(TableManager):
    _servers: _ServerGroup | None = None
    _sessions = 0

    @property
    def _placement(self) -> ParameterServer:
        assert isinstance(self._job.table_placement, ParameterServer)
        return self._job.table_placement

    def start(self, pool: Pool) -> None:
        super().start(pool)
        if self._placement.hosts == "local":
            self._ensure_servers()

    def _ensure_servers(self) -> None:
        if self._servers is None or (self._parts and not self._all_respond()):
            self._end_servers()
            self._servers = _ServerGroup(self._placement, self._pool)
            self.server_pids = [each.pid for each in self._servers.local.values()]

    def reopen(self, state: ModelState, slots: Iterable[Mapping[Key, Any]]) -> None:
        self._ensure_servers()  # First, as losing a host in this ends the load with no `commit`.
        super().reopen(state, slots)

    def refresh(self, pool: Pool) -> bool:
        self._ensure_servers()
        return super().refresh(pool)

    def _publish(self) -> None:
        with self._group.connected(least_seconds=processes.START_SECONDS) as connection:
            self._upload(connection)
        self._checksums = self._read_checksums()

    def _all_respond(self) -> bool:
        """One that was lost while idle held nothing that the driver lacks."""
        with contextlib.suppress(ServerError), self._group.connected() as connection:
            connection.ask_all("ping")
            return True
        return False

    def _upload(self, connection: client.ServerClient) -> None:
        servers = len(connection)
        for server in range(servers):
            shapes = [
                [name, len(range(server, rows, servers)), width, dtype_name(dtype), update]
                for name, rows, width, dtype, update in self._specs
            ]
            connection.ask({server: ["create", *shapes]})
            for table, parts in enumerate(self._parts):
                for number, part in enumerate(parts):
                    for start, rows in pieces(part[server::servers]):
                        connection.ask({server: ["write", table, number, start, rows]})

    def access(self, is_for_training: bool) -> Access:
        if is_for_training:
            self._sessions += 1
            with self._group.connected() as connection:
                connection.ask_all("begin", self._sessions)
        return Access(
            self._specs,
            self._placement.vocab_cache_size,
            is_for_training,
            endpoints=self._group.endpoints,
            secret=self._group.secret,
            session=self._sessions,
            timeout_seconds=self._group.timeout_seconds,
        )

    def commit(self, committed: int, is_cut_short: bool) -> None:
        with self._group.connected() as connection:
            if is_cut_short:
                connection.ask_all("begin", None)
            connection.ask_all("roll_back_to", committed)
            for table, server in itertools.product(range(len(self._parts)), range(len(connection))):
                while len((changed := connection.ask({server: ["changes", table]})[0])[0]):
                    self._write(table, changed[0] * len(connection) + server, changed[1])
        super().commit(committed, is_cut_short)

    def _write(self, table: int, ids: Any, rows: Sequence[Any]) -> None:
        assert self._checksums is not None
        checksums = self._checksums[table]
        for number, (part, new) in enumerate(zip(self._parts[table], rows, strict=True)):
            change = checksum_of_rows(ids, new) - checksum_of_rows(ids, part.index_select(0, ids))
            checksums[number] = (checksums[number] + change) % 2**64
            part.index_copy_(0, ids, new)

    @property
    def _group(self) -> _ServerGroup:
        assert self._servers is not None
        return self._servers

    def close(self) -> None:
        super().close()
        self._end_servers()

    def _end_servers(self) -> None:
        if self._servers is not None:
            self._servers.close()
        self._servers, self._parts, self.server_pids = None, [], []

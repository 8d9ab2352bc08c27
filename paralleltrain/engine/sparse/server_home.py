"""Tables on parameter servers. A stretch's end brings the rows that it changed to the caller."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paralleltrain.embeddings.placements import ParameterServer
from paralleltrain.engine import processes, protocol
from paralleltrain.engine.pool import Pool, release_if_own
from paralleltrain.engine.slots import START_SECONDS
from paralleltrain.engine.sparse import line
from paralleltrain.engine.sparse.access import Access, Endpoint
from paralleltrain.engine.sparse.home import Home
from paralleltrain.engine.sparse.launching import Started, start_server
from paralleltrain.engine.sparse.pieces import checksum_of_rows, pieces
from paralleltrain.engine.state import Key, TrainedState
from paralleltrain.errors import ParallelTrainError, ServerError
from paralleltrain.transport import keys, wire
from paralleltrain.transport.addresses import Address


class _Fleet:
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
        self.lines = line.Lines(
            [each.address for each in self.endpoints], self.secret, self.timeout_seconds
        )
        resources.callback(self.lines.close)

    def _start_remote(self, host: Any, pool: Pool) -> list[Address]:
        ports: list[int] = []
        count = self.hosts.count(host)
        host.ask(ports.extend, protocol.SERVERS, count, host.interface, self.secret)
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


class ServerHome(Home):
    _fleet: _Fleet | None = None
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
        if self._fleet is None or (self._parts and not self._is_whole()):
            self._end_servers()
            self._fleet = _Fleet(self._wishes, self._pool)
            self.server_pids = self._fleet.pids

    def reopen(self, state: TrainedState, slots: Iterable[Mapping[Key, Any]]) -> None:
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
        """One that was lost while idle held nothing that the caller lacks."""
        with contextlib.suppress(ServerError), self._talking() as lines:
            lines.ask_all(line.PING)
            return True
        return False

    def _upload(self, lines: line.Lines) -> None:
        servers = len(lines)
        for server in range(servers):
            shapes = [
                [name, len(range(server, rows, servers)), width, wire.dtype_name(dtype), update]
                for name, rows, width, dtype, update in self._specs
            ]
            lines.ask({server: [line.CREATE, *shapes]})
            for table, parts in enumerate(self._parts):
                for number, part in enumerate(parts):
                    for start, rows in pieces(part[server::servers]):
                        lines.ask({server: [line.WRITE, table, number, start, rows]})

    def access(self, is_for_training: bool) -> Access:
        assert self._fleet is not None
        if is_for_training:
            self._sessions += 1
            with self._talking() as lines:
                lines.ask_all(line.BEGIN, self._sessions)
        return Access(
            self._specs,
            self._wishes.vocab_cache_size,
            is_for_training,
            endpoints=self._fleet.endpoints,
            secret=self._fleet.secret,
            session=self._sessions,
            timeout_seconds=self._fleet.timeout_seconds,
        )

    def settle(self, committed: int, is_cut_short: bool) -> None:
        with self._talking() as lines:
            if is_cut_short:
                lines.ask_all(line.BEGIN, None)
            lines.ask_all(line.SETTLE, committed)
            for table, server in itertools.product(range(len(self._parts)), range(len(lines))):
                while len((changed := lines.ask({server: [line.CHANGES, table]})[0])[0]):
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
    def _talking(self, least_seconds: float = 0.0) -> Iterator[line.Lines]:
        fleet = self._fleet
        assert fleet is not None
        if self._loss is not None:
            raise self._loss
        fleet.lines.timeout_seconds = max(least_seconds, fleet.timeout_seconds)
        try:
            yield fleet.lines
        except ServerError as error:
            self._loss = fleet.explained(error)
            raise self._loss from None

    def close(self) -> None:
        super().close()
        self._end_servers()

    def _end_servers(self) -> None:
        if self._fleet is not None:
            self._fleet.close()
        self._fleet, self._loss, self._parts, self.server_pids = None, None, [], []

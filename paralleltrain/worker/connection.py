"""A worker's connection to the driver."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from paralleltrain.protocol import envelopes, messages
from paralleltrain.protocol.control_block import WorkerStatus
from paralleltrain.serialization import wire
from paralleltrain.state.layout import Layout
from paralleltrain.system.shared_memory import Block, map_block
from paralleltrain.transport.zeromq import open_socket

_WAIT_MS = 100
_REPORT_SECONDS = 0.1


class DriverConnection:
    """Receives commands, and reports progress as seldom as keeps them coming.

    Its waits last as long as the driver lives, and call `on_wait` several times a second; one
    that also depends on other workers calls `on_blocked`.
    """

    def __init__(
        self,
        context: zmq.Context,
        launch: messages.Launch,
        status: WorkerStatus,
        on_wait: Callable[[], None],
        on_blocked: Callable[[], None],
    ) -> None:
        self._socket = open_socket(context, zmq.XSUB)
        self._sender = envelopes.SENDER.pack(envelopes.REPLY, launch.slot, launch.identity)
        self._file, self._status = launch.file, status
        #: A replacement hears the commands of a group before it joins one.
        self._is_member = bool(launch.endpoints)
        #: Another worker tells the driver how many steps the group has done.
        self.is_quiet = False
        self._on_wait = on_wait
        self._on_blocked = on_blocked
        self._commands: deque[Any] = deque()
        self._steps_done = 0
        self._steps_waiting = 0
        #: Round ends that have arrived, and have not been handed out.
        self.rounds_waiting = 0
        self._results: list[Any] = []
        self._report_due = 0.0
        self._connect(launch)

    def _connect(self, launch: messages.Launch) -> None:
        """It waits, as the socket's name goes once the worker has started."""
        with self._socket.get_monitor_socket(zmq.EVENT_CONNECTED) as monitor:
            self._socket.connect(messages.endpoint(launch.folder))
            self._wait_for(monitor)
            self._socket.disable_monitor()
        for topic in (envelopes.GROUP, envelopes.topic_of(launch.identity)):
            self._socket.send(envelopes.subscription(topic))

    def next_command(self) -> Any:
        if self._steps_done:
            # Ask for more when half is used up, so that it arrives before the rest is.
            if self._steps_done >= self._steps_waiting:
                while self._socket.poll(0):
                    self._receive()
            if self._steps_done >= self._steps_waiting:
                self._report()
        if self._results and time.monotonic() >= self._report_due:
            self._report()
        while not self._commands:
            self._report()
            self._receive()
        command = self._commands.popleft()
        self.rounds_waiting -= type(command) is messages.EndRound
        if type(command) is messages.Step:
            self._steps_waiting -= 1
            self._steps_done += 1
        return command

    def expects_round(self, deadline: float) -> bool:
        """Whether another follows in this segment. If none has come, it waits until `deadline`."""
        while not self._commands and (left := deadline - time.perf_counter()) > 0:
            self._report()
            if self._socket.poll(min(_WAIT_MS, math.ceil(left * 1000))):
                self._receive()
            self._on_blocked()
        return bool(self.rounds_waiting or self._steps_waiting)

    def next_steps(self, count: int) -> list[messages.Step]:
        """Up to so many that have arrived, and have nothing but rounds' ends before them."""
        usual = (messages.Step, messages.EndRound)
        commands = itertools.takewhile(lambda each: type(each) in usual, self._commands)
        return list(itertools.islice((e for e in commands if type(e) is messages.Step), count))

    def add_result(self, number: int, result: Any) -> None:
        """It goes with the next report, and must not change meanwhile."""
        self._results.append([number, result])

    def send(self, *reply: Any) -> None:
        self._report()
        self._socket.send(self._sender + wire.encode(list(reply)))

    def request_layout(self, round_number: int, manifest: list[Any]) -> Layout:
        self.send(messages.MANIFEST, round_number, manifest)
        while not (self._commands and type(self._commands[0]) is messages.Relayout):
            if self._socket.poll(_WAIT_MS):
                self._receive()
            self._on_blocked()
        return self._commands.popleft().layout

    def _report(self) -> None:
        if self._results or (self._steps_done and not self.is_quiet):
            report = [messages.PROGRESS, self._steps_done, self._results]
            self._socket.send(self._sender + wire.encode(report))
        if self._results:
            self._report_due = time.monotonic() + _REPORT_SECONDS
        self._steps_done, self._results = 0, []

    def _receive(self) -> None:
        self._wait_for(self._socket)
        for command in self._open(self._socket.recv(), self._socket.recv(copy=False).buffer):
            self._is_member |= type(command) is messages.JoinGroup
            if type(command) is messages.Relayout:
                self._commands.appendleft(command)
            else:
                self._commands.append(command)
                self._steps_waiting += type(command) is messages.Step
                self.rounds_waiting += type(command) is messages.EndRound

    def _open(self, topic: bytes, data: memoryview) -> list[Any]:
        if topic.startswith(envelopes.GROUP) and not self._is_member:
            return []
        if topic != envelopes.GROUP_IN_FILE:
            return messages.load(data)
        number, *block = envelopes.PLACE.unpack(data)
        commands = messages.load(map_block(self._file, Block(*block)).data)
        self._status.note_read(number)
        return commands

    def _wait_for(self, socket: zmq.Socket) -> None:
        while not socket.poll(_WAIT_MS):
            self._on_wait()

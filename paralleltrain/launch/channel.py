"""A host's end of the connection to its workers."""

from collections import deque
from collections.abc import Iterator, Sequence

import zmq

from paralleltrain.protocol import envelopes
from paralleltrain.protocol.control_block import ControlBlock
from paralleltrain.system.shared_memory import Block, SharedFile
from paralleltrain.transport.zeromq import open_socket

_READABLE = int(zmq.POLLIN)
# ZeroMQ's thread writes a message once for each worker, so longer ones go through shared memory.
_MOST_FANNED_OUT_BYTES = 4096


class Channel:
    """Each worker gets its own commands and the group's in the order in which they were sent."""

    def __init__(self, context: zmq.Context, file: SharedFile, control_block: ControlBlock) -> None:
        self.socket = open_socket(context, zmq.XPUB)
        self._file, self._control_block = file, control_block
        self._slots: Sequence[int] = range(len(control_block.statuses))
        self._written = 0
        #: The messages in the shared file, by their numbers. Members say which they have read.
        self._held: deque[tuple[int, Block]] = deque()

    def begin_group(self, slots: Sequence[int]) -> None:
        """No worker may be in an earlier group."""
        self._slots = slots
        while self._held:
            self._file.release(self._held.popleft()[1])

    def send(self, identity: int, commands: bytes) -> None:
        self._publish(envelopes.topic_of(identity), commands)

    def send_to_group(self, commands: bytes) -> None:
        if len(commands) <= _MOST_FANNED_OUT_BYTES:
            return self._publish(envelopes.GROUP, commands)
        block = self._block_for(len(commands))
        self._written += 1
        self._held.append((self._written, block))
        self._file.write(block.offset, memoryview(commands))
        return self._publish(envelopes.GROUP_IN_FILE, envelopes.PLACE.pack(self._written, *block))

    def replies(self) -> Iterator[tuple[int, int, bytes]]:
        """Those that have arrived, each after its sender's slot and identity."""
        while int(self.socket.getsockopt(zmq.EVENTS)) & _READABLE:
            if (message := self.socket.recv()).startswith(envelopes.REPLY):
                _, slot, identity = envelopes.SENDER.unpack_from(message)
                yield slot, identity, message[envelopes.SENDER.size :]

    def free_memory(self) -> None:
        for block in self._take_read():
            self._file.release(block)

    def _take_read(self) -> list[Block]:
        if not self._held:
            return []
        last, blocks = self._control_block.read_by_all(self._slots), []
        while self._held and self._held[0][0] <= last:
            blocks.append(self._held.popleft()[1])
        return blocks

    def _block_for(self, size: int) -> Block:
        """One that has been read if it is large enough, as new pages cost more than the copy."""
        blocks = sorted(self._take_read(), key=lambda each: each.size)
        reused = blocks.pop() if blocks and blocks[-1].size >= size else None
        for block in blocks:
            self._file.release(block)
        return reused or self._file.allocate(size + size // 8)

    def _publish(self, topic: bytes, data: bytes) -> None:
        self.socket.send(topic, zmq.SNDMORE)
        # Copied, since copy=False makes pyzmq start a thread that it never ends.
        self.socket.send(data)

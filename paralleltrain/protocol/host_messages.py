"""What the driver and a remote host's agent say to each other, once CURVE has authenticated them.

`transport.messaging` frames them. HELLO and REFUSED hold only msgpack's own types, and never change
their first fields, so that any two versions can name their mismatch.
"""

import os
import platform
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from paralleltrain.transport.messaging import PIECE_BYTES, pack
from paralleltrain.version import __version__

VERSION = 10

# From the agent.
#: [versions, its name, its address, the driver's as it dialled that, workers, any on a CPU?]
HELLO = "hello"
#: [slot, identity, the worker's reply]
REPLY = "reply"
#: [slot, identity, pid, cause, advice, the batch's position or None]
LOST = "lost"
#: [value]; for COMMITTED, READ, ANNOUNCE and SERVERS, in their order
ANSWER = "answer"
#: [text for the driver's log]
NOTICE = "notice"
#: []. LEAVING also answers GOODBYE.
ALIVE, LEAVING = "alive", "leaving"

# From the driver.
#: [transport, timeout in seconds, modules to import, their search path, own modules' digests]
WELCOME = "welcome"
#: [the reason]. After START_AGAIN, the agent ends its workers and says HELLO on a new connection.
REFUSED, START_AGAIN = "refused", "start again"
#: [slot, identity, pickled commands]
COMMANDS = "commands"
#: [pickled commands], for all of the host's members
GROUP_COMMANDS = "group commands"
#: [[[slot, identity], ...]]
BEGIN_GROUP = "begin group"
#: [offset, size] in the shared file. READ is answered with the bytes.
RESERVE, RELEASE, READ = "reserve", "release", "read"
#: [offset, bytes]
WRITE = "write"
#: [slots]; answered with their last whole round, and its half of the snapshot store
COMMITTED = "committed"
#: [how many, interface, their secret]; they replace any earlier ones. Answered with their ports
SERVERS = "servers"
#: [whether its workers are to vote for a stop]; from a driver that has none of its own to do so
STOP = "stop"
#: [bytes]
ANNOUNCE = "announce"
#: [whether the run has been interrupted, so that its script may be started again]
GOODBYE = "goodbye"
#: []
PING, DISBAND = "ping", "disband"


def versions() -> dict[str, str]:
    """What must agree, since code and commands travel as pickles."""
    return {
        "the protocol": str(VERSION),
        "paralleltrain": __version__,
        "Python": f"{platform.python_implementation()} {'.'.join(map(str, sys.version_info[:2]))}",
        "torch": str(torch.__version__).partition("+")[0],
        "the byte order": sys.byteorder,
    }


def mismatches(theirs: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {theirs.get(name)} on the worker's host, and {own} on the driver's"
        for name, own in versions().items()
        if theirs.get(name) != own
    ]


def answer_to_read(fd: int, offset: int, size: int) -> Iterator[bytes]:
    """Read only as its turn comes, so that a large state makes no long silence."""
    yield pack(ANSWER, os.pread(fd, size, offset))


def writes(fd: int, offset: int, size: int) -> Iterator[bytes]:
    step = PIECE_BYTES - 64
    for start in range(offset, offset + size, step):
        yield pack(WRITE, start, os.pread(fd, min(step, offset + size - start), start))

"""How commands and replies are addressed on the socket between a host and its workers.

The host publishes commands, so that one send reaches a whole group. Replies go up the same
connection, behind the worker's subscriptions: a worker that has said READY misses nothing.
"""

import struct

#: The topics of the group: its commands themselves, or a `PLACE` in the host's shared file.
GROUP, GROUP_IN_FILE = b"*", b"*@"
#: The message's number, and its block's offset and size.
PLACE = struct.Struct("<qqq")
#: Begins a reply: `REPLY`, the slot and the identity. ZeroMQ's own messages begin with 0 or 1.
SENDER, REPLY = struct.Struct("<cqq"), b"#"


def topic_of(identity: int) -> bytes:
    """Topics match by prefix, so it has an end."""
    return b"%d." % identity


def subscription(topic: bytes) -> bytes:
    return b"\x01" + topic

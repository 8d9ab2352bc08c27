"""What the driver and a worker say to each other.

Commands go to a worker as a pickled list, and are carried out in order. Replies come back in the
wire format as `[kind, *fields]`: the driver unpickles nothing.
"""

import pickle
from typing import Any, NamedTuple

import cloudpickle

from paralleltrain.embeddings.access import Access
from paralleltrain.protocol.object_store import ObjectRef
from paralleltrain.protocol.runtime_env import RuntimeEnv
from paralleltrain.protocol.synchronous import SynchronousMemory
from paralleltrain.state.layout import Layout
from paralleltrain.system.shared_memory import Block
from paralleltrain.transport.addresses import Address


class Launch(NamedTuple):
    """A worker's command line, as JSON."""

    slot: int
    slots: int
    identity: int
    device: str
    #: Whether flat buffers lie on that device, where they can.
    flat_buffers_on_device: bool
    threads: int
    has_large_model: bool
    transport: str
    #: The longest that the driver lets any worker be silent.
    timeout_seconds: float
    #: As in Connect, for a group of this host alone, which others may join later.
    trusts_network: bool
    search_path: list[str]
    #: A private folder for the sockets' names, which goes once all are connected.
    folder: str
    #: Inherited descriptors: a pipe that ends with the driver, the shared file, and the one that
    #: commands refer to. On a remote host, that is another: the mirror of the driver's.
    parent_fd: int
    file: int
    store: int
    control_block: tuple[int, int]
    #: For the shared-memory transport; otherwise there are no doorbells.
    mailboxes: tuple[int, int]
    doorbells: list[tuple[int, int]]
    spin_seconds: float
    #: Where each slot listens, on the ZeroMQ transport. Empty for a replacement.
    endpoints: list[str]
    #: Modules for a replacement to import before it is ready.
    preload: list[str]


def endpoint(folder: str, name: object = "driver") -> str:
    return f"ipc://{folder}/{name}"


class LeaveGroup(NamedTuple):
    """Follows the disbanding of a group, and ends the commands to skip. Answered by LEFT."""


class JoinGroup(NamedTuple):
    """From a worker's own host: form a collective with its other members."""

    slots: list[int]
    #: It holds the endpoints, and goes once all are connected.
    folder: str
    endpoints: list[str]


class Listen(NamedTuple):
    """To each host's first member, if there are several hosts. Answered with the port."""

    #: The group's own.
    secret: bytes
    interface: str
    #: The hosts are a cluster's ranks, of which several may be on one machine.
    shares_machines: bool


class Connect(NamedTuple):
    #: Each host's number of members, and which host this is.
    sizes: list[int]
    host: int
    addresses: list[Address]
    flat_buffers_on_device: bool
    #: Devices may exchange unencrypted.
    trusts_network: bool


class LoadTraining(NamedTuple):
    runtime_env: RuntimeEnv
    ref: ObjectRef
    tables: Access | None
    memory: SynchronousMemory | None
    slow_imports: list[str]
    is_checkpointed: bool


class CheckReplica(NamedTuple):
    """Answered with whether the replica can take an update."""


class UpdateReplica(NamedTuple):
    runtime_env: RuntimeEnv
    ref: ObjectRef
    is_checkpointed: bool


class LoadDataset(NamedTuple):
    """The Fetcher for the index lists of training steps."""

    ref: ObjectRef


class RestoreCoverage(NamedTuple):
    """What the trials of the last group's replicas had seen."""

    encoded: str


class Step(NamedTuple):
    #: Of its first batch, in the pass.
    position: int
    seed: int
    #: For each batch, its indices in the data set (perhaps `index_lists.packed`), or its pickle.
    contents: list[list[Any] | bytearray | bytes]
    #: Hyperparameters to set first, by (optimizer, group, name).
    settings: dict[tuple[int, int, str], Any] | None
    timed: bool
    #: Under full_batch, which part of each batch to take, and of how many.
    part: tuple[int, int] | None


#: A Step's `part` on its way to a whole group. Each worker puts its rank and their number there.
OWN_PART = (-1, -1)


class EndRound(NamedTuple):
    number: int
    #: A round without batches, in which the strategy gives up what it has held back.
    is_flush: bool = False
    #: An unbroken run would not end this round: keep the state from before it, for EndSegment.
    is_early: bool = False
    #: The driver has no memory for more uncommitted batches.
    needs_snapshot: bool = False


class BeginProfile(NamedTuple):
    """Comes before a fit's first timed step."""

    operators: bool
    sync_gpu: bool


class EndProfile(NamedTuple):
    """Answered with the operators' times."""


class Relayout(NamedTuple):
    """Answers MANIFEST, ahead of the commands that are waiting."""

    layout: Layout


class EndSegment(NamedTuple):
    """Ends a segment of training. A worker that has stopped skips everything up to this."""

    audit: bool


class SegmentResult(NamedTuple):
    """A worker's answer to EndSegment."""

    #: A tensor that was taken to be constant has changed, and the workers must agree on it.
    needs_round: bool
    #: What has changed of the hyperparameters (told by worker 0 only), and of the local state.
    settings: dict[Any, Any]
    local_state: dict[Any, Any]
    #: An encoded OpenRound, if a round has ended early.
    open_round: bytes | None
    timings: list[Any] | None
    #: For the driver to log, where its user sees them.
    warnings: list[str]


class BeginTask(NamedTuple):
    """Steps now go to an evaluation or a prediction, which leaves the replica alone."""

    runtime_env: RuntimeEnv
    ref: ObjectRef
    dataset: ObjectRef | None
    tables: Access | None
    #: The replica is of no more use, and is to make room on its device.
    drops_replica: bool


class EndTask(NamedTuple):
    """Answered with whether the task has written to weights that it borrowed from the replica."""


class Unload(NamedTuple):
    pass


class Exit(NamedTuple):
    pass


# The commands of every step go as plain containers, which pickle without a call into Python.
_PLAIN: dict[type, Any] = {Step: tuple, EndRound: list}
_NAMED: dict[type, Any] = {plain: named for named, plain in _PLAIN.items()}


def dump(commands: list[Any]) -> bytes:
    return cloudpickle.dumps([_PLAIN[type(c)](c) if type(c) in _PLAIN else c for c in commands])


def load(data: Any) -> list[Any]:
    return [_NAMED[type(c)]._make(c) if type(c) in _NAMED else c for c in pickle.loads(data)]


def blocks_in(commands: list[Any]) -> tuple[list[Block], list[Block]]:
    """The parts of the shared file that the commands read, and those that they write to."""
    fields = [field for command in commands if type(command) is not Step for field in command]
    buckets = [bucket for each in fields if type(each) is Layout for bucket in each.buckets]
    tables = [b for each in fields if type(each) is Access for parts in each.blocks for b in parts]
    gradients = [f.gradients for f in fields if type(f) is SynchronousMemory and f.gradients]
    return (
        [block for each in fields if type(each) is ObjectRef for block in each.blocks] + tables,
        [block for each in buckets for block in (each.replicas, each.stage) if block] + gradients,
    )


#: []
READY, LEFT = "ready", "left"
#: [steps done since the last report, [[round number or batch position, its result], ...]]. In
#: the synchronous mode, worker 0 reports the training of the whole group.
PROGRESS = "progress"
#: [[[round number, the worker's own totals], ...]]; before LEFT, as worker 0 may be the one lost
RECENT_ROUNDS = "recent rounds"
#: [round number, the worker's entries]
MANIFEST = "manifest"
#: [what the command has to tell], for every command that is said to be answered
DONE = "done"
#: [the number of the host that it cannot reach]
CUT_OFF = "cut off"
#: [the fields of a NotSplitError]
NOT_SPLIT = "not split"
#: [the seed of the step or None, a text or the fields of a LogRecord]
PRINTED, LOGGED = "printed", "logged"
#: [summary, traceback, what is to blame, the batch's position or None]
FAILED = "failed"
BAD_DATA, DIVERGED, RAISED = "data", "diverged", "raised"

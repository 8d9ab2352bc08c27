"""Where workers run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paralleltrain import checks
from paralleltrain.errors import ParallelTrainError
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address

#: What `Builder.cluster` takes.
ENGINES = ["torchrun", "slurm", "ray", "auto"]


@dataclass(frozen=True)
class Listening:
    """Where workers on other hosts join."""

    address: Address
    secret: bytes = field(repr=False)
    #: Training waits for so many, this host's included.
    min_workers: int
    #: Those that a cluster's engine provides. A call begins with them all, but may go on without.
    expected: int = 0
    #: GPUs may use NCCL, which is not encrypted: this is a cluster's network, and not `listen`'s.
    trusts_network: bool = False
    #: Whether the driver's host has workers too.
    local_workers: bool = True

    @classmethod
    def parse(
        cls, name: str, address: Any, key_file: Any, min_workers: Any = 1, local_workers: Any = True
    ) -> "Listening":
        """From what the user gave. Errors call the address `name`."""
        return cls(
            Address.parse(name, address),
            keys.read_key_file(checks.file("key_file", key_file)),
            checks.whole_number("min_workers", min_workers, 1),
            local_workers=checks.flag("local_workers", local_workers),
        )

    def least(self, whole: bool) -> int:
        """The workers to wait for: as a call begins (`whole`), or after a loss."""
        return max(self.min_workers, self.expected * whole)

    def shortage(self, count: int, least: int, seconds: float) -> ParallelTrainError:
        if least == self.expected or (self.expected and not count):
            return ParallelTrainError(
                f"Only {count} of the cluster's {self.expected} workers were there after "
                f"{seconds:g} s. Check that all of its processes live, make the same calls, and "
                f"can reach port {self.address.port} here."
            )
        return ParallelTrainError(
            f"Only {count} of min_workers={least} workers were there after {seconds:g} s. Run "
            f"`paralleltrain worker {self.address} --key-file FILE` on more hosts, or raise "
            "timeout(seconds)."
        )


def create_key_file(path: Path) -> None:
    try:
        keys.write_key_file(path)
    except FileExistsError:
        raise ValueError(f"{path} exists already. Remove it first, or name another.") from None
    except OSError as error:
        raise ValueError(f"Could not write {path}: {error.strerror}.") from None


@dataclass(frozen=True)
class Placement:
    """One host's workers: slot i is on `devices[i]`."""

    devices: tuple[str, ...]
    threads: int
    #: Between these workers: "shm", "zmq" or "torch".
    transport: str
    timeout_seconds: float
    listening: Listening | None = None
    #: Whether a step is so long that compact memory is worth a slower `malloc`.
    has_large_model: bool = False

    def __post_init__(self) -> None:
        gpus = [each for each in self.devices if each != "cpu"]
        if self.transport == "torch" and gpus and len(set(gpus)) < len(self.devices):
            raise ValueError(
                "transport('torch') uses NCCL on GPUs, which needs a GPU of its own for each "
                "worker. Use one worker on each GPU, or the default transport."
            )

    @property
    def workers(self) -> int:
        return len(self.devices)

    @property
    def is_headless(self) -> bool:
        """Whether this is a driver's, and all workers are on other hosts."""
        return not self.devices

    @property
    def awaited_workers(self) -> int:
        """Those that a call waits for, on all hosts."""
        return max(self.workers, self.listening.least(whole=True) if self.listening else 0)

    @property
    def shared_memory(self) -> bool:
        return self.transport == "shm"

    @property
    def flat_buffers_on_device(self) -> bool:
        # Replicas on the CPU and on a GPU meet on the host, as the two may round differently.
        kinds = {each.partition(":")[0] for each in self.devices}
        return len(kinds) == 1 and kinds != {"cpu"}

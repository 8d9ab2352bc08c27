"""Which engine has started this process, and as which rank, by its environment variables."""

import logging
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from paralleltrain.launch.cluster.stores import FolderStore, Store, TorchStore
from paralleltrain.system.resources import usable_cores
from paralleltrain.transport.addresses import Address

logger = logging.getLogger("paralleltrain")

LOOPBACK = "127.0.0.1"
# SLURM numbers its batch, extern and interactive steps from here up. They have no peers.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_TASK_COUNT = re.compile(r"(\d{1,9})(?:\(x(\d{1,9})\))?", re.ASCII)
_GPU_BINDING = re.compile(r"(?:^|\+)gres/gpu:([^+]+)")


@dataclass(frozen=True)
class Rank:
    """One of the processes that run the same script."""

    number: int
    size: int
    local_number: int
    local_size: int
    #: Its share of the node's.
    cores: int
    #: Whether the node's other ranks see the same GPUs.
    shares_gpus: bool
    #: On rank 0, the name by which the others reach it.
    host: str
    store: Store


def discover(engine: str, variables: Mapping[str, str]) -> Rank | None:
    """None if `engine` is "auto" and there is none. Raises ValueError for wrong variables."""
    present = {name: value.strip() for name, value in variables.items() if value.strip()}
    found = _detect(present) if engine == "auto" else engine
    return None if found is None else {"torchrun": _torchrun, "slurm": _slurm}[found](present)


def _detect(variables: Mapping[str, str]) -> str | None:
    basics = {"RANK", "WORLD_SIZE"} & variables.keys()
    # torchrun comes first, as srun is often what starts it.
    if "TORCHELASTIC_RUN_ID" in variables or len(basics) == 2:
        return "torchrun"
    if _is_slurm_step(variables):
        # Of the tasks of `srun --pty bash`, only the first has someone to type at it.
        return None if "SLURM_PTY_PORT" in variables else "slurm"
    if variables.get("SLURM_NTASKS", "1") != "1":
        logger.warning(
            "This job has %s tasks, but srun did not start the script, so it trains on this node "
            "alone. Start it with `srun python ...`.",
            variables["SLURM_NTASKS"],
        )
        return None
    return "torchrun" if basics else None


def _is_slurm_step(variables: Mapping[str, str]) -> bool:
    step = variables.get("SLURM_STEP_ID")
    if step is None or step.startswith("-"):
        return False
    return not (step.isdecimal() and int(step) >= _FIRST_SPECIAL_STEP)


def _torchrun(variables: Mapping[str, str]) -> Rank:
    read = _Reader(variables, "torchrun")
    number, size = read.place("RANK", "WORLD_SIZE")
    local_number, local_size = 0, 1
    if {"LOCAL_RANK", "LOCAL_WORLD_SIZE"} & variables.keys():
        local_number, local_size = read.place("LOCAL_RANK", "LOCAL_WORLD_SIZE", size)
    store = Address(read.text("MASTER_ADDR").strip("[]"), read.number("MASTER_PORT", 1, 2**16 - 1))
    is_agents = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return Rank(
        number,
        size,
        local_number,
        local_size,
        cores=max(usable_cores() // local_size, 1),
        shares_gpus=True,
        host=LOOPBACK if local_size == size or store.host == "localhost" else store.host,
        store=TorchStore(store, is_server=number == 0 and not is_agents),
    )


def _slurm(variables: Mapping[str, str]) -> Rank:
    read = _Reader(variables, "srun")
    if not _is_slurm_step(variables):
        raise ValueError(
            "cluster('slurm') needs a script that srun has started; sbatch and salloc run theirs "
            "only once. Use `srun python ...`, or cluster('auto') to train here without it."
        )
    number, size = read.place("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    local_size = _tasks_on_node(read, size)
    if "SLURM_CPUS_PER_TASK" in variables:
        cores = read.number("SLURM_CPUS_PER_TASK", 1)
    elif "SLURM_CPUS_ON_NODE" in variables:
        cores = read.number("SLURM_CPUS_ON_NODE", 1) // local_size
    else:
        cores = usable_cores() // local_size
    step = f"{read.number('SLURM_JOB_ID', 0)}.{read.number('SLURM_STEP_ID', 0)}"
    return Rank(
        number,
        size,
        read.number("SLURM_LOCALID", 0, local_size - 1),
        local_size,
        cores=max(min(cores, usable_cores()), 1),
        shares_gpus=not _binds_gpus(variables),
        host=LOOPBACK if local_size == size else socket.gethostname(),
        store=FolderStore(Path(variables.get("SLURM_SUBMIT_DIR", ".")).absolute(), step),
    )


def _binds_gpus(variables: Mapping[str, str]) -> bool:
    # Newer releases of SLURM set only this, where older ones have a variable for each option.
    newer = _GPU_BINDING.search(variables.get("SLURM_TRES_BIND", ""))
    if binding := newer[1] if newer else variables.get("SLURM_GPU_BIND"):
        return binding.removeprefix("verbose,") != "none"
    return bool({"SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU"} & variables.keys())


def _tasks_on_node(read: "_Reader", size: int) -> int:
    name = "SLURM_STEP_TASKS_PER_NODE"
    runs = [_TASK_COUNT.fullmatch(each) for each in read.text(name).split(",")]
    counts = [(int(run[1]), int(run[2] or 1)) for run in runs if run and int(run[1])]
    if len(counts) < len(runs) or sum(tasks * nodes for tasks, nodes in counts) != size:
        raise read.refusal(name, f"counts such as '2(x3),1' that add up to the {size} tasks")
    by_node = [tasks for tasks, nodes in counts for _ in range(nodes)]
    return by_node[read.number("SLURM_NODEID", 0, len(by_node) - 1)]


class _Reader:
    def __init__(self, variables: Mapping[str, str], command: str) -> None:
        self._variables = variables
        self._command = command

    def text(self, name: str) -> str:
        if name not in self._variables:
            raise ValueError(
                f"The environment variable {name} is not set, as it would be under "
                f"{self._command}. Start the script with {self._command}; or, to train on this "
                "machine alone, use cluster('auto') where none of its variables is set."
            )
        return self._variables[name]

    def number(self, name: str, least: int, most: int = 2**32) -> int:
        text = self.text(name)
        if not (text.isdecimal() and len(text) <= 10 and least <= int(text) <= most):
            bound = f"from {least} to {most}" if most < 2**32 else f"of at least {least}"
            raise self.refusal(name, f"a whole number {bound}")
        return int(text)

    def place(self, rank: str, size: str, most: int = 2**16) -> tuple[int, int]:
        count = self.number(size, 1, most)
        return self.number(rank, 0, count - 1), count

    def refusal(self, name: str, wanted: str) -> ValueError:
        return ValueError(
            f"The environment variable {name} is {self._variables[name]!r}, but must be {wanted}. "
            f"Leave it for {self._command} to set."
        )

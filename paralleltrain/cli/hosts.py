"""`keygen` and `worker`, for training on several hosts."""

import argparse
import signal

from paralleltrain import checks
from paralleltrain.cli import sources
from paralleltrain.config.settings import Settings
from paralleltrain.launch.agent import Agent
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.keys import read_key_file, write_key_file

#: The Builder's settings that `worker` takes.
SETTINGS = ("workers", "devices", "threads_per_worker")


def keygen(arguments: argparse.Namespace) -> None:
    """Make the key that lets hosts work together."""
    path = checks.file("FILE", arguments.file)
    try:
        write_key_file(path)
    except FileExistsError:
        raise ValueError(f"{path} exists already. Remove it first, or name another.") from None
    except OSError as error:
        raise ValueError(f"Could not write {path}: {error.strerror}.") from None
    print(f"Wrote {path}. Copy it to every host, and keep it from everyone else.")


def worker(arguments: argparse.Namespace) -> None:
    """Add this host's workers to a wrapper that listens, until that closes."""
    given = sources.gather(vars(arguments), variables={})
    agent = Agent(
        Address.parse("ADDRESS", arguments.address),
        read_key_file(given["key_file"]),
        Settings(**given.keywords(*SETTINGS)).placement(),
        wait_seconds=checks.number("--wait", arguments.wait, above=0),
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: agent.leave())
    agent.run()

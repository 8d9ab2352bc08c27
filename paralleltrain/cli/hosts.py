"""`keygen` and `worker`, for training on several hosts."""

import argparse
import signal
import sys
from pathlib import Path

from paralleltrain import checks
from paralleltrain.cli.options import flag_of
from paralleltrain.config import environment
from paralleltrain.config.settings import Settings
from paralleltrain.launch.agent import Agent
from paralleltrain.transport.addresses import Address
from paralleltrain.transport.keys import read_key_file, write_key_file

#: The Builder's settings that `worker` takes.
SETTINGS = ("workers", "devices", "threads_per_worker")


def keygen(arguments: argparse.Namespace) -> None:
    path = checks.file("FILE", arguments.file)
    try:
        write_key_file(path)
    except FileExistsError:
        raise ValueError(f"{path} exists already. Remove it first, or name another.") from None
    except OSError as error:
        raise ValueError(f"Could not write {path}: {error.strerror}.") from None
    print(f"Wrote {path}. Copy it to every host, and keep it from everyone else.")


def worker(arguments: argparse.Namespace) -> None:
    given = {name: text for name, text in vars(arguments).items() if name in SETTINGS}
    settings = {name: environment.parsed(flag_of(name), name, text) for name, text in given.items()}
    agent = Agent(
        Address.parse("ADDRESS", arguments.address),
        read_key_file(checks.file("--key-file", arguments.key_file)),
        Settings(**settings).placement(),
        wait_seconds=checks.number("--wait", arguments.wait, above=0),
    )
    # As for a script: modules beside it can be imported.
    sys.path.insert(0, str(Path.cwd()))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: agent.leave())
    agent.run()

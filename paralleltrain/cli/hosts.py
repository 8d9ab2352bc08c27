"""`keygen` and `worker`, for training on several hosts."""

import argparse
import logging
import signal
import sys
from pathlib import Path
from typing import Any

from paralleltrain import checks
from paralleltrain.cli.options import flag_of
from paralleltrain.config import environment
from paralleltrain.config.settings import Settings
from paralleltrain.launch.agent import Agent
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import Address

_SETTINGS = {
    "workers": "How many to run here. Default: one for each GPU, else for each core.",
    "devices": "Such as cuda:0,cuda:1 or cpu. Default: every GPU, else the CPU.",
    "threads_per_worker": "torch's threads. Default: the cores, divided among the workers.",
}


def _keygen(options: argparse.Namespace) -> None:
    path = checks.file("FILE", options.file)
    try:
        keys.write_key_file(path)
    except FileExistsError:
        raise ValueError(f"{path} exists already. Remove it first, or name another.") from None
    except OSError as error:
        raise ValueError(f"Could not write {path}: {error.strerror}.") from None
    print(f"Wrote {path}. Copy it to every host, and keep it from everyone else.")


def _worker(options: argparse.Namespace) -> None:
    given = {name: text for name in _SETTINGS if (text := getattr(options, name)) is not None}
    settings = {name: environment.parsed(flag_of(name), name, text) for name, text in given.items()}
    agent = Agent(
        Address.parse("ADDRESS", options.address),
        keys.read_key_file(checks.file("--key-file", options.key_file)),
        Settings(**settings).placement(),
        wait_seconds=checks.number("--wait", options.wait, above=0),
    )
    # As for a script: modules beside it can be imported.
    sys.path.insert(0, str(Path.cwd()))
    logging.basicConfig(format="%(message)s")
    logging.getLogger("paralleltrain").setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: agent.leave())
    agent.run()


def add_commands(commands: Any) -> None:
    about = "Make the key that lets hosts work together."
    keygen = commands.add_parser("keygen", help=about, description=about, allow_abbrev=False)
    keygen.add_argument("file", metavar="FILE", help="Only you will be able to read it.")
    keygen.set_defaults(run=_keygen)

    about = "Add this host's workers to a wrapper that listens, until that closes."
    worker = commands.add_parser("worker", help=about, description=about, allow_abbrev=False)
    worker.add_argument("address", metavar="ADDRESS", help="The driver's HOST:PORT.")
    worker.add_argument("--key-file", required=True, metavar="FILE", help="From keygen.")
    for name, text in _SETTINGS.items():
        worker.add_argument(flag_of(name), metavar="LIST" if name == "devices" else "N", help=text)
    worker.add_argument(
        "--wait",
        type=float,
        default=300,
        metavar="SECONDS",
        help="For the driver, at first and after losing it. Default: 300.",
    )
    worker.set_defaults(run=_worker)

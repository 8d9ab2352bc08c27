"""`keygen` and `worker`, for training on several hosts."""

import argparse
import signal

from paralleltrain import checks
from paralleltrain.cli import sources
from paralleltrain.config.placement import Listening, create_key_file
from paralleltrain.config.settings import Settings
from paralleltrain.launch.agent import Agent

#: The Builder's settings that `worker` takes.
SETTINGS = ("workers", "devices", "threads_per_worker")


def keygen(arguments: argparse.Namespace) -> None:
    """Make the key that lets hosts work together."""
    path = checks.file("FILE", arguments.file)
    create_key_file(path)
    print(f"Wrote {path}. Copy it to every host, and keep it from everyone else.")


def worker(arguments: argparse.Namespace) -> None:
    """Add this host's workers to a wrapper that listens, until its run is over."""
    given = sources.gather(vars(arguments), variables={})
    driver = Listening.parse("ADDRESS", arguments.address, given["key_file"])
    agent = Agent(
        driver.address,
        driver.secret,
        Settings(**given.keywords(*SETTINGS)).placement(),
        wait_seconds=checks.number("--wait", arguments.wait, above=0),
        waits_for_restart=True,
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: agent.leave())
    agent.run()

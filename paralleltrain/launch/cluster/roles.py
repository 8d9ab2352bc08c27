"""What `Builder.cluster` makes of this process."""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, replace

from paralleltrain.config.placement import Listening, Placement
from paralleltrain.config.settings import Settings
from paralleltrain.launch.cluster import rendezvous
from paralleltrain.launch.cluster.actors import Actors, connected_ray, plan_workers
from paralleltrain.launch.cluster.discovery import LOOPBACK, Rank, discover
from paralleltrain.launch.cluster.follower import Follower
from paralleltrain.launch.cluster.shares import share_of
from paralleltrain.transport import keys
from paralleltrain.transport.addresses import EVERY_INTERFACE, Address

ENGINES = ["torchrun", "slurm", "ray", "auto"]


@dataclass(frozen=True)
class Role:
    placement: Placement
    #: Those that a call waits for.
    workers: int
    #: Set if there are other ranks. It keeps their store open, where this process serves that.
    rank: Rank | None = None
    follower: Follower | None = None
    actors: Actors | None = None


def take_role(engine: str | None, settings: Settings, listening: Listening | None) -> Role:
    """Under torchrun or SLURM, this waits for the other ranks. It starts no process."""
    if engine == "ray":
        return _drive(settings, listening)
    rank = None if engine is None else discover(engine, os.environ)
    if rank is not None:
        settings = share_of(settings, rank)
    if rank is None or rank.size == 1:
        return _coordinating(settings.placement(listening))
    return (_follow if rank.number else _lead)(rank, settings.placement(), listening)


def _coordinating(placement: Placement) -> Role:
    awaited = placement.listening.min_workers if placement.listening else 0
    return Role(placement, max(placement.workers, awaited))


def _lead(rank: Rank, placement: Placement, given: Listening | None) -> Role:
    with _door(rank.host, given) as (listening, address):
        secret = None if given else listening.secret
        workers = rendezvous.invite(
            rank, address, secret, placement.workers, placement.timeout_seconds
        )
    return replace(_awaiting(placement, listening, workers), rank=rank)


def _follow(rank: Rank, placement: Placement, given: Listening | None) -> Role:
    address, secret, workers = rendezvous.attend(rank, placement.workers, placement.timeout_seconds)
    if secret is None and given is not None:
        secret, workers = given.secret, max(workers, given.min_workers)
    elif secret is None or given is not None:
        raise ValueError(
            f"Only one of ranks 0 and {rank.number} calls listen(). Call it on all, or on none."
        )
    return Role(placement, workers, rank, Follower(address, secret, placement))


def _drive(settings: Settings, given: Listening | None) -> Role:
    ray = connected_ray()
    settings, count = plan_workers(ray, settings)
    if not count:
        return _coordinating(settings.placement(given))
    placement = settings.placement()
    with _door(ray.util.get_node_ip_address(), given) as (listening, address):
        actors = Actors(ray, count, address, listening.secret, placement)
    return replace(_awaiting(placement, listening, count + 1), actors=actors)


def _awaiting(placement: Placement, listening: Listening, workers: int) -> Role:
    placement = replace(placement, listening=replace(listening, expected=workers))
    return Role(placement, max(listening.min_workers, workers))


@contextlib.contextmanager
def _door(host: str, given: Listening | None) -> Iterator[tuple[Listening, Address]]:
    """Where to listen, and the address for the others. A port of our choice is held meanwhile."""
    if given is not None:
        is_open = given.address.host in (EVERY_INTERFACE, "::")
        yield given, given.address._replace(host=host) if is_open else given.address
        return
    # A machine's own name often resolves to loopback there, and to its real address elsewhere.
    interface = LOOPBACK if host == LOOPBACK else "::" if ":" in host else EVERY_INTERFACE
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as held:
        held.bind((interface, 0))
        port = held.getsockname()[1]
        yield Listening(Address(interface, port), keys.new_secret(), 1), Address(host, port)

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
from paralleltrain.system.resources import divide_cores, visible_gpus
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
    if engine is not None and listening is not None and not listening.local_workers:
        raise ValueError(
            f"cluster({engine!r}) decides where workers run. Leave local_workers out of listen()."
        )
    if engine == "ray":
        return _on_ray(settings, listening)
    rank = None if engine is None else discover(engine, os.environ)
    if rank is not None:
        settings = share_of(settings, rank)
    if rank is None or rank.size == 1:
        return _as_only_driver(settings.placement(listening))
    if rank.number:
        return _follow(rank, settings.placement(), listening)
    return _lead(rank, settings, listening)


def _as_only_driver(placement: Placement) -> Role:
    awaited = placement.listening.min_workers if placement.listening else 0
    return Role(placement, max(placement.workers, awaited))


def _lead(rank: Rank, settings: Settings, given: Listening | None) -> Role:
    placement = settings.placement()
    with _listening_address(rank.host, given, settings) as (listening, address):
        secret = None if given else listening.secret
        workers = rendezvous.serve(
            rank, address, secret, placement.workers, placement.timeout_seconds
        )
    return replace(_awaiting(placement, listening, workers), rank=rank)


def _follow(rank: Rank, placement: Placement, given: Listening | None) -> Role:
    address, secret, workers = rendezvous.join(rank, placement.workers, placement.timeout_seconds)
    if secret is None and given is not None:
        secret, workers = given.secret, max(workers, given.min_workers)
    elif secret is None or given is not None:
        raise ValueError(
            f"Only one of ranks 0 and {rank.number} calls listen(). Call it on all, or on none."
        )
    return Role(placement, workers, rank, Follower(address, secret, placement))


def _on_ray(settings: Settings, given: Listening | None) -> Role:
    ray = connected_ray()
    placement, count = plan_workers(ray, settings)
    if not count:
        return _as_only_driver(replace(placement, listening=given))
    host = ray.util.get_node_ip_address()
    with _listening_address(host, given, settings) as (listening, address):
        actors = Actors(ray, count, address, listening.secret, placement)
    return replace(_awaiting(placement, listening, count + placement.workers), actors=actors)


def _awaiting(placement: Placement, listening: Listening, workers: int) -> Role:
    placement = replace(placement, listening=replace(listening, expected=workers))
    return Role(placement, max(listening.min_workers, workers))


@contextlib.contextmanager
def _listening_address(
    host: str, given: Listening | None, settings: Settings
) -> Iterator[tuple[Listening, Address]]:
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
        listening = Listening(Address(interface, port), keys.new_secret(), 1)
        trusts_network = settings.transport in ("auto", "torch")
        yield replace(listening, trusts_network=trusts_network), Address(host, port)


def share_of(settings: Settings, rank: Rank) -> Settings:
    """A rank's part of its node. `workers` counts one rank's, but `devices` names the node's."""
    devices = settings.devices or visible_gpus()
    if devices and rank.shares_gpus:
        devices = devices[rank.local_number % len(devices) :: rank.local_size]
    workers, threads = divide_cores(
        rank.cores, len(devices), settings.workers, settings.threads_per_worker
    )
    return replace(
        settings,
        # Only devices that the user has named must all be used.
        devices=devices if settings.devices else devices[:workers] or None,
        workers=workers,
        threads_per_worker=threads,
    )

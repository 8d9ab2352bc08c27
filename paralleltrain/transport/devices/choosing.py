"""The fastest `DeviceCollective` that a group's devices and the user's settings allow."""

import logging

import torch

from paralleltrain.compat.devices.ipc import can_share_memory
from paralleltrain.compat.process_groups import backend_for
from paralleltrain.serialization import wire
from paralleltrain.transport.addresses import machine_id
from paralleltrain.transport.collective import Collective
from paralleltrain.transport.device_collective import DeviceCollective
from paralleltrain.transport.devices.backend import BackendCollective
from paralleltrain.transport.devices.peer_memory import PeerMemoryCollective
from paralleltrain.transport.devices.staged import StagedCollective
from paralleltrain.transport.devices.streamed import Owner
from paralleltrain.transport.tiered import on_this_host

logger = logging.getLogger("paralleltrain")


def connect_devices(
    collective: Collective,
    device: torch.device,
    owner: Owner,
    transport: str,
    trusts_network: bool,
    is_on_loopback: bool = False,
) -> DeviceCollective:
    """All workers must call this together, and get the same kind.

    Args:
        trusts_network: Data may travel between hosts unencrypted.
        is_on_loopback: Only hosts on this machine can ever join.
    """
    if collective.size == 1 or transport == "zmq":
        return StagedCollective(collective)
    own = [device.type, machine_id(), _identity(device), backend_for(device)]
    gathered = collective.all_gather(wire.encode([*own, can_share_memory(device)]))
    types, machines, identities, backends, can_share = zip(*map(wire.decode, gathered), strict=True)
    if len(set(types)) > 1:
        return StagedCollective(collective)
    is_one_host = on_this_host(collective).size == collective.size
    wants_backend = trusts_network or (transport == "torch" and is_one_host)
    are_apart = len(set(zip(machines, identities, strict=True))) == collective.size
    if wants_backend and all(backends) and (are_apart or device.type == "cpu"):
        is_local = is_on_loopback or not trusts_network
        try:
            return BackendCollective(collective, device, owner, is_local)
        except ConnectionError as error:
            if transport == "torch":
                raise ConnectionError(f"transport('torch') has failed: {error}") from None
            _warn(collective, f"{backends[0]} has failed, so devices exchange without it", error)
    elif transport == "torch" and is_one_host:
        raise ValueError(
            f"transport('torch') needs a backend of torch.distributed for {device.type}, and a "
            "device of its own for each worker. Use the default transport."
        )
    if len(set(machines)) == 1 and all(can_share):
        try:
            return PeerMemoryCollective(collective, device, owner)
        except ConnectionError as error:
            advice = "" if wants_backend else " (transport('torch') may be faster)"
            _warn(collective, f"The devices exchange through host memory{advice}", error)
    return StagedCollective(collective)


def _identity(device: torch.device) -> str:
    """Processes may have different numbers for one device."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    return str(getattr(describe and describe(device), "uuid", device))


def _warn(collective: Collective, consequence: str, error: Exception) -> None:
    if collective.rank == 0:
        logger.warning("%s: %s", consequence, str(error))

"""A worker's way to its tables. The rest is imported late, as its kernels are slow to load."""

from collections.abc import Callable

import torch

from paralleltrain.embeddings.access import Access, Store
from paralleltrain.embeddings.ids import check_ids_on_lookup, tables_in
from paralleltrain.job.job import Job
from paralleltrain.optim.groups import optimizers_in
from paralleltrain.protocol.messages import Launch
from paralleltrain.transport.collective import Collective
from paralleltrain.worker.embeddings.tables import Tables
from paralleltrain.worker.peers import Peers
from paralleltrain.worker.spec import TrainingSpec


def open_store(access: Access, launch: Launch, peers: Peers, on_wait: Callable[[], None]) -> Store:
    from paralleltrain.worker.embeddings.host_store import HostStore
    from paralleltrain.worker.embeddings.server_store import ServerStore

    assert peers.collective is not None
    if access.endpoints:
        return ServerStore(access, peers.collective, peers.driver, on_wait)
    return HostStore(access, launch.store, peers.collective, launch.store != launch.file)


def placed_tables(
    spec: TrainingSpec, store: Store | None, collective: Collective, device: torch.device
) -> Tables | None:
    if store is None:
        return None
    from paralleltrain.worker.embeddings.placed import PlacedTables

    optimizers = optimizers_in(spec.optimizer)
    return PlacedTables(spec.job, optimizers, store, collective, device, spec.is_first)


def replicated_tables(job: Job, collective: Collective) -> Tables:
    if job.table_placement or not tables_in(job.named_roots()):
        return Tables()
    from paralleltrain.worker.embeddings.replicated import ReplicatedTables

    check_ids_on_lookup(job.named_roots())
    return ReplicatedTables(job, collective)


def prepare_lookups(job: Job, store: Store | None, device: torch.device) -> None:
    """For an evaluation or a prediction."""
    if store is None:
        return check_ids_on_lookup(job.named_roots())
    from paralleltrain.worker.embeddings.placed import bind_tables

    bind_tables(job, device, lambda table, ids: store.read(table, ids)[0])

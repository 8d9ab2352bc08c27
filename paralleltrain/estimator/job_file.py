"""Ascend's job start file and rank table, or the environment variables in their place."""

import logging
import os
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paralleltrain.checks import suggestion
from paralleltrain.estimator.config import RunConfig
from paralleltrain.estimator.documents import read_object, whole_number

logger = logging.getLogger("paralleltrain")

_MOST_RANKS = 65_536


class RankDevice(NamedTuple):
    server: str
    device: int


class JobStart(NamedTuple):
    #: What to blame.
    source: str
    ranks: list[RankDevice]
    #: The rank that this process is said to be.
    own_rank: int
    warm_start: Path | None


def job_for(config: RunConfig) -> JobStart | None:
    if config.job_start_file:
        return _job_in_file(Path(config.job_start_file))
    if config.chip != "npu" or (config.session_config and config.session_config.workers):
        return None
    names = ("RANK_ID", "RANK_SIZE", "RANK_TABLE_FILE", "LOCAL_CHECKPOINT_DIR")
    fields = {name: os.environ.get(name, "").strip() or None for name in names}
    is_set = fields["RANK_SIZE"] or fields["RANK_TABLE_FILE"]
    return _job("The environment", Path.cwd(), *fields.items()) if is_set else None


def _job_in_file(path: Path) -> JobStart:
    """A job start file, or a rank table by itself."""
    document = read_object("job_start_file", path)
    if document.keys() & {"server_list", "group_list"}:
        return JobStart(str(path), _ranks_in(document, path), 0, None)
    if not document.keys() & {"rank_size", "rank_table_file"}:
        raise ValueError(
            f"{path} has neither a job's rank_size or rank_table_file, nor a rank table's "
            "server_list or group_list. Add one of them."
        )
    info = document.get("device_info") or {}
    if not isinstance(info, dict):
        raise ValueError(f'{path}: device_info must be an object, such as {{"Index": 0}}.')
    names = ("rank_size", "rank_table_file", "local_checkpoint_dir")
    for key in document.keys() - {*names, "device_info"}:  # Schedulers add keys of their own.
        if hint := suggestion(key, (*names, "device_info"), cutoff=0.85):
            logger.warning("%s has the key %r, which is ignored.%s", path, key, hint)
    fields = [("device_info.Index", info.get("Index")), *((n, document.get(n)) for n in names)]
    return _job(str(path), path.parent, *fields)


def _job(source: str, folder: Path, *fields: tuple[str, Any]) -> JobStart:
    """`fields` are the names and values of the index, the size, the table and the warm start."""
    (index_name, index), (size_name, size) = fields[:2]
    table, warm_start = (_path(f"{source}: {name}", value, folder) for name, value in fields[2:])
    index = 0 if index is None else whole_number(f"{source}: {index_name}", index)
    ranks = _ranks_in(read_object(fields[2][0], table), table) if table else []
    size = len(ranks) if ranks and size is None else whole_number(f"{source}: {size_name}", size, 1)
    if size > _MOST_RANKS:
        raise ValueError(f"{source}: {size_name} is {size}, and may be at most {_MOST_RANKS:,}.")
    if size == 1 and not ranks:
        return JobStart(source, [RankDevice("", index)], 0, warm_start)
    ranks = ranks or [RankDevice("", device) for device in range(size)]
    if index >= len(ranks):
        raise ValueError(f"{source}: {index_name} is {index}, but there are {len(ranks)} rank(s).")
    if size == 1:
        return JobStart(source, [ranks[index]], 0, warm_start)
    if size != len(ranks):
        raise ValueError(
            f"{source}: {size_name} is {size}, but {table} lists {len(ranks)} device(s). Make "
            "them agree."
        )
    return JobStart(source, ranks, index, warm_start)


def _path(what: str, value: Any, folder: Path) -> Path | None:
    if value is not None and not isinstance(value, str):
        raise ValueError(f"{what} must be a path in quotes, not {reprlib.repr(value)}.")
    return (folder / Path(value.strip()).expanduser()) if value and value.strip() else None


def _ranks_in(table: dict[str, Any], path: Path) -> list[RankDevice]:
    if str(table.get("status") or "completed").strip().lower() != "completed":
        raise ValueError(
            f"{path} has the status {reprlib.repr(table['status'])}. Wait until it is 'completed'."
        )
    by_rank: dict[int, RankDevice] = {}
    for number, (server, device, rank) in enumerate(_entries(table, path)):
        if number == _MOST_RANKS:
            raise ValueError(f"{path} lists more than {_MOST_RANKS:,} devices, the most allowed.")
        where = f"{path}, device {number + 1}:"
        rank = number if rank is None else whole_number(f"{where} rank_id", rank)
        if rank in by_rank:
            raise ValueError(f"{where} rank_id {rank} is used twice. Give each device its own.")
        by_rank[rank] = RankDevice(server, whole_number(f"{where} device_id", device))
    if max(by_rank) >= len(by_rank):
        raise ValueError(f"{path}: the rank_ids must run from 0 to {len(by_rank) - 1}.")
    if len(set(by_rank.values())) < len(by_rank):
        raise ValueError(f"{path} lists one device_id twice for a server. Give each rank its own.")
    return [by_rank[rank] for rank in range(len(by_rank))]


def _entries(table: dict[str, Any], path: Path) -> Iterator[tuple[str, Any, Any]]:
    """Each device's server, device_id and rank_id."""
    if "server_list" in table or "group_list" not in table:
        servers = _objects(table, "server_list", path)
        stated = table.get("server_count", len(servers))
        if whole_number(f"{path}: server_count", stated) != len(servers):
            raise ValueError(
                f"{path}: server_count is {stated}, but server_list has {len(servers)}. Make them "
                "agree."
            )
        for number, server in enumerate(servers):
            for each in _objects(server, "device", path):
                yield str(number), each.get("device_id"), each.get("rank_id")
        return
    # The older form has an instance for each rank, or for each container.
    for group in _objects(table, "group_list", path):
        for instance in _objects(group, "instance_list", path):
            devices = _objects(instance, "devices", path)
            rank = instance.get("rank_id") if len(devices) == 1 else None
            for each in devices:
                host = str(instance.get("server_id", "")).strip()
                yield host, each.get("device_id"), each.get("rank_id", rank)


def _objects(owner: dict[str, Any], key: str, path: Path) -> list[dict[str, Any]]:
    found = owner.get(key)
    if not (isinstance(found, list) and found and all(isinstance(each, dict) for each in found)):
        raise ValueError(
            f"{path}: {key} must be a list of one or more objects, not {reprlib.repr(found)}."
        )
    return found

"""The placements, as plain settings."""

from dataclasses import dataclass
from typing import Any

from paralleltrain import checks

_MOST_SERVERS = 64


@dataclass(frozen=True, kw_only=True)
class HostDeviceMix:
    """Each table lives once in host memory, which a host's workers and your model all share.

    Args:
        vocab_cache_size: The rows of each table that a worker keeps on its own device.
    """

    vocab_cache_size: int | None = None

    def __post_init__(self) -> None:
        checks.count_or_none("vocab_cache_size", self.vocab_cache_size)


@dataclass(frozen=True, kw_only=True)
class ParameterServer:
    """Rows are sharded over server processes, which the wrapper starts.

    Args:
        servers: How many there are. Row i belongs to server i mod `servers`.
        hosts: Where they run: "local", or in turn on the "remote" hosts or on "all" hosts.
        vocab_cache_size: The rows of each table that a worker keeps on its own device.
    """

    servers: int = 1
    hosts: str = "local"
    vocab_cache_size: int | None = None

    def __post_init__(self) -> None:
        checks.whole_number("servers", self.servers, 1, _MOST_SERVERS)
        checks.count_or_none("vocab_cache_size", self.vocab_cache_size)
        hosts = checks.choice("hosts", self.hosts, ["local", "remote", "all"])
        object.__setattr__(self, "hosts", hosts)


TablePlacement = HostDeviceMix | ParameterServer


def check_placement(value: Any) -> TablePlacement | None:
    if value is None or isinstance(value, TablePlacement):
        return value
    given = f"the class {value.__name__}" if isinstance(value, type) else repr(value)
    raise TypeError(
        "table_placement takes embeddings.HostDeviceMix(), embeddings.ParameterServer() or None, "
        f"not {given}."
    )

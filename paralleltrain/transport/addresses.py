"""TCP addresses, as people type them."""

import contextlib
import re
import socket
from pathlib import Path
from typing import Any, NamedTuple

EVERY_INTERFACE = "0.0.0.0"
_FORM = re.compile(r"(?:tcp://)?([\w.*-]+|\[[0-9a-f:.]+\]):(\d{1,5})/?", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, name: str, value: Any) -> "Address":
        example = "such as 'node1:5555'"
        if not isinstance(value, str):
            raise TypeError(f"{name} takes HOST:PORT as a string, {example}, not {value!r}.")
        found = _FORM.fullmatch(value.strip().lower())
        if found is None or not 0 < int(found[2]) < 2**16:
            raise ValueError(f"{name} takes HOST:PORT, {example}, not {value!r}.")
        return cls(EVERY_INTERFACE if found[1] == "*" else found[1].strip("[]"), int(found[2]))

    def resolved(self) -> "Address":
        """With a number for its host, IPv4 if there is one. Raises OSError for an unknown name."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return self._replace(host=str(min(found, key=lambda each: each[0])[4][0]))

    def own_interface(self) -> str:
        """This machine's address on the way to a resolved one. Nothing is sent."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(self)
            return probe.getsockname()[0]

    @property
    def endpoint(self) -> str:
        return f"tcp://{self}"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def machine_id() -> str:
    """The same in all of a machine's processes, also in containers, which have their own names."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()

"""Where checkpoints and weights may lie: at a path, or at a URL that fsspec opens."""

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, unquote

from paralleltrain import checks

_PROTOCOL = r"[A-Za-z][\w+.-]*"
# A query, or the further links of one of fsspec's chains, come after the path.
_PARTS = re.compile(
    rf"(?P<start>(?:{_PROTOCOL}::)*{_PROTOCOL}://(?:{checks.URL_CREDENTIALS})?)"
    r"(?P<path>.*?)/*(?P<end>(?:\?|::).*)?"
)
_LOCAL = re.compile(r"(?:file|local)://(?:localhost(?=/))?(.+)", re.IGNORECASE)
# Hiding anything shorter would garble a message, and protect nothing.
_SHORTEST_SECRET = 4


@dataclass(frozen=True, repr=False)
class Url:
    """It prints without its credentials, and is no PathLike, so it cannot pass for a path."""

    start: str
    path: str
    end: str

    def __str__(self) -> str:
        return checks.without_credentials(self.in_full())

    def __repr__(self) -> str:
        return repr(str(self))

    def __truediv__(self, name: str) -> "Url":
        return Url(self.start, "/".join(filter(None, (self.path, name))), self.end)

    def in_full(self) -> str:
        """With the credentials, for fsspec alone."""
        return self.start + self.path + self.end

    @property
    def protocols(self) -> list[str]:
        """Of each link of the chain."""
        links = (self.start + self.end.partition("?")[0]).split("::")
        return [name for link in links if re.fullmatch(_PROTOCOL, name := link.partition("://")[0])]

    @property
    def parent(self) -> "Url":
        return Url(self.start, self.path.rpartition("/")[0], self.end)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def hide_in(self, message: str) -> str:
        """Another library's message, which may quote any piece of the URL."""
        whole = self.in_full()
        found = re.findall(rf"://({checks.URL_CREDENTIALS})", whole)
        found += re.findall(r"[?&][^=&]*=([^&]*)", whole)
        pieces = {*found, *(piece for each in found for piece in re.split("[:/@]", each))}
        forms = {form for each in pieces for form in (each, unquote(each), quote(each))}
        for secret in sorted(forms, key=len, reverse=True):
            if len(secret) >= _SHORTEST_SECRET:
                message = message.replace(secret, "***" + "@" * secret.endswith("@"))
        return checks.without_credentials(message)


Location = Path | Url


def parse(text: str) -> Url | None:
    found = _PARTS.fullmatch(text)
    return found and Url(found["start"], found["path"], found["end"] or "")


def path_or_url(name: str, value: Any) -> Location:
    return _checked(name, value, checks.path)


def folder_or_url(name: str, value: Any) -> Location:
    return _checked(name, value, checks.folder)


def file_or_url(name: str, value: Any) -> Location:
    found = _checked(name, value, checks.file)
    if isinstance(found, Url) and isinstance(value, str) and value.endswith("/") and not found.end:
        raise ValueError(f"{name} takes a file, but {found}/ is a directory. Add a file's name.")
    return found


def _checked(name: str, value: Any, check_path: Any) -> Location:
    if isinstance(value, Url):
        return value
    if not isinstance(value, str) or (url := parse(value)) is None:
        return check_path(name, value)
    if local := _LOCAL.fullmatch(value):
        return check_path(name, local[1])
    if not url.path:
        raise ValueError(f"{name} is {url}, which names no place. Add a bucket or a path.")
    fsspec = checks.optional_module("fsspec", f"A URL for {name}", extra="fsspec")
    for protocol in url.protocols:
        if protocol.endswith("cache") or protocol == "cached":
            raise ValueError(f"{name} is {url}, whose cache would go stale. Drop {protocol}::.")
        try:
            fsspec.get_filesystem_class(protocol)
        except ValueError:
            hint = checks.suggestion(protocol, fsspec.available_protocols())
            raise ValueError(f"{name} is {url}, but fsspec knows no {protocol}://.{hint}") from None
        except ImportError as error:
            raise ImportError(f"{name} is {url}, which needs another package: {error}.") from error
    return url

"""The secret that all hosts of a job share, its file, and the CURVE keys that follow from it.

A key file is JSON: {"paralleltrain key": 1, "secret": "<64 hexadecimal digits>"}.
"""

import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

VERSION = 1
_LABEL = "paralleltrain key"
_SECRET_BYTES = 32
_MOST_FILE_BYTES = 1 << 16
_MAKE_ONE = "Make one with `paralleltrain keygen FILE`, and copy it to every host."


class KeyPair(NamedTuple):
    public: bytes
    secret: bytes


def new_secret() -> bytes:
    return secrets.token_bytes(_SECRET_BYTES)


def pair_for(secret: bytes, role: str) -> KeyPair:
    """Each role has keys of its own, so that no one's messages can be played back to it."""
    if not zmq.has("curve"):
        raise ValueError(
            "This build of ZeroMQ cannot encrypt, which connections between hosts need. Install "
            "pyzmq from a wheel: pip install --force-reinstall --only-binary pyzmq pyzmq"
        )
    own = z85.encode(hashlib.blake2s(role.encode(), key=secret).digest())
    return KeyPair(zmq.curve_public(own), own)


def write_key_file(path: Path) -> None:
    """Raises FileExistsError rather than replace a key."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "w") as file:
            file.write(json.dumps({_LABEL: VERSION, "secret": new_secret().hex()}) + "\n")
    except BaseException:
        path.unlink(missing_ok=True)  # Half a key would stand in the way of the next try.
        raise


def read_key_file(path: Path) -> bytes:
    """Raises ValueError for a file that is not a key, or that others can read or write."""
    if not path.is_file():
        raise ValueError(f"There is no key file {path}. {_MAKE_ONE}")
    try:
        with path.open("rb") as file:
            mode, data = os.fstat(file.fileno()).st_mode, file.read(_MOST_FILE_BYTES)
    except OSError as error:
        raise ValueError(f"The key file {path} cannot be read: {error.strerror}.") from None
    try:
        content = json.loads(data)
        version = content[_LABEL]
        secret = b"" if version > VERSION else bytes.fromhex(content["secret"])
    except (ValueError, LookupError, TypeError, RecursionError):
        version, secret = VERSION, b""
    if version > VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade paralleltrain to read it.")
    if len(secret) != _SECRET_BYTES:
        raise ValueError(f"{path} is not a paralleltrain key file. {_MAKE_ONE}")
    if mode & 0o077:
        raise ValueError(
            f"Other users can open the key file {path}, and with it run code on your hosts. "
            "Run chmod 600 on it, and make a new one if they may have read it."
        )
    return secret

"""How rank 0 tells the others where it listens, and learns how many workers they bring.

    ask-<rank>                a fresh token
    answer-<token>            from rank 0: {"address", "secret", "attempt"}
    workers-<attempt>-<rank>  the rank's number of workers
    total-<attempt>-<rank>    from rank 0, once all have come: the sum

Keys outlive a restart, and torchrun's nodes may disagree on the restart count, as a change of
membership is not counted. So tokens tell one attempt from another, and one wrapper from the next.
"""

import json
import secrets
import time
from collections.abc import Iterator

from paralleltrain.errors import ParallelTrainError
from paralleltrain.launch.cluster.discovery import Rank
from paralleltrain.transport.addresses import Address

_POLL_SECONDS = 0.05
_MOST_NAMED = 8


def serve(
    rank: Rank, address: Address, secret: bytes | None, workers: int, timeout_seconds: float
) -> int:
    """On rank 0. Returns the workers of all ranks. `secret` is None if they have a key file."""
    store, attempt = rank.store, secrets.token_hex(8)
    answer = {"address": str(address), "secret": secret and secret.hex(), "attempt": attempt}
    missing, answered = list(range(1, rank.size)), set()
    store.open(timeout_seconds)
    try:
        for _ in _polls(timeout_seconds):
            for other in list(missing):
                if (count := store.get(f"workers-{attempt}-{other}")) is not None:
                    store.remove(f"workers-{attempt}-{other}")
                    missing.remove(other)
                    workers += int(count)
                elif (
                    token := store.get(f"ask-{other}") or b""
                ).isalnum() and token not in answered:
                    answered.add(token)
                    store.put(f"answer-{token.decode()}", json.dumps(answer).encode())
            if not missing:
                break
    finally:
        for token in answered:
            store.remove(f"answer-{token.decode()}")
    if missing:
        named = ", ".join(map(str, missing[:_MOST_NAMED])) + ", ..." * (len(missing) > _MOST_NAMED)
        raise _absence(f"Rank(s) {named} of {rank.size}", rank, timeout_seconds)
    for other in range(1, rank.size):
        store.put(f"total-{attempt}-{other}", str(workers).encode())
    return workers


def join(rank: Rank, workers: int, timeout_seconds: float) -> tuple[Address, bytes | None, int]:
    """On the other ranks. Returns rank 0's address and secret, and the workers of all ranks."""
    store, ask, token = rank.store, f"ask-{rank.number}", secrets.token_hex(8)
    store.open(timeout_seconds)
    try:
        for _ in _polls(timeout_seconds):
            if (value := store.get(f"answer-{token}")) is not None:
                break
            if store.get(ask) != token.encode():
                store.put(ask, token.encode())
    finally:
        store.remove(ask)
    if value is None:
        raise _absence("Rank 0", rank, timeout_seconds)
    answer = json.loads(value)
    own = f"{answer['attempt']}-{rank.number}"
    store.put(f"workers-{own}", str(workers).encode())
    for _ in _polls(timeout_seconds):
        if (total := store.get(f"total-{own}")) is not None:
            store.remove(f"total-{own}")
            secret = bytes.fromhex(answer["secret"]) if answer["secret"] else None
            return Address.parse("Rank 0's address", answer["address"]), secret, int(total)
    raise _absence("Another rank", rank, timeout_seconds)


def _polls(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        yield


def _absence(who: str, rank: Rank, seconds: float) -> ParallelTrainError:
    return ParallelTrainError(
        f"{who} did not reach build() within {seconds:g} s of rank {rank.number}. Every rank must "
        f"build the wrapper; if they are slow to, raise timeout(seconds). {rank.store.advice}"
    )

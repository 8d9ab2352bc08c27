"""Random state that follows from the seed and the position in the data, not from the process."""

import contextlib
import hashlib
import random
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch

_WAIT_SECONDS = 2.0


def derive_seed(*parts: object) -> int:
    """32 bits, as torch's and NumPy's global generators use no more."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest(), "little")


def ambient_seed() -> int:
    """A seed that `torch.manual_seed` decides, found without drawing from the generator."""
    with PrivateRandom.changed:
        PrivateRandom.wait_for_holder()
        twin = torch.Generator()
        twin.set_state(torch.get_rng_state())
    return int(torch.randint(2**62, (), generator=twin, device="cpu"))


def seed_generators(seed: int) -> None:
    """Seed the global generators of torch, NumPy and Python."""
    torch.default_generator.manual_seed(seed)
    # NumPy's and torch's are both Mersenne Twisters, and would give the same bits for one seed.
    np.random.seed(seed ^ 0x9E3779B9)
    random.seed(seed)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back afterwards. A `PrivateRandom` may be entered meanwhile."""
    with PrivateRandom.changed:
        PrivateRandom.wait_for_holder()
        state = _get_state()
    try:
        yield
    finally:
        _set_state(state)


class PrivateRandom:
    """Inside this context the global generators follow a sequence of their own.

    Samplers and iterables draw from the global generators, in the driver's process. This keeps
    their draws repeatable, and the user's generators as they were.
    """

    changed: ClassVar[threading.Condition] = threading.Condition()
    _holder: ClassVar["PrivateRandom | None"] = None

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: tuple[Any, ...] | None = None
        self._outer: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        with self.changed:
            self.wait_for_holder()
            self._outer = _get_state()
            PrivateRandom._holder = self
            if self._own is None:
                seed_generators(self._seed)
            else:
                _set_state(self._own)

    def __exit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        """Put the user's generators back, even if a read is still going on in another thread."""
        with self.changed:
            if PrivateRandom._holder is self:
                self._own = _get_state()
                _set_state(self._outer)
                PrivateRandom._holder = None
                self.changed.notify_all()

    @classmethod
    def wait_for_holder(cls) -> None:
        """Wait briefly for the holder to leave, then evict it: a stuck reader blocks no one."""
        with cls.changed:
            cls.changed.wait_for(lambda: cls._holder is None, _WAIT_SECONDS)
            if cls._holder is not None:
                cls._holder.leave()


def _get_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()


def _set_state(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])

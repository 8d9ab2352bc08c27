"""Random state that follows from the seed and the position in the data, not from the process."""

import contextlib
import hashlib
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast

import numpy as np
import torch

_WAIT_SECONDS = 2.0
#: How far ahead of an earlier state, in draws of 32 bits, a later one is looked for.
_SEARCHES = (1 << 8, 1 << 15, 1 << 21)

#: Of torch's, NumPy's and Python's global generators.
State = tuple[Any, ...]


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

    def __init__(self, start: int | State) -> None:
        """`start` is a seed, or the state to go on from."""
        self.start = self.state = start
        self._outer: State = ()

    def __enter__(self) -> None:
        with self.changed:
            self.wait_for_holder()
            self._outer = _get_state()
            PrivateRandom._holder = self
            if isinstance(self.state, int):
                seed_generators(self.state)
            else:
                _set_state(self.state)

    def __exit__(self, *_: object) -> None:
        self.leave()

    def leave(self) -> None:
        """Put the user's generators back, even if a read is still going on in another thread."""
        with self.changed:
            if PrivateRandom._holder is self:
                self.state = _get_state()
                _set_state(self._outer)
                PrivateRandom._holder = None
                self.changed.notify_all()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """From within it, so that another can be entered."""
        self.leave()
        try:
            yield
        finally:
            self.__enter__()

    @classmethod
    def wait_for_holder(cls) -> None:
        """Wait briefly for the holder to leave, then evict it: a stuck reader blocks no one."""
        with cls.changed:
            cls.changed.wait_for(lambda: cls._holder is None, _WAIT_SECONDS)
            if cls._holder is not None:
                cls._holder.leave()


class ContinuedRandom:
    """What the global generators would hold in a plain loop, in which the data draws from them.

    The user's own are left as they were. What the user draws meanwhile moves this on by as much,
    and a generator that the user seeds again starts again here too.
    """

    def __init__(self) -> None:
        self._state: State = ()
        self._users: State = ()
        #: That of the latest pass, whose draws count once it ends or another begins. Until then
        #: they depend on how far the driver has read ahead.
        self._lent: PrivateRandom | None = None

    def for_pass(self) -> PrivateRandom:
        self._follow_user()
        self._state = self._settled()
        self._lent = PrivateRandom(self._state)
        return self._lent

    def end_pass(self, random: PrivateRandom) -> None:
        if random is self._lent:
            self._state, self._lent = self._settled(), None

    @contextlib.contextmanager
    def for_task(self) -> Iterator[PrivateRandom]:
        self._follow_user()
        own = PrivateRandom(self._state)
        yield own
        self._state = cast(State, own.state)

    def stored(self, of_pass: PrivateRandom | None) -> dict[str, Any]:
        self._follow_user()
        is_lent = of_pass is not None and of_pass is self._lent
        start = of_pass.start if of_pass and not isinstance(of_pass.start, int) else None
        state = self._state if is_lent else self._settled()
        return {"next": _storable(state), "pass": start and _storable(start), "lent": is_lent}

    def restore(self, stored: Mapping[str, Any]) -> PrivateRandom | None:
        """Returns that of the unfinished pass."""
        self._follow_user()
        self._state = _from_storable(stored["next"])
        own = PrivateRandom(_from_storable(stored["pass"])) if stored["pass"] else None
        self._lent = own if stored["lent"] else None
        return own

    def _settled(self) -> State:
        if (lent := self._lent) is None:
            return self._state
        return _moved(cast(State, lent.state), cast(State, lent.start), self._state)

    def _follow_user(self) -> None:
        with generators_kept():
            now = _get_state()
        self._state = _moved(self._state, self._users, now) if self._state else now
        self._users = now


def has_drawn_since(seed: int) -> bool:
    """Whether any global generator has moved since `seed_generators(seed)`. It moves them all."""
    found = [_draw(number, 2) for number in range(3)]
    seed_generators(seed)
    return found != [_draw(number, 2) for number in range(3)]


def _moved(own: State, before: State, now: State) -> State:
    """`own`, moved on by as many draws as lead from `before` to `now`; if none do, `now`."""
    result = list(own)
    for number in (n for n in range(3) if not _is_same(before[n], now[n])):
        with generators_kept():
            _SETTERS[number](now[number])
            sought, distance = _draw(number, 4), -1
            for count in _SEARCHES:
                _SETTERS[number](before[number])
                if (distance := _draw(number, count).find(sought)) >= 0:
                    break
            _SETTERS[number](now[number] if distance < 0 else own[number])
            if distance > 0:
                _draw(number, distance // 4)
            result[number] = _get_state()[number]
    return tuple(result)


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(one[k], other[k]) for k in one)
    if isinstance(one, torch.Tensor):
        return torch.equal(one, other)
    return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)


def _draw(generator: int, words: int) -> bytes:
    if generator == 0:
        return torch.empty(words, dtype=torch.int32, device="cpu").random_().numpy().tobytes()
    return np.random.bytes(4 * words) if generator == 1 else random.randbytes(4 * words)


def _storable(state: State) -> list[Any]:
    """With Python's 625 numbers as an array."""
    version, words, spare = state[2]
    return [*state[:2], [version, np.array(words, np.uint32), spare]]


def _from_storable(stored: Sequence[Any]) -> State:
    version, words, spare = stored[2]
    return *stored[:2], (version, tuple(words.tolist()), spare)


_SETTERS: tuple[Any, ...] = (torch.set_rng_state, np.random.set_state, random.setstate)


def _get_state() -> State:
    return torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()


def _set_state(state: State) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])

"""Calling `set_epoch` before each pass, as a plain loop does."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paralleltrain.input.loaders import owners_in


@dataclass
class _Count:
    #: Of its last pass.
    epoch: int
    #: Its whole numbers as that pass left them; None until it ends.
    left: dict[str, int] | None
    #: The user has been seen to set it, and so does for the first pass of each call.
    is_users: bool = False


class Epochs:
    """Counts the passes of each sampler, data set or loader that has a `set_epoch`.

    An epoch that the user has set, or that the object counts itself, is left as it is, and the
    count goes on from there.
    """

    def __init__(self) -> None:
        #: By the ids of their owners, which need not be hashable.
        self._counts: dict[int, _Count] = {}
        self._owners: dict[int, Any] = {}
        #: The number that the user has given to the next pass, if any.
        self.named = 0

    def begin_pass(self, data: Any, is_first_of_call: bool) -> bool:
        """Whether anything has been told."""
        # All are read first, as one may pass the call on to another.
        plans = [(each, *self._plan(each, is_first_of_call)) for _, each in _settable(data)]
        named, self.named = self.named, 0
        for owner, count, is_told in plans:
            count.left = None
            if is_told:
                count.epoch = max(count.epoch, named)
                _tell(owner, count)
        return any(is_told for *_, is_told in plans)

    def end_pass(self, data: Any) -> None:
        for _, owner in _settable(data):
            if (count := self._counts.get(id(owner))) is not None:
                count.left = _numbers(owner)

    def stored(self, data: Any) -> dict[str, int]:
        counts = ((path, self._counts.get(id(owner))) for path, owner in _settable(data))
        return {path: count.epoch for path, count in counts if count is not None}

    def set_by_user(self, data: Any) -> dict[str, int]:
        """Before a checkpoint is restored, the epochs that are not this object's own doing."""
        found = {}
        for path, owner in _settable(data):
            count = self._counts.get(id(owner))
            if (epoch := _epoch_of(owner)) and (count is None or count.left != _numbers(owner)):
                found[path] = epoch
        return found

    def restore(
        self, data: Any, stored: Mapping[str, int], by_user: Mapping[str, int], is_in_pass: bool
    ) -> None:
        for path, owner in _settable(data):
            self._counts.pop(id(owner), None)
            if not is_in_pass and by_user.get(path, 0) > stored.get(path, 0):
                owner.set_epoch(by_user[path])
            elif path in stored and (_epoch_of(owner) or 0) <= stored[path]:
                owner.set_epoch(stored[path])
                numbers = _numbers(owner)
                self._keep(owner, _Count(stored[path], None if is_in_pass else numbers))

    def _plan(self, owner: Any, is_first_of_call: bool) -> tuple[_Count, bool]:
        epoch, numbers = _epoch_of(owner), _numbers(owner)
        if (count := self._counts.get(id(owner))) is None:
            return self._keep(owner, _Count(max(epoch or 0, 0), None, bool(epoch))), True
        if epoch is not None and epoch != count.epoch:
            count.is_users |= count.left != numbers
            count.epoch = epoch
            return count, False
        if epoch is None and count.left not in (None, numbers):
            count.epoch += _shift(count.left or {}, numbers)
            count.is_users = True
            return count, False
        if count.is_users and is_first_of_call:
            return count, False
        count.epoch += 1
        return count, True

    def _keep(self, owner: Any, count: _Count) -> _Count:
        counts, owners, key = self._counts, self._owners, id(owner)
        counts[key] = count
        try:
            owners[key] = weakref.ref(owner, lambda _: (counts.pop(key, None), owners.pop(key)))
        except TypeError:
            owners[key] = owner
        return count


def _tell(owner: Any, count: _Count) -> None:
    before = _numbers(owner)
    owner.set_epoch(count.epoch)
    # One that keeps its epoch under another name shows by this what the user had set.
    if (
        count.epoch == 0
        and _epoch_of(owner) is None
        and (earlier := _shift(_numbers(owner), before)) > 0
    ):
        count.epoch, count.is_users = earlier, True
        owner.set_epoch(earlier)


def _shift(before: Mapping[str, int], after: Mapping[str, int]) -> int:
    """How far the number that has moved least has moved."""
    moves = (after[name] - before[name] for name in before.keys() & after.keys())
    return min(filter(None, moves), key=abs, default=0)


def _settable(data: Any) -> Iterator[tuple[str, Any]]:
    return (each for each in owners_in(data) if callable(getattr(each[1], "set_epoch", None)))


def _epoch_of(owner: Any) -> int | None:
    found = (getattr(owner, name, None) for name in ("epoch", "_epoch"))
    return next((each for each in found if type(each) is int), None)


def _numbers(owner: Any) -> dict[str, int]:
    own = {**getattr(owner, "__dict__", {}), "epoch": _epoch_of(owner)}
    return {name: value for name, value in own.items() if type(value) is int}

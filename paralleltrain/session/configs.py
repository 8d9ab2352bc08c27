"""What a session does besides training, and how often."""

import enum
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from paralleltrain import checks
from paralleltrain.listeners import CheckpointListener
from paralleltrain.session.sources import MinibatchSource, as_source, check_streams


class DataUnit(enum.Enum):
    """What a frequency `(n, unit)` counts. A plain number counts samples."""

    sample = "sample"
    minibatch = "minibatch"
    #: One pass over the source.
    sweep = "sweep"


class Frequency(NamedTuple):
    """Of which at most one is set. With none, an action comes only at the end."""

    samples: int | None = None
    batches: int | None = None
    sweeps: int | None = None
    is_off: bool = False

    @classmethod
    def of(cls, name: str, value: Any) -> "Frequency":
        if value is None:
            return cls()
        count, unit = value if isinstance(value, tuple) and len(value) == 2 else (value, "sample")
        unit = checks.member(DataUnit, f"{name}'s unit", unit)
        if not (count := checks.whole_number(name, count, 0)):
            return cls(is_off=True)
        return cls(*(count if each is unit else None for each in DataUnit))  # type: ignore[arg-type]


class CheckpointConfig:
    """The wrapper's checkpoints, of which one is always taken at the end.

    Args:
        filename: The directory for them.
        restore: Go on from the newest, if there is one.
        preserve_all: Keep them all, and not only the newest.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str],
        frequency: Any = None,
        restore: bool = True,
        preserve_all: bool = False,
    ) -> None:
        every = Frequency.of("frequency", frequency)
        self._restore = checks.flag("restore", restore)
        self._listener = CheckpointListener(
            checks.folder("filename", filename),
            every_samples=every.samples,
            every_batches=every.batches,
            every_epochs=every.sweeps,
            keep=None if checks.flag("preserve_all", preserve_all) else 1,
        )


class _Scoring:
    """One sweep of a source, in order, from its beginning each time."""

    def __init__(self, source: Any, size: int, max_samples: int | None, streams: Any) -> None:
        self._source: MinibatchSource | None = None if source is None else as_source(source)
        self._size = checks.whole_number("minibatch_size", size, 1)
        self._max_samples = checks.count_or_none("max_samples", max_samples)
        self._streams = streams and check_streams("model_inputs_to_streams", streams)

    def _batches(self, training_streams: Mapping[str, Any]) -> Any:
        if self._source is None:
            return None
        streams = self._streams or training_streams
        return self._source._batches(streams, lambda *_: self._size, False, self._max_samples)[0]


class CrossValidationConfig(_Scoring):
    """Scores a source as training goes on.

    Args:
        callback: `f(index, average_error, num_samples, num_minibatches)`. If it returns False,
            training stops. Without a source, it is given zeros.
        max_samples: Score only the first so many.
        model_inputs_to_streams: If they differ from the training source's.
    """

    def __init__(
        self,
        minibatch_source: Any = None,
        frequency: Any = None,
        minibatch_size: int = 32,
        callback: Callable[[int, float, int, int], bool | None] | None = None,
        max_samples: int | None = None,
        model_inputs_to_streams: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(minibatch_source, minibatch_size, max_samples, model_inputs_to_streams)
        if self._source is None and callback is None:
            raise ValueError("CrossValidationConfig needs a minibatch_source, a callback or both.")
        self._frequency = Frequency.of("frequency", frequency)
        if self._source and isinstance(self._source._data, Iterator) and any(self._frequency[:3]):
            checks.repeatable("The cross-validation source", self._source._data)
        form = "f(index, average_error, num_samples, num_minibatches)"
        self._callback = callback and checks.function("callback", callback, form)


class TestConfig(_Scoring):
    """Scores a source once, with the final weights."""

    __test__ = False  # Or pytest would collect it from the tests of those who import it.

    def __init__(
        self,
        minibatch_source: Any,
        minibatch_size: int = 32,
        model_inputs_to_streams: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(as_source(minibatch_source), minibatch_size, None, model_inputs_to_streams)

"""A folder of ready-made minibatches, one to a file."""

import contextlib
import fnmatch
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from paralleltrain import checks
from paralleltrain.checkpoint import files
from paralleltrain.data import minibatch
from paralleltrain.errors import DataError
from paralleltrain.system.writing import failure_text

#: There for as long as a save is. Not hidden, so that a copy of the folder's files takes it along.
_UNFINISHED = "UNFINISHED-SAVE"


def save_minibatches(
    data: Iterable[Any], directory: str | os.PathLike[str], *, format: str = "safetensors"
) -> int:
    """Write each batch to a file of its own, and return how many there were.

    A save that fails removes what it wrote. One that is killed leaves a folder that readers refuse.

    Args:
        directory: Made if need be. It must hold no minibatches yet.
        format: "safetensors" or "npz".
    """
    checks.check_batches(data)
    if isinstance(data, tuple) and any(hasattr(each, "shape") for each in data):
        raise TypeError("data takes batches, but this tuple looks like one. Pass [(x, y)].")
    folder = checks.folder("directory", directory)
    extension = checks.choice("format", format, minibatch.FORMATS)
    marker = folder / _UNFINISHED
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            marker.touch(exist_ok=False)  # Of two saves at once, only one gets past this.
        except FileExistsError:
            raise _unfinished(folder) from None
    written: list[Path] = []
    try:
        if found := _minibatches_in(folder):
            raise DataError(
                f"{folder} already holds minibatches, such as {found[0].name}. Nothing was "
                "changed. Remove them, or save to another directory."
            )
        with _writing(folder):
            files.sync(folder)
        for number, batch in enumerate(data):
            written.append(folder / f"batch-{number:06}.{extension}")
            with _writing(written[-1]):
                minibatch.write(written[-1], batch)
        if not written:
            raise DataError("The data is empty, so nothing was saved. Is it a used-up generator?")
        with _writing(folder):
            files.sync(folder)
    except BaseException:
        for path in (*written, marker):  # If this is cut short too, the marker stays.
            if not path.is_dir():
                path.unlink(missing_ok=True)
        raise
    with _writing(folder):
        marker.unlink()
        files.sync(folder)
    return len(written)


class ExistingMiniBatchDataSetIterator:
    """The minibatches in a folder, in natural order, each read from its file when it is asked for.

    The folder is listed once, when this is made. Every `iter()` starts at the first batch.

    Args:
        pattern: Only files whose names match, in any letter case: "train-*" or "dataset-%d.npz".
        preprocessor: `f(batch)` returns the batch to use in its place.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        pattern: str | None = None,
        preprocessor: Callable[[Any], Any] | None = None,
    ) -> None:
        folder = checks.folder("directory", directory)
        wanted = _matcher("*" if pattern is None else checks.text("pattern", pattern))
        if preprocessor is not None:
            checks.function("preprocessor", preprocessor, "f(batch)")
        self._preprocessor = preprocessor
        found = _minibatches_in(folder)
        # After the listing, which a save that began a moment ago would otherwise slip into.
        if (folder / _UNFINISHED).exists():
            raise _unfinished(folder)
        self._paths = [path for path in found if wanted.match(path.name)]
        if not found:
            raise DataError(
                f"{folder} holds no .safetensors or .npz files. Sub-folders are not searched."
            )
        if not self._paths:
            raise DataError(
                f"No minibatch in {folder} matches the pattern {pattern!r}. They have names such "
                f"as {found[0].name}."
            )
        _refuse_two_formats(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no minibatch {index}: the folder has {len(self)}.")
        batch = minibatch.read(self._paths[index])
        if self._preprocessor is None:
            return batch
        if (processed := self._preprocessor(batch)) is None:
            raise DataError("The preprocessor returned None. It must return the batch.")
        return processed


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(failure_text(path, error)) from error


def _unfinished(folder: Path) -> DataError:
    return DataError(
        f"A save into {folder} is still running, or was interrupted. If none is running, remove "
        f"{_UNFINISHED} and the batch files from it, and save again."
    )


def _minibatches_in(folder: Path) -> list[Path]:
    try:
        paths = [
            path
            for path in folder.iterdir()
            if minibatch.format_of(path) in minibatch.FORMATS and not path.name.startswith(".")
        ]
        # A broken link stays, so that the loss of its batch is reported.
        return sorted((path for path in paths if path.is_file() or not path.exists()), key=_natural)
    except OSError as error:
        raise DataError(f"Could not read {folder}: {error.strerror or error}.") from error


def _natural(path: Path) -> tuple[list[Any], str]:
    pieces = re.split(r"([0-9]+)", path.stem.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], path.name


def _matcher(pattern: str) -> re.Pattern[str]:
    # No file's name holds a NUL, so it can stand for %d while the wildcards are translated.
    translated = fnmatch.translate(re.sub(r"%[0-9]*d", "\0", pattern))
    return re.compile(translated.replace("\0", "[0-9]+"), re.IGNORECASE)


def _refuse_two_formats(paths: list[Path]) -> None:
    """A folder converted from one format to the other would give each sample twice."""
    by_stem: dict[str, Path] = {}
    for path in paths:
        if (other := by_stem.setdefault(path.stem, path)) is not path:
            raise DataError(
                f"{path.parent} holds both {other.name} and {path.name}. Remove one, or choose a "
                f"format with pattern='*{path.suffix}'."
            )

"""What every reader of a data file shares: a limit on its size, and errors that name it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from paralleltrain.errors import DataError, ParallelTrainError

#: Of one file, unpacked. A few megabytes of zip or gzip can unpack to more than any memory.
MOST_BYTES = 4 << 30


def check_size(path: Path, size_bytes: int) -> None:
    if size_bytes > MOST_BYTES:
        raise DataError(
            f"{path} comes to {size_bytes:,} bytes of data, and the limit for one file is "
            f"{MOST_BYTES / 2**30:g} GiB. Split it into smaller files."
        )


@contextlib.contextmanager
def as_data_error(path: Path, kind: str) -> Iterator[None]:
    """Around reading a file. Decoders of damaged input raise errors of almost any type."""
    try:
        yield
    except DataError:
        raise
    except ParallelTrainError as error:
        raise DataError(str(error)) from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"Could not read {path}: {error.strerror}.") from error
        raise DataError(
            f"{path} is damaged, or is not {kind} ({error}). Make or fetch it again."
        ) from error

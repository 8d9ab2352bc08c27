"""Reading recordings of spoken digits, as log-mel frames.

Files are named as in the Free Spoken Digit Dataset (Jakobovski/free-spoken-digit-dataset,
CC BY-SA 4.0): digit_speaker_index.wav. Indices 0 to 4 are the test set.
"""

import functools
import re
import tarfile
import wave
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch

BANDS = 24
Recording = tuple[torch.Tensor, int]

_NAME = re.compile(r"(\d)_.+_(\d+)\.wav", re.IGNORECASE)
_WINDOW_SECONDS, _HOP_SECONDS, _TOP_HERTZ = 0.032, 0.016, 4000
_LONGEST_SECONDS = 60


class RecordingError(Exception):
    """The message names the file and what is wrong with it."""


def read(source: Path) -> tuple[list[Recording], list[Recording]]:
    """The training and test sets in a folder or a tar archive, as (frames, digit)."""
    found: dict[bool, dict[str, Recording]] = {False: {}, True: {}}
    try:
        for path, file in _files(source):
            if named := _NAME.fullmatch(path.rpartition("/")[2]):
                frames = _log_mel(*_samples(path, file))
                found[int(named[2]) < 5][path.lower()] = frames, int(named[1])
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise RecordingError(f"{source} is not a folder or a whole tar archive: {reason}") from None
    if not all(found.values()):
        raise RecordingError(
            f"{source} needs files named digit_speaker_index.wav: indices 0 to 4 to test on, and "
            f"higher ones to train on. It has {len(found[True])} to test on and "
            f"{len(found[False])} to train on. If they are in an archive, name that file"
        )
    train, test = ([part[name] for name in sorted(part)] for part in found.values())
    return train, test


def _files(source: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if source.is_dir():
        for path in filter(Path.is_file, source.rglob("*.[wW][aA][vV]")):
            with path.open("rb") as file:
                yield path.as_posix(), file
        return
    with tarfile.open(source) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            yield member.name, archive.extractfile(member)


def _samples(path: str, file: IO[bytes]) -> tuple[torch.Tensor, int]:
    try:
        with wave.open(file) as sound:
            channels, width, rate, count, *_ = sound.getparams()
            if width != 2 or rate < 2 * _TOP_HERTZ or not 0 < count <= _LONGEST_SECONDS * rate:
                raise wave.Error(f"it has {count} samples of {8 * width} bits at {rate} Hz")
            values = np.frombuffer(sound.readframes(count), "<i2").reshape(count, channels)
    except (wave.Error, EOFError, ValueError) as error:
        raise RecordingError(
            f"{path} cannot be used ({error}). Save it as 16-bit PCM WAV, at 8 kHz or more and of "
            f"at most {_LONGEST_SECONDS} s"
        ) from None
    return torch.from_numpy(values.mean(1, dtype=np.float32) / 2**15), rate


def _log_mel(samples: torch.Tensor, rate: int) -> torch.Tensor:
    size, hop = round(_WINDOW_SECONDS * rate), round(_HOP_SECONDS * rate)
    window = torch.hann_window(size) / size
    waves = torch.stft(samples, size, hop, window=window, pad_mode="constant", return_complex=True)
    frames = (waves.abs().square().T @ _mel_filters(size, rate) + 1e-12).log()
    return (frames - frames.mean()) / frames.std().clamp(min=1e-3)


@functools.cache
def _mel_filters(size: int, rate: int) -> torch.Tensor:
    """Overlapping triangles, evenly spaced in pitch."""
    pitches = torch.log1p(torch.fft.rfftfreq(size, 1 / rate) / 700)
    places = pitches / np.log1p(_TOP_HERTZ / 700) * (BANDS + 1)
    return (1 - (places[:, None] - torch.arange(1, BANDS + 1)).abs()).clamp(min=0)

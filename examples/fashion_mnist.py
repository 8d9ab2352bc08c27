"""Finding, downloading and reading Fashion-MNIST.

The data set is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research
(arXiv:1708.07747), under the MIT licence.
"""

import gzip
import hashlib
import http.client
import os
import re
import tempfile
import threading
import time
import urllib.request
import zlib
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from paralleltrain import DataError
from paralleltrain.data import read_idx

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
)
#: Of the unpacked files, as distributors compress them differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
CLASSES = 10
#: Of the pixels, on their scale of 0 to 255.
MEAN, DEVIATION = 73.0, 90.0
_MOST_BYTES = 1 << 30
_SILENCE_SECONDS = 3.0
_DOWNLOAD_SECONDS = 300.0


class UnavailableError(Exception):
    """Fashion-MNIST cannot be had; the message says why."""


_DOWNLOAD_ERRORS = (OSError, EOFError, zlib.error, http.client.HTTPException, UnavailableError)


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home) / "paralleltrain" / "fashion-mnist"


def local_folder() -> Path | None:
    """Debian's package or an earlier download, if either is here."""
    return next((each for each in (DEBIAN_FOLDER, cache_folder()) if not _missing(each)), None)


def read_folder(folder: Path) -> tuple[TensorDataset, TensorDataset]:
    """The training and test sets: standardised 1x28x28 images, and labels."""
    if not folder.is_dir():
        raise UnavailableError(f"{folder} is not a folder")
    if missing := _missing(folder):
        raise UnavailableError(f"{folder} lacks {', '.join(missing)} (gzipped or not)")
    files = _files_in(folder)
    paths = [files[_key(name)] for name in SHA256]
    return _read_pair(*paths[:2]), _read_pair(*paths[2:])


def download(folder: Path, mirrors: Sequence[str] = MIRRORS) -> Path:
    """Fetch the files that `folder` lacks. Only a file with the right checksum is kept."""
    for name in _missing(folder):
        problems = []
        for mirror in mirrors:
            try:
                packed = _fetch(f"{mirror}{name}.gz")
                _store(packed, folder / f"{name}.gz", SHA256[name])
                break
            except _DOWNLOAD_ERRORS as error:
                problems.append(str(error))
        else:
            reasons = "; ".join(dict.fromkeys(problems))
            raise UnavailableError(f"{name} could not be downloaded ({reasons})")
    return folder


def _fetch(url: str) -> bytes:
    outcome: list[http.client.HTTPResponse | Exception] = []

    def connect() -> None:
        try:
            outcome.append(urllib.request.urlopen(url, timeout=_SILENCE_SECONDS))
        except Exception as error:
            outcome.append(error)

    # In a thread, as urlopen's timeout does not cover looking up the host's name.
    thread = threading.Thread(target=connect, daemon=True)
    thread.start()
    thread.join(_SILENCE_SECONDS + 0.5)
    if not outcome or isinstance(outcome[0], Exception):
        raise UnavailableError(outcome[0] if outcome else "no answer")
    deadline, packed = time.monotonic() + _DOWNLOAD_SECONDS, bytearray()
    with outcome[0] as response:
        while chunk := response.read1(1 << 20):
            packed += chunk
            if len(packed) > _MOST_BYTES or time.monotonic() > deadline:
                raise UnavailableError("the download is too large or too slow")
    return bytes(packed)


def _store(packed: bytes, path: Path, sha256: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        partial = Path(scratch) / "download"
        partial.write_bytes(packed)
        with gzip.open(partial) as file:
            unpacked = file.read(_MOST_BYTES)
        if hashlib.sha256(unpacked).hexdigest() != sha256:
            raise UnavailableError("wrong checksum")
        partial.replace(path)


def _key(name: str) -> str:
    """Unpackers and browsers change case and punctuation, and drop or keep the .gz."""
    return re.sub(r"[^a-z0-9]", "", name.lower()).removesuffix("gz")


def _files_in(folder: Path) -> dict[str, Path]:
    # Below the folder itself are the places where torchvision keeps its download.
    places = (folder / "FashionMNIST" / "raw", folder / "raw", folder)
    paths = (path for place in places for path in sorted(place.glob("[!.]*")))
    return {_key(path.name): path for path in paths if path.is_file()}


def _missing(folder: Path) -> list[str]:
    files = _files_in(folder)
    return [name for name in SHA256 if _key(name) not in files]


def _read_bytes(path: Path) -> torch.Tensor:
    try:
        values = read_idx(path)
    except DataError as error:
        raise UnavailableError(str(error).rstrip(".")) from error
    if values.dtype != torch.uint8:
        raise UnavailableError(f"{path} holds {values.dtype}, not bytes")
    return values


def _read_pair(image_file: Path, label_file: Path) -> TensorDataset:
    images, labels = _read_bytes(image_file), _read_bytes(label_file)
    is_paired = labels.dim() == 1 and images.shape == (len(labels), 28, 28)
    if not is_paired or not len(labels) or labels.max() >= CLASSES:
        raise UnavailableError(
            f"{image_file} and {label_file.name} are not 28x28 images with a label of 0 to 9 each"
        )
    return TensorDataset(images.float().unsqueeze(1).sub_(MEAN).div_(DEVIATION), labels.long())

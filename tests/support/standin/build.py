"""Compiles the backend, once for each version of its source and of torch."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent
_COMPILE_SECONDS = 280
#: With this on its path, a process registers the stand-in as it imports torch.
_DISTRIBUTION = {
    "METADATA": "Metadata-Version: 2.1\nName: standin\nVersion: 0\n",
    "entry_points.txt": f"[torch.backends]\nstandin = {__package__}:join\n",
}


def compiler():
    return shutil.which(os.environ.get("CXX", "c++"))


def built_library():
    """Its folder also holds the distribution."""
    digest = hashlib.sha256(f"{torch.__version__} {torch.__file__}".encode())
    for source in sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cpp")]):
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "paralleltrain-tests" / f"standin-{digest.hexdigest()[:16]}"
    (folder / "standin-0.dist-info").mkdir(parents=True, exist_ok=True)
    library = folder / "backend.so"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            for name, text in _DISTRIBUTION.items():
                (folder / "standin-0.dist-info" / name).write_text(text)
            _compile(folder / "unfinished.so")
            (folder / "unfinished.so").rename(library)
    return library


def _compile(target):
    root = Path(torch.__file__).parent
    headers = [root / "include", root / "include/torch/csrc/api/include"]
    command = [
        *(compiler(), "-std=c++20", "-shared", "-fPIC", "-w", "-DNDEBUG", "-o", target),
        "-DAT_PER_OPERATOR_HEADERS",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-I{each}" for each in headers),
        *(_SOURCES / "backend.cpp", f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"),
    ]
    subprocess.run(command, check=True, timeout=_COMPILE_SECONDS)

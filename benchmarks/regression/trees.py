"""The two copies of the library that are compared, and how to run Python on each."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

WORKING_TREE = Path(__file__).resolve().parents[2]


def commit_of(revision: str) -> str:
    command = ["git", "rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}"]
    found = subprocess.run(command, cwd=WORKING_TREE, capture_output=True, text=True)
    if found.returncode:
        raise SystemExit(f"git knows no revision {revision!r} in {WORKING_TREE}.")
    return found.stdout.strip()


@contextlib.contextmanager
def exported(commit: str) -> Iterator[Path]:
    """A folder with that commit's library and today's benchmarks, so only the library differs.

    `benchmarks/warm.py` reaches inside the library, and so is the commit's too.
    """
    with tempfile.TemporaryDirectory() as folder:
        for name in ("benchmarks", "examples"):
            shutil.copytree(WORKING_TREE / name, Path(folder, name))
        command = ["git", "archive", commit, "paralleltrain", "benchmarks/warm.py"]
        archive = subprocess.run(command, cwd=WORKING_TREE, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        yield Path(folder)


def start(tree: Path, module: str, *arguments: Any, **options: Any) -> subprocess.Popen[str]:
    """`python -m module`, in which `import paralleltrain` finds `tree`'s copy."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    return subprocess.Popen(command, cwd=tree, env=environment, text=True, **options)

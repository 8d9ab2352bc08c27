"""Whether seeded runs give a revision's weights, optimizer state, buffers and losses, exactly."""

import fnmatch
import hashlib
import platform
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.regression import scenarios, trees

_DIFFERENCES_SHOWN = 4


def run(commit: str, patterns: Sequence[str], cache: Path | None) -> bool:
    """Print a line for each scenario, and return whether all were the same."""
    names = _chosen(patterns)
    with tempfile.TemporaryDirectory() as scratch:
        theirs = (cache or Path(scratch)).resolve() / f"{commit[:12]}-{_setup_digest()}"
        ours = Path(scratch, "working-tree")
        if missing := [name for name in names if not (theirs / name).exists()]:
            with trees.exported(commit) as tree:
                _record(tree, theirs, missing)
        _record(trees.WORKING_TREE, ours, names, "--resume-from", theirs)
        found = {name: _compare(theirs / name, ours / name) for name in names}
    for name, problems in found.items():
        print(f"{'DIFFERS' if problems else 'same':8}{name}")
        for problem in problems[:_DIFFERENCES_SHOWN]:
            print(f"{'':10}{problem}")
        if len(problems) > _DIFFERENCES_SHOWN:
            print(f"{'':10}and {len(problems) - _DIFFERENCES_SHOWN} more")
    same = sum(not problems for problems in found.values())
    print(f"\n{same} of {len(names)} scenarios give the bits of {commit[:7]}.")
    return same == len(names)


def differences(expected: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    """Between two outcomes, each a flat dict of tensors and texts."""
    found = []
    for key in expected | actual:
        if key not in actual or key not in expected:
            found.append(f"{key}: only in the {'revision' if key in expected else 'working tree'}")
        elif difference := _difference(expected[key], actual[key]):
            found.append(f"{key}: {difference}")
    return found


def _difference(expected: Any, actual: Any) -> str | None:
    if _describe(expected) != _describe(actual):
        return f"was {_describe(expected)}, is {_describe(actual)}"
    if torch.is_tensor(expected) and not torch.equal(_bytes(expected), _bytes(actual)):
        return f"differs by up to {(expected.double() - actual.double()).abs().max():.3g}"
    return None


def _describe(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if torch.is_tensor(value) else value


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(torch.uint8)


def _compare(theirs: Path, ours: Path) -> list[str]:
    for side, folder in (("revision", theirs), ("working tree", ours)):
        if not folder.exists():
            return [f"it failed in the {side}; see above"]
    return differences(*(torch.load(each / scenarios.OUTCOME) for each in (theirs, ours)))


def _chosen(patterns: Sequence[str]) -> list[str]:
    names = list(scenarios.SCENARIOS)
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise SystemExit(f"No scenario matches {pattern!r}. There are: {', '.join(names)}.")
    return [name for name in names if any(fnmatch.fnmatch(name, each) for each in patterns)]


def _setup_digest() -> str:
    """Of all that cached outcomes depend on, besides the commit."""
    setup = [Path(scenarios.__file__).read_text(), torch.__version__, platform.node()]
    return hashlib.sha256(repr(setup).encode()).hexdigest()[:12]


def _record(tree: Path, folder: Path, names: Iterable[str], *options: Any) -> None:
    trees.start(tree, "benchmarks.regression.record", folder, *names, *options).wait()

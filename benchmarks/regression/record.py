"""Runs scenarios on whichever copy of the library it imports, and saves what each one gave."""

import argparse
import logging
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.regression.scenarios import OUTCOME, SCENARIOS, Resumed
from benchmarks.warm import workers_kept


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, f"{path}/{key}")
    else:
        yield path[1:], value.to_dense().clone() if torch.is_tensor(value) else repr(value)


def _run(name: str, folder: Path, resume_from: Path | None) -> Any:
    scenario = SCENARIOS[name]
    torch.manual_seed(0)
    if not isinstance(scenario, Resumed):
        return scenario()
    if resume_from:
        return scenario.resume(resume_from / name / "run", folder / "run")
    scenario.stop_early(folder / "run")
    return scenario.unbroken()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets a folder for each scenario that ran")
    parser.add_argument("names", nargs="+")
    parser.add_argument("--resume-from", type=Path, help="the folder of the revision's run")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    logging.getLogger("paralleltrain").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    with workers_kept():
        for name in options.names:
            # Renamed once whole, so that a cache never holds half of a scenario.
            with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                (folder := Path(scratch, name)).mkdir()
                try:
                    outcome = _run(name, folder, options.resume_from)
                    torch.save(dict(_leaves(outcome)), folder / OUTCOME)
                    folder.rename(options.folder / name)
                except Exception:
                    print(f"{name} failed:\n{traceback.format_exc()}", file=sys.stderr)


if __name__ == "__main__":
    main()

"""The suite: paralleltrain beside its peers, written as JSON, tables and plots.

Run it on an otherwise idle machine. Each part adds to the results that are in the folder already.
docs/reference/performance.md describes the parts.
"""

import argparse
import contextlib
import functools
import json
import platform
import shutil
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    accuracy,
    collective,
    contenders,
    growth,
    loops,
    network,
    projection,
    search,
    startup,
    straggler,
    tasks,
    throughput,
    workloads,
)
from examples.demo import positive
from paralleltrain import checks
from paralleltrain.system.resources import usable_cores

PARTS = ["throughput", "accuracy", "collective", "straggler", "growth", "startup"]
_BY_TASK = ("throughput", "accuracy", "straggler", "search")
_VERSION = 1


def parser(epilog: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=epilog)
    add, styles = parser.add_argument, [contenders.TUNED, contenders.TUTORIAL]
    add(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"by default all of {', '.join(PARTS)}. Also: search, for the settings of accuracy",
    )
    add("--out", type=Path, default=Path("benchmark-results"), help="the folder (%(default)s)")
    add("--text", type=Path, help="for the transformer; without it, random characters")
    add("--tasks", "--workloads", nargs="+", choices=tasks.NAMES, default=tasks.NAMES, help="(all)")
    add("--peers", nargs="*", choices=loops.PEERS, default=loops.PEERS, help="whom to race (all)")
    add(
        "--styles",
        nargs="+",
        choices=styles,
        default=styles,
        help="how the peers are written (both)",
    )
    add("--workers", type=positive, default=2, help="ours, and each peer's processes (2)")
    add("--repeats", type=positive, default=7, help="of each timing (7)")
    add("--seconds", type=positive, default=4, help="of each of our trials for throughput (4)")
    add("--seeds", type=positive, default=3, help="for time to accuracy (3)")
    add("--quick", action="store_true", help="only check that everything runs")
    return parser


def main(parser: argparse.ArgumentParser, argv: list[str]) -> None:
    options = parser.parse_args(argv)
    parts = options.parts or PARTS
    if unknown := set(parts) - {*PARTS, "search"}:
        known = ", ".join([*PARTS, "search"])
        parser.error(f"there is no part {min(unknown)!r}. Choose from {known}. {parser.epilog}")
    if options.workers < 2:
        parser.error("--workers must be at least 2. One process is among the peers.")
    if options.text:
        tasks.read_text(options.text)
    if options.out.is_file():
        parser.error(f"--out takes a folder, and {options.out} is a file.")
    try:
        checks.optional_module("matplotlib", "The suite", extra="benchmarks")
        options.out.mkdir(parents=True, exist_ok=True)
        results = _earlier_results(options.out / "results.json")
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
    if network.is_possible():  # Some peers listen on every interface.
        network.isolate()
        network.open_loopback()
    suite = _Suite(options)
    if not options.quick and {"accuracy", "search"} & set(parts) and suite.has_random_images:
        parser.error("time to accuracy needs Fashion-MNIST. Run the demo once to download it.")
    if results.get("setup", suite.setup) != suite.setup:
        parser.error(f"{options.out} holds results for {results['setup']}. Choose another --out.")
    print(suite.setup, end="\n\n", flush=True)
    results |= {"version": _VERSION, "setup": suite.setup}
    with contextlib.closing(suite):
        for part in parts:
            found = getattr(suite, part)()
            results[part] = results.get(part, {}) | found if part in _BY_TASK else found
            _write(results, options.out, options.workers)
    print(f"{options.out} has results.json, tables.md and the plots.")


class _Suite:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._quick = options, options.quick
        self._source = tasks.Source(options.quick, options.text and options.text.resolve())
        self._repeats, self._seconds = (1, 0) if self._quick else (options.repeats, options.seconds)
        self._processes = contextlib.ExitStack()
        self._contenders: contenders.Contenders | None = None
        images = workloads.load_data(self._quick)[0]
        self.has_random_images = images == workloads.RANDOM_IMAGES
        self.setup = (
            f"{options.workers} workers{', quick' * self._quick}; {images}; {usable_cores()} cores "
            f"of {processor()}; torch {torch.__version__}"
        )

    @functools.cached_property
    def _peers(self) -> list[str]:
        return [peer for peer in self._options.peers if _can_run(peer)]

    @property
    def _names(self) -> list[str]:
        return [contenders.name_of(p, style) for style in self._options.styles for p in self._peers]

    @property
    def _settings(self) -> Path:
        own = self._options.out / search.SETTINGS.name
        return own if own.exists() else search.SETTINGS

    def _started(self) -> contenders.Contenders:
        if self._contenders is None:
            started = contenders.started(self._options.workers)
            self._contenders = self._processes.enter_context(started)
        return self._contenders

    def close(self) -> None:
        self._contenders = None
        self._processes.close()

    def throughput(self) -> Any:
        given = self._options.tasks, self._names, self._source, self._repeats, self._seconds
        return throughput.run(self._started(), *given)

    def accuracy(self) -> Any:
        seeds = 1 if self._quick else self._options.seeds
        given = self._options.tasks, self._names, self._source, seeds, self._settings
        return accuracy.run(self._started(), *given)

    def search(self) -> Any:
        own, names = self._options.out / search.SETTINGS.name, self._options.tasks
        if tasks.TRANSFORMER in names and not (self._source.text or self._quick):
            raise SystemExit("The transformer's search needs --text. Give it, or other --tasks.")
        if not own.exists():
            shutil.copy(search.SETTINGS, own)
        return search.run(self._started(), names, self._source, own)

    def collective(self) -> Any:
        sizes = [1000, 100_000] if self._quick else collective.SIZES
        return collective.run(self._started().group, sizes, self._repeats)

    def straggler(self) -> Any:
        names = self._options.tasks[:1] if self._quick else self._options.tasks
        return straggler.run(self._started(), names, self._source, self._repeats, self._seconds)

    def growth(self) -> Any:
        self._started()
        counts = [2] if self._quick else [2, 4, 8, 16]
        return growth.run(self._options.workers, counts, self._repeats, self._quick)

    def startup(self) -> Any:
        self.close()  # Here, workers really start.
        peers = self._peers[1:2] if self._quick else self._peers
        return startup.run(peers, self._options.workers, self._repeats, self._source)


def _can_run(peer: str) -> bool:
    if (reason := loops.why_not(peer)) is not None:
        print(f"{peer} is left out: {reason}.\n", flush=True)
    return reason is None


def _earlier_results(path: Path) -> dict[str, Any]:
    try:
        results = json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}
    except ValueError:
        results = None
    if not isinstance(results, dict) or results.get("version", _VERSION) != _VERSION:
        raise ValueError(f"{path} is not this suite's. Remove it, or choose another --out.")
    return results


def _write(results: dict[str, Any], folder: Path, workers: int) -> None:
    from benchmarks import plots  # It needs an optional package.

    starts = results.get("startup", {}).get("scripts", {})
    tables = [results["setup"]]
    tables += [accuracy.table(*item, starts) for item in results.get("accuracy", {}).items()]
    tables += [throughput.table(*item) for item in results.get("throughput", {}).items()]
    others = {
        "collective": collective,
        "straggler": straggler,
        "startup": startup,
        "growth": growth,
    }
    tables += [module.table(results[name]) for name, module in others.items() if name in results]
    if "growth" in results and "collective" in results:
        tables.append(projection.table(results["growth"], results["collective"], workers))
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (folder / "tables.md").write_text("\n\n".join(tables) + "\n", encoding="utf-8")
    plots.draw(results, folder)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())

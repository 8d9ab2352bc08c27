"""Real jobs from start to exit: the README's table and plot.

Run it on an otherwise idle machine. docs/reference/performance.md describes the method.
"""

import argparse
import json
import math
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import network, report, suite
from benchmarks.real import AS_WRITTEN, COMPILED, CONTENDERS, DDP, JOBS, OURS, data, launch, short
from benchmarks.real.tables import markdown
from examples.demo import positive
from paralleltrain import checks
from paralleltrain.system.resources import usable_cores

_PARTS = ["startup", "jobs"]
#: A scale that leaves one batch in each epoch.
_LEAST = 0.001
_WARM_FITS = 21


def _scale(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"takes a number above 0, not {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks headline", description=__doc__)
    add = parser.add_argument
    add("--text", type=Path, help="a UTF-8 file, for the two language models")
    add("--recordings", type=Path, help="the spoken digits, as a folder or a tar archive")
    add("--census", type=Path, help="the folder of adult.data and adult.test")
    add("--jobs", nargs="+", choices=JOBS, default=JOBS, help="(all)")
    names = list(CONTENDERS)
    usual = [each for each in names if each != COMPILED]
    about = f"beside {AS_WRITTEN} (all but {COMPILED}, which adds half as much time again)"
    add("--contenders", nargs="+", choices=names, default=usual, help=about)
    add("--parts", nargs="+", choices=_PARTS, default=_PARTS, help="(both)")
    add("--repeats", type=positive, default=3, help="of each timing (3)")
    add("--scale", type=_scale, default=1.0, help="multiplies the amount of training (1)")
    add("--out", type=Path, default=Path("benchmark-results"), help="the folder (%(default)s)")
    add("--data", type=Path, help="where the jobs' files are prepared, and kept (in --out)")
    add("--prepare", action="store_true", help="only prepare those files")
    add("--quick", action="store_true", help="only check that everything runs, on made-up data")
    return parser


def main(argv: list[str]) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    options.data = options.data or options.out / ("quick-data" if options.quick else "data")
    if options.quick:
        options.repeats, options.scale = 1, _LEAST
    try:
        checks.optional_module("matplotlib", "This benchmark", extra="benchmarks")
        options.out.mkdir(parents=True, exist_ok=True)
    except (ImportError, OSError) as error:
        parser.error(str(error))
    jobs = [job for job in JOBS if job in options.jobs and "jobs" in options.parts]
    for job in jobs:
        data.prepare(job, options.data, vars(options), options.quick)
    if options.prepare:
        return print(f"{options.data} has the jobs' files.")
    names = [name for name in CONTENDERS if name in (AS_WRITTEN, *options.contenders)]
    if jobs and DDP in names:
        if network.is_possible():
            launch.isolate()
        else:
            print("DDP is left out: torchrun listens on every interface, so needs a namespace.")
            names.remove(DDP)
    headline = _Headline(options)
    if "startup" in options.parts:
        headline.startup()
    with tempfile.TemporaryDirectory() as cache:
        for job in jobs:
            headline.race(job, names, cache)
    headline.finish()


class _Headline:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._failures = options, 0
        size = "quick" if options.quick else f"scale {options.scale:g}"
        setup = (
            f"{size}; {options.repeats} repeat(s); {usable_cores()} cores of {suite.processor()}; "
            f"torch {torch.__version__}"
        )
        self._results: dict[str, Any] = {"version": 1, "setup": setup, "startup": {}, "runs": {}}
        self._results |= {"cold": {}, "cold_scale": min(options.scale, 1)}
        print(setup, end="\n\n", flush=True)

    def startup(self) -> None:
        def figure(way: str, fits: int, key: str, _: int) -> float:
            return launch.script(["-m", short.__name__, way, str(fits)], self._options.data)[key]

        scripts = {way: partial(figure, way, 0, "seconds") for way in short.WAYS}
        ours = [way for way in short.WAYS if way != short.PLAIN]
        fits = {way: partial(figure, way, _WARM_FITS, "milliseconds") for way in ours}
        if not self._options.quick:
            figure(ours[-1], 0, "seconds", 0)  # Kernels get compiled, and files read.
        self._results["startup"] = {
            "seconds": report.interleave(scripts, self._options.repeats),
            "milliseconds": report.interleave(fits, 1),
        }
        self._write()

    def race(self, job: str, names: list[str], cache: str) -> None:
        def trial(name: str, repeat: int) -> float:
            outcome = self._run(job, name, self._options.scale, repeat, cache)
            self._results["runs"].setdefault(job, {}).setdefault(name, []).append(outcome)
            self._write()
            seconds = outcome.get("seconds", math.nan)
            print(f"{job}; {CONTENDERS[name]}: {seconds:.1f} s", flush=True)
            return seconds

        if not self._options.quick:  # So that no one is the first to read a module or a file.
            self._run(job, OURS if OURS in names else AS_WRITTEN, _LEAST, 0, cache)
            if DDP in names and not self._results["runs"]:
                self._run(job, DDP, _LEAST, 0, cache)
        if COMPILED in names:
            # Any shorter, and it might end before it has met the shapes that workers are given.
            cold = self._run(job, COMPILED, self._results["cold_scale"], 0, cache)
            if "seconds" in cold:
                self._results["cold"][job] = cold["seconds"]
        report.interleave({name: partial(trial, name) for name in names}, self._options.repeats)

    def finish(self) -> None:
        from benchmarks import plots  # It needs an optional package.

        out = self._options.out
        if self._results["runs"]:
            plots.headline(self._results["runs"], out / "headline.png")
        print(f"\n{markdown(self._results)}\nThe results are {out / 'headline.*'}.")
        if self._failures:
            raise SystemExit(f"{self._failures} run(s) failed. Their errors are above.")

    def _run(self, job: str, name: str, scale: float, seed: int, cache: str) -> dict[str, Any]:
        given = self._options.data, scale, seed
        try:
            return launch.job(job, name, *given, TORCHINDUCTOR_CACHE_DIR=cache)
        except launch.ScriptError as error:  # The other runs are still worth their time.
            self._failures += 1
            print(error, flush=True)
            return {"error": str(error)}

    def _write(self) -> None:
        out = self._options.out
        (out / "headline.json").write_text(json.dumps(self._results, indent=1) + "\n")
        (out / "headline.md").write_text(markdown(self._results), encoding="utf-8")

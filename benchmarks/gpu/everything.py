"""Runs the device tests and the GPU benchmarks within a time limit, and writes one report.

Each part is a process of its own, so one that fails or hangs costs only its own time.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[2]
_GRACE_SECONDS = 5
_MANY_CORES = 8
_MOST_LINES = 400
_ABOUT_THE_MACHINE = """
import platform, torch
from paralleltrain.system.resources import usable_cores
print(f"Python {platform.python_version()}, torch {torch.__version__}, {usable_cores()} cores")
for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
    print(f"GPU {index}: {torch.cuda.get_device_properties(index)}")
"""
#: Written for the CPU, but with no tensor or random number that ties them to it.
_ORDINARY_TESTS = [
    "tests/synchronous/test_exact.py::test_every_optimizer_of_torch_does",
    "tests/synchronous/test_changes.py",
    "tests/sync/test_averaging.py",
    "tests/sync/test_custom_rules.py",
    "tests/driver/test_schedules.py",
    "tests/embeddings/test_replicated_tables.py",
    "tests/worker/test_replicas_between_calls.py",
]


class Part(NamedTuple):
    name: str
    seconds: float
    #: For Python.
    arguments: list[str]
    hides_gpus: bool = False


class Outcome(NamedTuple):
    status: str
    seconds: float
    output: str


def _plan(has_gpu: bool, cores: int) -> tuple[list[Part], list[Part]]:
    """The parts that may run at once, and those that are timed and so run alone."""
    # A rehearsal runs the same commands on the stand-in, at a small size.
    device, prefix = ("cuda:0", []) if has_gpu else ("standin:0", ["-m", "tests.support.standin"])
    size = [] if has_gpu else ["--quick"]

    def benchmark(part: str, *more: str) -> list[str]:
        command = ["-m", "benchmarks", "gpu", "--device", device, "--parts", part]
        return [*prefix, *command, *more, *size]

    # Only these plugins, as others that the machine has may fail to load, or start threads.
    tests = ["-m", "pytest", "-p", "xdist.plugin", "-p", "pytest_timeout", "-p", "no:cacheprovider"]
    tests += ["-v", "--tb=short", "--timeout=90", "-n", str(max(cores // 4, 1))]
    sources = {path: path.read_text("utf-8") for path in sorted(_ROOT.glob("tests/*/test_*.py"))}
    # Collecting every file would need every optional package.
    files = [str(path) for path, text in sources.items() if re.search(r"\baccelerator\b", text)]
    on_device = [*tests, "--continue-on-collection-errors", "-m", "device and not slow", *files]
    together = [
        Part("device-tests", 170, on_device),
        Part("ordinary-tests", 170, [*tests, "--device", device, "--one-case", *_ORDINARY_TESTS]),
        Part("agreement", 170, benchmark("agreement", "--jobs", "resnet50", "gpt2", "lstm")),
        Part("memory", 170, benchmark("memory")),
        Part("waits", 170, benchmark("waits", "--jobs", "resnet50", "gpt2", "lstm")),
    ]
    alone = [
        Part("resnet50", 115, benchmark("speed", "--jobs", "resnet50")),
        Part("gpt2", 115, benchmark("speed", "--jobs", "gpt2")),
    ]
    if cores >= _MANY_CORES or not has_gpu:
        alone.append(Part("cores", 130, benchmark("cores"), hides_gpus=True))
    alone.append(
        Part("small-models", 60, benchmark("speed", "--jobs", "mlp", "lstm", "--trial", "1"))
    )
    return together, alone


def run(part: Part, deadline: float) -> Outcome:
    began = time.monotonic()
    seconds = min(part.seconds, deadline - began - _GRACE_SECONDS)
    if seconds <= 0:
        return Outcome("no time was left", 0, "")
    variables = {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    variables |= {"CUDA_VISIBLE_DEVICES": ""} if part.hides_gpus else {}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, *part.arguments],
            cwd=_ROOT,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = f"failed with code {code}" if (code := process.wait(seconds)) else "ran"
        except subprocess.TimeoutExpired:
            status = f"stopped after {seconds:.0f} s"
            os.killpg(process.pid, signal.SIGINT)  # pytest then prints its failures so far.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):  # A GPU's driver can hold it.
                process.wait(1)
        output.seek(0)
        return Outcome(status, time.monotonic() - began, output.read().decode(errors="replace"))


def _findings(output: str) -> list[str]:
    """The benchmarks' verdicts, and pytest's last line."""
    return re.findall(r"^(?:=+ )?((?:Met|MISSED): .*|\d+ \w+.* in [\d.]+s)", output, re.MULTILINE)


def _abridged(output: str) -> str:
    """Without the lines of tests that began or passed, and without the middle if it is long."""
    lines = [x for x in output.splitlines() if not re.match(r"tests/\S+::|\[gw.*PASSED|$", x)]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = [
            f"[{len(lines) - _MOST_LINES} lines left out]"
        ]
    return "\n".join(lines)


def summary(outcomes: dict[str, Outcome]) -> str:
    rows = [
        f"| {name} | {each.status} | {each.seconds:.0f} | {'; '.join(_findings(each.output))} |"
        for name, each in outcomes.items()
    ]
    return "\n".join(["| Part | Status | Seconds | Findings |", "|---|---|---|---|", *rows])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("sh scripts/gpu", description=__doc__)
    names = [part.name for parts in _plan(True, _MANY_CORES) for part in parts]
    parser.add_argument("--parts", nargs="+", choices=names, default=names, help="(all)")
    parser.add_argument("--seconds", type=float, default=560, help="for all of them (560)")
    default = _ROOT / "benchmark-results" / "gpu.md"
    parser.add_argument("--report", type=Path, default=default, help="(%(default)s)")
    options = parser.parse_args(argv)
    options.report.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + options.seconds
    machine = run(Part("machine", 90, ["-c", _ABOUT_THE_MACHINE]), deadline)
    if not (found := re.search(r"(\d+) cores", machine.output)):
        print(f"{sys.executable} could not import the project: {machine.status}\n{machine.output}")
        return 2
    has_gpu, cores = "GPU 0:" in machine.output, int(found[1])
    title = "# On a GPU" if has_gpu else "# A rehearsal without a GPU, whose timings mean nothing"
    outcomes: dict[str, Outcome] = {}

    def record(part: Part, outcome: Outcome) -> None:
        outcomes[part.name] = outcome
        print(f"{part.name}: {outcome.status}", *_findings(outcome.output), sep="; ", flush=True)
        details = (f"## {n}\n\n```\n{_abridged(each.output)}\n```" for n, each in outcomes.items())
        sections = [title, machine.output.strip(), summary(outcomes), *details]
        options.report.write_text("\n\n".join(sections) + "\n", "utf-8")

    together, alone = ([p for p in ps if p.name in options.parts] for ps in _plan(has_gpu, cores))
    with ThreadPoolExecutor(len(names) if cores >= _MANY_CORES else 1) as pool:
        running = {pool.submit(run, part, deadline): part for part in together}
        for done in as_completed(running):
            record(running[done], done.result())
    for part in alone:
        record(part, run(part, deadline))
    print(f"\n{summary(outcomes)}\n\nThe report is {options.report}.")
    has_failed = any(each.status != "ran" for each in outcomes.values())
    return int(has_failed or (has_gpu and "MISSED" in summary(outcomes)))


if __name__ == "__main__":
    sys.exit(main())

"""Measure paralleltrain beside its peers. Run it on an otherwise idle machine."""

import argparse
import functools
import json
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import (
    adapters,
    cores,
    encoding,
    front_ends,
    gpu,
    hosts,
    jobs,
    link,
    network,
    overhead,
    own_loop,
    parity,
    partition,
    recipes,
    recovery,
    rules,
    serving,
    slowlink,
    soak,
    sparse,
    suite,
    synchronous,
    tasks,
    warm,
    workloads,
)
from benchmarks.gpu import checks as gpu_checks
from benchmarks.gpu import jobs as gpu_jobs
from benchmarks.gpu import speed
from benchmarks.real import headline
from examples.demo import positive
from paralleltrain.system.resources import usable_cores, usable_devices

_LICENSE = Path(__file__).parent.parent / "LICENSE"


def _rules(options: argparse.Namespace) -> dict[str, Any]:
    source, *data = _real_data(options)
    epochs, seeds = (1, 1) if options.quick else (options.epochs, options.seeds)
    setup = _announce(
        f"{options.workers} workers of batch {workloads.BATCH_SIZE}, {epochs} epochs with cosine "
        f"decay, {seeds} seeds; {source}"
    )
    cells = (options.models, options.optimizers, options.rules)
    with warm.workers_kept():
        trials = rules.run(*cells, options.workers, epochs, seeds, data, options.quick)
    return {"setup": setup, "trials": trials}


def _parity(options: argparse.Namespace) -> dict[str, Any]:
    source = _real_data(options)[0]
    if tasks.TRANSFORMER in options.models and options.text is None and not options.quick:
        raise SystemExit("The transformer needs --text. Or leave it out of --models.")
    epochs, seeds = (1, 1) if options.quick else (options.epochs, options.seeds)
    setup = _announce(f"{epochs} epochs with cosine decay, {seeds} seeds; {source}")
    cells = (options.parts, options.models, options.optimizers)
    with warm.workers_kept():
        trials = parity.run(*cells, epochs, seeds, tasks.Source(options.quick, options.text))
    return {"setup": setup, "trials": trials}


def _slowlink(options: argparse.Namespace) -> dict[str, Any]:
    network.isolate()
    source, *data = _real_data(options)
    megabits, seeds = ([1000], 1) if options.quick else (options.megabits, options.seeds)
    setup = _announce(f"{options.workers} workers of batch {workloads.BATCH_SIZE}; {source}")
    links = slowlink.run(megabits, options.workers, seeds, data, options.quick)
    return {"setup": setup, "links": links}


def _link(options: argparse.Namespace) -> dict[str, Any]:
    network.isolate()
    size, repeats = (100_000, 1) if options.quick else (options.size, options.repeats)
    setup = _announce(f"2 hosts of one thread, {size:,} floats")
    return {"setup": setup, "links": link.run(options.megabits, size, repeats)}


def _hosts(options: argparse.Namespace) -> dict[str, Any]:
    network.isolate()
    counts = ([1000], 1, 1) if options.quick else (options.megabits, options.steps, options.repeats)
    setup = _announce("2 hosts of one thread")
    return {"setup": setup, "links": hosts.run(*counts, options.quick)}


def _encoding(options: argparse.Namespace) -> dict[str, Any]:
    size, repeats = (100_000, 1) if options.quick else (options.size, options.repeats)
    return {"setup": _announce("one thread"), "milliseconds": encoding.run(size, repeats)}


def _overhead(options: argparse.Namespace) -> dict[str, Any]:
    source, data, _ = workloads.load_data(options.quick)
    setup = _announce(f"{options.workers} workers of batch {workloads.BATCH_SIZE}; {source}")
    seconds = overhead.run(data, options.workers, options.repeats, options.quick)
    return {"setup": setup, "seconds": seconds}


def _synchronous(options: argparse.Namespace) -> dict[str, Any]:
    source, quick = tasks.Source(options.quick, options.text), options.quick
    results: dict[str, Any] = {"setup": _announce(workloads.load_data(quick)[0])}
    if "accuracy" in options.parts:
        _real_data(options)
        seeds = 1 if quick else options.seeds
        results["accuracy"] = synchronous.time_to_accuracy(options.tasks, source, seeds)
    if "speed" in options.parts:
        repeats = 1 if quick else options.repeats
        results["rates"] = synchronous.speed(options.tasks, source, repeats, options.seconds)
    if "memory" in options.parts:
        results["copies"] = synchronous.memory([2] if quick else [1, 2, 4], quick)
    return results


def _cores(options: argparse.Namespace) -> dict[str, Any]:
    counts, steps = ([2], 2) if options.quick else (options.workers, options.steps)
    return {"setup": _announce("one thread each"), **cores.run(counts, steps, options.quick)}


def _serving(options: argparse.Namespace) -> dict[str, Any]:
    setup = _announce(f"{options.callers} callers of one sample each; {workloads.RANDOM_IMAGES}")
    repeats, seconds = (1, 0) if options.quick else (options.repeats, options.milliseconds / 1000)
    trials = serving.run(options.workloads, options.callers, repeats, seconds)
    return {"setup": setup, "trials": trials}


def _recovery(options: argparse.Namespace) -> dict[str, Any]:
    network.isolate()  # torchrun listens on every interface.
    network.open_loopback()
    setup = _announce(f"{options.workers} workers of batch {workloads.BATCH_SIZE}")
    repeats = 1 if options.quick else options.repeats
    return {"setup": setup, "seconds": recovery.run(options.workers, repeats)}


def _partition(options: argparse.Namespace) -> dict[str, Any]:
    network.isolate()
    source, *data = _real_data(options)
    setup = _announce(f"3 hosts of one worker; {source}")
    return {"setup": setup, "figures": partition.run(data, 1 if options.quick else options.epochs)}


def _jobs(options: argparse.Namespace) -> dict[str, Any]:
    quick, names = options.quick, options.jobs
    if "speech" in names and options.recordings is None:
        raise SystemExit("The speech job needs --recordings. Give it, or choose other --jobs.")
    data = functools.cache(lambda: _real_data(options)[1:])
    makers = {
        "lora": lambda: recipes.language_model(_text(options), True, 10 if quick else 300),
        "language": lambda: recipes.language_model(_text(options), False, 10 if quick else 300),
        "bf16": lambda: recipes.cnn(*data(), "bf16", 1 if quick else 2),
        "fp16": lambda: recipes.cnn(*data(), "fp16", 1 if quick else 2),
        "speech": lambda: recipes.spoken_digits(options.recordings, 1 if quick else 20),
        "transfer": lambda: recipes.transfer(*data(), *((64, 1) if quick else (4000, 10))),
    }
    setup, seeds, trials = _announce("one thread each"), 1 if quick else options.seeds, {}
    with warm.workers_kept():
        for name in names:
            recipe = makers[name]() if name in makers else None
            threads = torch.get_num_threads()
            torch.set_num_threads(1)
            if recipe is None:
                trials[name] = jobs.compare_gans(4 if quick else 3000, seeds)
            else:
                trials[name] = jobs.compare(name, recipe, seeds)
            torch.set_num_threads(threads)
    return {"setup": setup, "trials": trials}


def _adapters(options: argparse.Namespace) -> dict[str, Any]:
    setup = _announce(f"{recipes.LANGUAGE_MODEL} with LoRA")
    recipe = recipes.language_model(_text(options), True, 100)
    return {"setup": setup, "bytes": adapters.run(recipe, 4 if options.quick else 16)}


def _sparse(options: argparse.Namespace) -> dict[str, Any]:
    sizes = (2000, 4, 1) if options.quick else (options.rows, options.steps, options.repeats)
    job = sparse.Job(sizes[0], options.batch, sizes[1], options.workers)
    setup = _announce(job.in_words())
    return {"setup": setup, **sparse.run(job, options.contenders, sizes[2], options.quick)}


def _front_ends(options: argparse.Namespace) -> dict[str, Any]:
    source, data, _ = workloads.load_data(options.quick)
    setup = _announce(f"{front_ends.WORKERS} workers of batch {workloads.BATCH_SIZE}; {source}")
    repeats = 1 if options.quick else options.repeats
    with warm.workers_kept():
        seconds = front_ends.run(options.workloads, options.pairs, data, repeats, options.quick)
    return {"setup": setup, "seconds": seconds}


def _own_loop(options: argparse.Namespace) -> dict[str, Any]:
    source, data, _ = workloads.load_data(options.quick)
    steps, repeats = (3, 1) if options.quick else (options.steps, options.repeats)
    setup = _announce(f"epochs of {steps} batches of {workloads.BATCH_SIZE}; {source}")
    cells = options.workloads, options.places, options.sources
    with warm.workers_kept():
        return {"setup": setup, "seconds": own_loop.run(*cells, data, steps, repeats)}


def _gpu(options: argparse.Namespace) -> dict[str, Any]:
    device, quick, parts = options.device, options.quick, options.parts
    if parts != ["cores"] and not usable_devices(torch.device(device).type):
        raise SystemExit(f"This benchmark needs {device}, and torch cannot use it here.")
    results: dict[str, Any] = {"setup": _announce("random weights and data")}
    small = {name: gpu_jobs.SMALL_JOBS[name] for name in options.jobs}
    effort = speed.Effort(1, 0, 0) if quick else speed.Effort(options.repeats, options.trial, 70)
    if "agreement" in parts:
        with warm.workers_kept():
            results["agreement"] = gpu_checks.agreement(small, device)
    if "memory" in parts:
        results["memory"] = gpu_checks.memory(device, quick)
    if "waits" in parts:
        results["waits"] = gpu_checks.waits(small, device)
    if "speed" in parts:
        named = small if quick else {name: gpu_jobs.JOBS[name] for name in options.jobs}
        results["speed"] = speed.on_one_device(named, device, effort)
    if "cores" in parts:
        counts = sorted({max(usable_cores() >> halvings, 2) for halvings in range(3)})[::-1]
        with warm.workers_kept():
            results["cores"] = speed.on_cores(
                counts, effort if quick else speed.Effort(4, 1, 10), quick
            )
    return results


def _soak(options: argparse.Namespace) -> dict[str, Any]:
    setup = _announce(f"{options.minutes} minutes; {workloads.RANDOM_IMAGES}")
    return {"setup": setup, "readings": soak.run(0 if options.quick else 60 * options.minutes)}


def _text(options: argparse.Namespace) -> str:
    try:
        return options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"--text takes a UTF-8 file: {error}") from None


def _real_data(options: argparse.Namespace) -> tuple[Any, ...]:
    data = workloads.load_data(options.quick)
    if data[0] == workloads.RANDOM_IMAGES and not options.quick:
        raise SystemExit("This benchmark needs Fashion-MNIST. Run the demo once to download it.")
    return data


def _announce(setup: str) -> str:
    setup = f"{setup}; {usable_cores()} cores; torch {torch.__version__}"
    print(setup, end="\n\n", flush=True)
    return setup


def _parser() -> tuple[argparse.ArgumentParser, list[str]]:
    """For the benchmarks of single features, and their names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="benchmark", required=True)

    def add(module: Any, run: Any, choices: dict[str, Any], **counts: int) -> Any:
        title, summary = module.__name__.rpartition(".")[2], module.__doc__.splitlines()[0]
        command = commands.add_parser(title, help=summary, description=module.__doc__)
        command.set_defaults(run=run)
        for name, known in choices.items():
            command.add_argument(f"--{name}", nargs="+", choices=list(known), default=list(known))
        for name, default in counts.items():
            command.add_argument(f"--{name}", type=positive, default=default, help=f"({default})")
        command.add_argument("--quick", action="store_true", help="only check that everything runs")
        command.add_argument("--json", type=Path, metavar="FILE", help="write every trial here")
        return command

    cells = {"models": rules.MODELS, "optimizers": rules.OPTIMIZERS, "rules": rules.rules_for(1)}
    add(rules, _rules, cells, workers=4, epochs=2, seeds=3)
    cells = {"parts": parity.PARTS, "models": parity.MODELS, "optimizers": rules.OPTIMIZERS}
    command = add(parity, _parity, cells, epochs=2, seeds=3)
    command.add_argument("--text", type=Path, help="for the transformer")
    command = add(slowlink, _slowlink, {}, workers=2, seeds=3)
    command.add_argument("--megabits", type=positive, nargs="+", default=[100, 1000])
    command = add(link, _link, {}, size=25_000_000, repeats=5)
    command.add_argument("--megabits", type=positive, nargs="+", default=[1000, 2500, 10000])
    command = add(hosts, _hosts, {}, steps=30, repeats=5)
    command.add_argument("--megabits", type=positive, nargs="+", default=[500, 1000])
    cells = {"parts": ["accuracy", "speed", "memory"], "tasks": tasks.NAMES}
    command = add(synchronous, _synchronous, cells, repeats=5, seconds=2, seeds=3)
    command.add_argument("--text", type=Path, help="for the transformer's time to accuracy")
    command = add(cores, _cores, {}, steps=50)
    command.add_argument("--workers", type=positive, nargs="+", default=[2, 4, 8, 16])
    add(encoding, _encoding, {}, size=10_000_000, repeats=51)
    add(overhead, _overhead, {}, workers=2, repeats=9)
    command = add(serving, _serving, {"workloads": workloads.WORKLOADS}, callers=32, repeats=7)
    command.add_argument("--milliseconds", type=positive, default=1000, help="of each trial (1000)")
    add(recovery, _recovery, {}, workers=2, repeats=7)
    add(partition, _partition, {}, epochs=5)
    counts = {"rows": 10_000_000, "batch": 1024, "steps": 200, "workers": 2, "repeats": 5}
    add(sparse, _sparse, {"contenders": sparse.CONTENDERS}, **counts)
    cells = {"workloads": workloads.WORKLOADS, "pairs": front_ends.PAIRS}
    add(front_ends, _front_ends, cells, repeats=11)
    cells = {"workloads": workloads.WORKLOADS, "places": own_loop.PLACES}
    add(own_loop, _own_loop, cells | {"sources": own_loop.SOURCES}, steps=100, repeats=7)
    cells = {"parts": ["agreement", "memory", "waits", "speed", "cores"], "jobs": gpu_jobs.JOBS}
    command = add(gpu, _gpu, cells, repeats=6)
    command.add_argument("--trial", type=positive, default=3, help="its seconds (3)")
    command.add_argument("--device", default="cuda:0", help="(%(default)s)")
    add(soak, _soak, {}, minutes=30)
    names = ["lora", "language", "gan", "bf16", "fp16", "speech", "transfer"]
    command = add(jobs, _jobs, {"jobs": names}, seeds=3)
    command.add_argument("--recordings", type=Path, help="spoken digits, as the example takes them")
    for each in (command, add(adapters, _adapters, {})):
        each.add_argument("--text", type=Path, default=_LICENSE, help="to fine-tune on")
    return parser, list(commands.choices)


def main(argv: list[str] | None = None) -> None:
    parser, names = _parser()
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["headline"]:
        return headline.main(argv[1:])
    if not argv or argv[0] not in names:
        listed = ", ".join(["headline", *names])
        others = f"Outside the suite, `python -m benchmarks NAME` runs {listed}."
        return suite.main(suite.parser(others), argv)
    options = parser.parse_args(argv)
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    report = {"version": 1, **options.run(options)}
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()

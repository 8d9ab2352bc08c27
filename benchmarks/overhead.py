"""What checkpoints and the profiler's timers cost, beside the same fit without them.

The machine's speed drifts by more than they cost. So beside long fits with a checkpoint every 10 s,
there are many short ones, in which checkpoints come often enough to stand out.
"""

import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks import report, workloads
from paralleltrain import ParallelWrapper
from paralleltrain.listeners import CheckpointListener
from paralleltrain.profiler import Profiler

PLAIN, LAST, SEVERAL = "plain", "a checkpoint at the end", "that, and 3 on the way"
_ROUNDS_IN_SHORT_FIT, _SHORT_FITS_IN_LONG_FIT = 24, 22


def _compare(title: str, trials: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, Any]:
    taken = report.interleave({n: lambda _, t=trial: t() for n, trial in trials.items()}, repeats)
    print(f"{title:<28}{'seconds':<28}this / {PLAIN}")
    for name, values in taken.items():
        ratio = "" if name == PLAIN else report.ratios(values, taken[PLAIN], ".3f")
        print(f"{name:<28}{report.spread(values, '.2f'):<28}{ratio}".rstrip())
    print(flush=True)
    return taken


def run(data: TensorDataset, workers: int, repeats: int, quick: bool) -> dict[str, Any]:
    model, initial = workloads.make_model("mlp"), workloads.make_model("mlp").state_dict()
    loader = DataLoader(data, workloads.BATCH_SIZE, shuffle=True)
    builder = ParallelWrapper.Builder(model).optimizer(workloads.make_optimizer).progress(False)
    builder.loss(nn.functional.cross_entropy).averaging_frequency(workloads.AVERAGING_FREQUENCY)

    def fit(batches: int, *listeners: Any) -> float:
        model.load_state_dict(initial)
        wrapper.optimizer.state.clear()
        wrapper.set_listeners(*listeners)
        return wrapper.fit(loader, epochs=None, max_batches=batches).seconds

    def saving(batches: int, **marks: Any) -> float:
        # Here, as the usual temporary folder may lie in memory.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            return fit(batches, CheckpointListener(folder, **marks))

    short = workers * workloads.AVERAGING_FREQUENCY * (4 if quick else _ROUNDS_IN_SHORT_FIT)
    long = short * (1 if quick else _SHORT_FITS_IN_LONG_FIT)
    timers = Profiler(first_batches_to_skip=0, max_batch_num=None, operators=False)
    short_trials = {
        "phase timers": partial(fit, short, timers),
        PLAIN: partial(fit, short),
        "plain again (the noise)": partial(fit, short),
        LAST: partial(saving, short),
        SEVERAL: partial(saving, short, every_batches=short // 4),
    }
    long_trials = {
        PLAIN: partial(fit, long),
        "a checkpoint every 10 s": partial(saving, long, every_seconds=10),
    }
    with builder.workers(workers).devices(["cpu"]).build() as wrapper:
        fit(short)
        shorts = _compare(f"mlp, {short:,} batches", short_trials, 1 if quick else 7 * repeats)
        each = [1000 * (a - b) / 3 for a, b in zip(shorts[SEVERAL], shorts[LAST], strict=True)]
        print(f"A checkpoint on the way costs {report.spread(each, '.0f')} ms.\n")
        longs = _compare(f"mlp, {long:,} batches", long_trials, 1 if quick else repeats)
    return {"short": shorts, "long": longs}

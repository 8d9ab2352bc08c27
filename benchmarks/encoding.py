"""The cost of threshold-encoding a vector, beside a plain vector add, on one thread."""

import time
from collections.abc import Callable
from unittest import mock

import torch

from benchmarks import report
from paralleltrain.sync import TopKAccumulator
from paralleltrain.sync.codecs import portable, ternary

ADD = "vector add, in place"


def _milliseconds(function: Callable[[], object]) -> Callable[[int], float]:
    def trial(_: int) -> float:
        began = time.perf_counter()
        function()
        return 1000 * (time.perf_counter() - began)

    function()
    return trial


def run(size: int, repeats: int) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    # Each contender has vectors of its own, so that none finds them in the cache.
    first, second, local, agreed, residual, target = torch.randn(6, size)
    density = TopKAccumulator().density
    threshold = float(residual[:100_000].abs().quantile(1 - density))

    def top_k() -> bytes:
        return ternary.encode(ternary.largest(local, agreed, density)[0], size)

    def in_torch() -> bytes:
        with mock.patch.object(ternary, "operations_for", return_value=portable):
            return ternary.encode(ternary.largest(target, residual, density)[0], size)

    message = top_k()
    functions = {
        ADD: lambda: first.add_(second),
        "encode, top-k": top_k,
        "encode, fixed threshold": lambda: ternary.encode(
            ternary.beyond(residual, threshold), size
        ),
        "decode and apply": lambda: ternary.decode(message, size).add_to(target),
        "encode, top-k in torch": in_torch,
    }
    times = report.interleave({name: _milliseconds(f) for name, f in functions.items()}, repeats)
    print(f"{size:,} float32 at density {density:.2%}, {len(message):,} bytes\n")
    print(f"{'':<32}{'ms':<28}this / add")
    for name, values in times.items():
        print(f"{name:<32}{report.spread(values, '.2f'):<28}{report.ratios(values, times[ADD])}")
    return times

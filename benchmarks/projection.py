"""A cost model, fitted to `growth` and `collective`, for machines that were never measured.

A round takes its steps, a delay for each message, and the time for its bytes on the link.
"""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from benchmarks import collective, report

#: Assumed: a model of ResNet-50's size under SGD with momentum, and its step on one GPU.
PARAMETERS, STEP_SECONDS = 25_600_000, 0.1
#: Assumed, in bytes per second that each worker can send.
PCIE, ETHERNET = 16e9, 10e9 / 8
_FREQUENCIES = (1, 3, 24)


class Link(NamedTuple):
    seconds_per_message: float
    bytes_per_second: float


def measured_link(times: collective.Results, name: str, workers: int) -> Link:
    """The line through the smallest and the largest all-reduce."""
    (few, short), *_, (many, long) = (
        (4 * int(size) * 2 * (workers - 1) / workers, statistics.median(each[name]) / 1000)
        for size, each in sorted(times.items(), key=lambda item: int(item[0]))
    )
    speed = (many - few) / (long - short) if long > short else many / long
    return Link(max(short - few / speed, 0) / (2 * (workers - 1)), speed)


def efficiency(growth: Mapping[str, Any], mode: str, workers: int, steps: int, link: Link) -> float:
    """The part of the time that goes to steps."""
    measured, found = max((int(count), each[mode]) for count, each in growth["traffic"].items())
    # A reduction sends shares, of which there are as many as workers. A rule sends all to all.
    shape = (lambda w: (w - 1) / w) if mode == "averaging" else (lambda w: w - 1)
    sent = found["bytes"] * PARAMETERS / growth["parameters"] * shape(workers) / shape(measured)
    messages = found["messages"] * (workers - 1) / (measured - 1)
    exchange = messages * link.seconds_per_message + sent / link.bytes_per_second
    return steps * STEP_SECONDS / (steps * STEP_SECONDS + exchange)


def table(growth: Mapping[str, Any], times: collective.Results, workers: int) -> str:
    delay = measured_link(times, collective.SHARED, workers).seconds_per_message
    encrypted = measured_link(times, collective.CURVE, workers)
    machines = {
        "8 GPUs of one host": (8, Link(delay, PCIE)),
        "64 hosts": (64, Link(encrypted[0], min(encrypted[1], ETHERNET))),
    }
    cases = {f"averaging every {n}": ("averaging", n) for n in _FREQUENCIES}
    cases["shared gradients"] = ("shared_gradients", 1)
    rows = [["PROJECTED share of linear speed-up", "link, GB/s", "µs a message", *cases]]
    for name, (count, link) in machines.items():
        shares = (efficiency(growth, mode, count, steps, link) for mode, steps in cases.values())
        costs = f"{link.bytes_per_second / 1e9:.2g}", f"{link.seconds_per_message * 1e6:.0f}"
        rows.append([name, *costs, *(f"{each:.2f}" for each in shares)])
    return report.table(rows)

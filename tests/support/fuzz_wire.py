"""Fuzz the wire format's decoder: `python -m tests.support.fuzz_wire -max_total_time=180`.

It needs `pip install atheris`, and takes libFuzzer's options. An input's first byte says whether
the rest is a message, or the choices from which to build one that msgpack will accept.
"""

import random
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import atheris
import torch

from paralleltrain.serialization import records, wire
from tests.support import wire_cases

OURS = (records.__name__, wire.__name__)


def one_input(data):
    is_raw = data[:1] < b"\x80"
    message = data[1:] if is_raw else wire_cases.Forger(data[1:]).message()
    modules, start = len(sys.modules), time.thread_time()
    peak_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        value = wire.decode(message)
    except wire.WireError:
        value = None
    assert time.thread_time() - start < 1, "too slow"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kb < 64_000, "too large"
    assert len(sys.modules) == modules, "it imported something"
    assert not wire_cases.CALLS, wire_cases.CALLS
    wire_cases.use(value)


def main():
    for value in {**vars(records), **vars(wire)}.values():
        if getattr(value, "__module__", None) in OURS and hasattr(value, "__code__"):
            atheris.instrument_func(value)
    for name in ("value", "array", "sparse", "record"):
        atheris.instrument_func(getattr(wire_cases.Forger, name))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    messages = [wire.encode(value) for value in wire_cases.valid_values()]
    for message in messages:
        wire_cases.use(wire.decode(message))
    seeds = [b"\0" + each for each in (*messages, *wire_cases.MALFORMED.values())]
    seeds += [b"\xff" + random.Random(seed).randbytes(200) for seed in range(500)]
    # libFuzzer ends the process without unwinding, so one folder serves all runs.
    corpus = Path(tempfile.gettempdir(), "paralleltrain-wire-corpus")
    corpus.mkdir(mode=0o700, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = ["-max_len=4096", "-timeout=10", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:], str(corpus)], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main()

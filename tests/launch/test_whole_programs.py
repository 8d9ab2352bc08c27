"""Whole programs as users run them: a script without a guard, a notebook, and signals."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support import ROOT
from tests.support.processes import assert_all_end

SETUP = """
import os, pathlib, sys, time, torch
from paralleltrain import ParallelWrapper

model = torch.nn.Linear(4, 1)
data = [(torch.randn(8, 4), torch.randn(8, 1))] * 4
builder = (
    ParallelWrapper.Builder(model)
    .optimizer(torch.optim.SGD(model.parameters(), lr=0.1))
    .loss(lambda output, target: (output - target).square().mean())
    .workers(2)
)
"""


@pytest.fixture
def start(short_folder, tmp_path):
    """Start a script from a folder outside the checkout, with a temporary folder of its own."""
    started = []

    def start(code):
        (tmp_path / "script.py").write_text(code)
        environment = {**os.environ, "TMPDIR": str(short_folder), "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-u", "script.py"]
        started.append(
            subprocess.Popen(
                command,
                cwd=tmp_path,
                env=environment,
                stdout=subprocess.PIPE,
                text=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.mark.sampled("moment", ["start-up", "mid-fit"])
@pytest.mark.parametrize("moment", ["start-up", "mid-fit"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_nothing_outlives_a_signalled_caller(start, short_folder, name, moment):
    program = {
        "start-up": """
            wrapper = builder.transport("zmq").build()
            print("now")
            wrapper.fit(data, epochs=None)
        """,
        "mid-fit": """
            def stuck(output, target):
                import ctypes, subprocess
                subprocess.Popen(["sleep", "100"])
                os.write(1, b"now\\n")
                ctypes.PyDLL(None).sleep(100)  # This keeps the GIL.

            builder.loss(stuck).build().fit(data[:1])
        """,
    }[moment]
    script = start(SETUP + textwrap.dedent(program))
    assert script.stdout.readline() == "now\n"
    descendants = psutil.Process(script.pid).children(recursive=True)
    assert len(descendants) == {"start-up": 2, "mid-fit": 3}[moment]

    script.send_signal(getattr(signal, name))

    assert script.wait(10) == -getattr(signal, name)
    assert_all_end(descendants, short_folder)


def test_no_parameter_server_outlives_a_killed_caller(start, short_folder):
    program = """
        from paralleltrain.embeddings import ParameterServer

        table = torch.nn.Embedding(3, 2, sparse=True)
        builder = ParallelWrapper.Builder(table).optimizer(torch.optim.SGD(table.parameters()))
        with builder.table_placement(ParameterServer()).workers(1).build() as wrapper:
            print(wrapper.predict([torch.arange(3)]).shape)
            time.sleep(100)
    """
    script = start(SETUP + textwrap.dedent(program))
    assert script.stdout.readline() == "torch.Size([3, 2])\n"
    descendants = psutil.Process(script.pid).children(recursive=True)
    assert len(descendants) == 2
    for each in descendants:
        each.suspend()
    script.kill()
    assert_all_end(descendants, short_folder)


def test_a_script_without_guard_or_close_runs_once_and_changes_nothing_global(start, short_folder):
    before = """
        import logging, multiprocessing, os, random, signal, sys, threading, warnings
        import numpy, torch, torch._dynamo

        def global_state():
            return [
                dict(os.environ), list(sys.path), list(warnings.filters), os.getcwd(),
                os.sched_getaffinity(0), torch.get_num_threads(), torch.get_rng_state().tolist(),
                random.getstate(), numpy.random.get_state()[1].tolist(), torch.is_grad_enabled(),
                [signal.getsignal(each) for each in signal.Signals], sys.excepthook,
                multiprocessing.get_start_method(allow_none=True), threading.enumerate(),
                list(logging.root.handlers), logging.root.level,
            ]

        untouched = global_state()
        import paralleltrain
        assert global_state() == untouched
    """
    after = """
        untouched = global_state()
        sys.stderr.isatty = lambda: True
        wrapper = builder.build()
        wrapper.fit(data, validation=data)
        assert global_state() == untouched

        if (child := os.fork()) == 0:
            sys.exit()
        os.waitpid(child, 0)
        wrapper.fit(data)
        print(*wrapper.worker_pids)
    """
    script = start(textwrap.dedent(before) + SETUP + textwrap.dedent(after))
    pids = script.communicate(timeout=270)[0].split()

    assert (script.returncode, len(pids)) == (0, 2)
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
    assert list(short_folder.glob("paralleltrain*")) == []


def test_ctrl_c_even_twice_leaves_a_completed_round_to_go_on_from(start):
    program = """
        import signal
        from paralleltrain.launch.pool import Pool

        def count(model, batch, optimizer):
            model.bias.data += 1
            if model.bias == 50:
                os.write(1, b"now\\n")
            time.sleep(0.002)
            return 0.0

        def press_again(pool, kill=Pool.kill):
            Pool.kill = kill
            signal.raise_signal(signal.SIGINT)
            kill(pool)

        Pool.kill = press_again
        model.bias.data.zero_()
        wrapper, data = builder.train_step(count).averaging_frequency(5).build(), data * 500
        try:
            wrapper.fit(data)
        except KeyboardInterrupt:
            interrupted = model.bias.item()
        wrapper.fit(data)
        print(interrupted, model.bias.item())
    """
    script = start(SETUP + textwrap.dedent(program))
    assert script.stdout.readline() == "now\n"
    script.send_signal(signal.SIGINT)

    interrupted, final = map(float, script.communicate(timeout=270)[0].split()[-2:])
    assert 45 <= interrupted < 1000
    assert (interrupted % 5, final) == (0, 1000)


def test_a_notebook_with_classes_from_its_cells(start):
    model_cell = """
        class Constant(torch.nn.Linear):
            def forward(self, inputs):
                return 0 * super().forward(inputs) + {}

        model = Constant(4, 1)
        builder = ParallelWrapper.Builder(model).optimizer(torch.optim.Adam(model.parameters()))
        with builder.loss(lambda output, _: output.mean()).workers(1).build() as wrapper:
            print("result", wrapper.fit(data).loss)
    """
    cells = [SETUP, *(textwrap.dedent(model_cell).format(value) for value in (3, 5))]
    script = start(
        "import nbclient, nbformat.v4 as v4\n"
        f"notebook = v4.new_notebook(cells=[v4.new_code_cell(cell) for cell in {cells!r}])\n"
        "nbclient.NotebookClient(notebook, timeout=270).execute()\n"
        "for output in (output for cell in notebook.cells for output in cell.outputs):\n"
        "    print(output.name, repr(output.text))\n"
    )
    output = script.communicate(timeout=280)[0]
    assert re.findall(r"result ([\d.]+)", output) == ["3.0", "5.0"]
    assert re.search(r"\\rEpoch 1/1: 100%.*samples/s", output)
    assert "stderr" not in output

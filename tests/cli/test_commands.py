"""The command line: it trains as the wrapper does, and says in one line what is wrong."""

import csv
import json
import logging
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn import functional

import paralleltrain
from examples import command_line, fashion_mnist
from paralleltrain import cli, load_weights, save_weights, sync
from paralleltrain import earlystopping as es
from paralleltrain.cli import config, outputs, parser, sources
from paralleltrain.cli.options import OPTIONS, flag_of
from paralleltrain.config import environment
from paralleltrain.config.settings import CHECKS, TrainingMode
from paralleltrain.data import save_minibatches
from paralleltrain.driver import workers as driver
from paralleltrain.launch.pool import Pool
from tests.support import FORMATS, ROOT
from tests.support.defaults import named_or_not
from tests.support.oracle import plain_loop

CODE = """\
import os, signal
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from paralleltrain import Listener, sync

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, 2))

def rows(seed, count):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, 0] > 0).long())

def exact(): return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
def doubles(): return [(x.double(), y) for x, y in held_out()]
def mixing(): return nn.Sequential(nn.Linear(4, 2), nn.Softmax(0))
def data(): return DataLoader(rows(0, 64), 8, shuffle=True)
def held_out(): return DataLoader(rows(1, 24), 8)
def contrary(): return [(x, 1 - y) for x, y in held_out()]
def dataset(): return rows(0, 8)
def both(): return data(), held_out()
def optimizer(model): return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
def halving(optimizer): return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
def smoothed(): return nn.CrossEntropyLoss(label_smoothing=0.1)
def errors(output, target): return (output.argmax(1) != target).float().mean()
def one_bit(builder): builder.from_env().seed(99).gradients_accumulator(sync.OneBitAccumulator())
def broken(): return nn.Linear(4, "two")
def failing(output, target): raise KeyError("no such class")
def leaving(): raise SystemExit(0)
def failing_batches():
    yield next(iter(data()))
    raise OSError("gone")

class CtrlC(Listener):
    every_batches = 12
    def on_round_end(self, event): os.kill(os.getpid(), signal.SIGINT)

class Objecting(Listener):
    def on_fit_start(self, event): raise ValueError("not today")

class Reckless(Listener):
    def on_epoch_end(self, event): event.wrapper.optimizer.param_groups[0]["lr"] = 1e30

def reckless(builder): builder.listeners(Reckless())
def interrupted(builder): builder.listeners(CtrlC())
def objecting(builder): builder.listeners(Objecting())
"""
JOB = """\
version = 1
model = "job.py:Net"
data = "job.py:data"
loss = "cross_entropy"
optimizer = "adam"
lr = 0.05
output = "out/model.safetensors"
devices = ["cpu"]
workers = 2
threads_per_worker = 1
seed = 3
progress = false
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, lender, monkeypatch):
    (tmp_path / "job.py").write_text(CODE)
    (tmp_path / "job.toml").write_text(JOB)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(driver, "Pool", lender)
    for name in [each for each in os.environ if each.startswith(environment.PREFIX)]:
        monkeypatch.delenv(name)
    return tmp_path.resolve()


@pytest.fixture
def code():
    exec(CODE, names := {"__name__": "__main__"})
    return names


@pytest.fixture
def run(capsys):
    """Runs a command on job.toml, and returns its output and its messages."""

    def run(line, exits=0):
        command, *words = line.split()
        job = ["--config", "job.toml"] * (command in ("train", "evaluate", "profile", "tune"))
        try:
            exit_code = cli.main([command, *job, *words])
        except SystemExit as ending:
            exit_code = ending.code
        printed = capsys.readouterr()
        assert exit_code == exits, printed.err
        return printed

    return run


@pytest.fixture
def twin(synchronous, code):
    """The wrapper that job.toml describes."""

    def twin(**options):
        torch.manual_seed(3)
        adam = {"optimizer": lambda model: torch.optim.Adam(model.parameters(), lr=0.05)}
        return synchronous(code["Net"](), seed=3, **adam | options)

    return twin


def assert_saved(model, path="out/model.safetensors"):
    saved = safetensors.torch.load_file(path)
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=0, atol=0)


def given(*words, **variables):
    return sources.gather(vars(parser.parse(["train", *words])), variables)


def line_of(name):
    return next(n for n, line in enumerate(CODE.splitlines(), 1) if name in line)


@named_or_not
def test_by_default_it_trains_as_a_plain_loop(run, code, workers):
    flags = (
        "--training-mode synchronous" if workers else "--unset workers,devices,threads_per_worker"
    )
    printed = run(f"train --model job.py:exact --data job.py:doubles --epochs 2 --json {flags}")
    torch.manual_seed(3)
    model = code["exact"]()
    plain_loop(model, torch.optim.Adam(model.parameters(), lr=0.05), code["doubles"](), 2)
    saved = safetensors.torch.load_file("out/model.safetensors")
    torch.testing.assert_close(saved, dict(model.state_dict()), rtol=1e-9, atol=1e-10)
    assert json.loads(printed.out)["fallback"] is None


@pytest.mark.parametrize(
    "command",
    [
        "train",
        "train --validation job.py:held_out --early-stopping loss --epochs 1",
        "profile --max-batch-num 4 --first-batches-to-skip 1 --no-operators",
        "tune --unset threads_per_worker",
    ],
)
def test_each_command_says_why_a_job_is_not_split(run, command):
    printed = run(f"{command} --model job.py:mixing")
    assert "The step mixes the samples" in printed.out
    assert printed.err.count("without workers. The step mixes the samples") == 1


def test_train_gives_the_bits_of_the_wrapper_and_evaluate_its_scores(run, twin, code):
    path, handlers = list(sys.path), list(logging.getLogger("paralleltrain").handlers)
    flags = "--epochs 2 --averaging-frequency 3 --no-average-updaters --clip-grad-norm 0.3"
    flags += " --report-score-after-averaging --prefetch-buffer 16"
    scoring = "--metrics Accuracy job.py:errors --json"
    schedule = "--scheduler job.py:halving --scheduler-interval epoch --weight-decay 0.1"
    trained = run(f"train {flags} {schedule} --validation job.py:held_out {scoring}")
    wrapper = twin(
        optimizer=lambda model: torch.optim.Adam(model.parameters(), lr=0.05, weight_decay=0.1),
        scheduler=(code["halving"], "epoch"),
        averaging_frequency=3,
        average_updaters=False,
        clip_grad_norm=0.3,
    )
    result = wrapper.fit(code["data"](), 2)
    assert_saved(wrapper.model)
    scores = wrapper.evaluate(code["held_out"](), ["accuracy", code["errors"]])
    assert trained.err.count("Averaged score after round") == result.rounds
    figures = json.loads(trained.out)
    assert (figures["batches"], figures["loss"]) == (16, result.loss)
    assert {name: figures[f"val_{name}"] for name in scores} == scores

    Path("job.toml").write_text(JOB + 'validation = "job.py:held_out"')
    assert json.loads(run(f"evaluate {scoring}").out) == scores
    assert "samples: 64" in run("evaluate --data job.py:data --unset optimizer").out
    assert (sys.path, logging.getLogger("paralleltrain").handlers) == (path, handlers)


def test_steps_limit_the_run_and_pace_what_it_writes(run):
    marks = "--validate-every-steps 2 --checkpoint-every-steps 3 --log-every-steps 4"
    places = "--validation job.py:held_out --checkpoints run --json-lines-log log.jsonl"
    printed = run(f"train --accumulate 2 --max-steps 5 {marks} {places} --json")
    rows = map(json.loads, Path("log.jsonl").read_text().splitlines())
    found = [f"{row['event']} {row['steps']}" for row in rows]
    assert found == ["validation 2", "round 4", "validation 4", "epoch 4"]
    assert (json.loads(printed.out)["batches"], len(list(Path("run").glob("*/")))) == (10, 2)


def test_the_moving_average_has_a_file_of_its_own(run, twin, code):
    run("train --ema 0.7 --ema-output out/ema.safetensors")
    wrapper = twin(ema=0.7)
    wrapper.fit(code["data"]())
    assert_saved(wrapper.model)
    assert_saved(wrapper.ema_model, "out/ema.safetensors")


def test_factories_a_folder_and_objects_from_configure(run, twin, code, monkeypatch):
    batches = list(code["data"]())
    save_minibatches(batches, "batches")
    save_weights(first := code["Net"](), "first.pt")
    monkeypatch.setenv("PARALLELTRAIN_MAX_SAMPLES", "100")
    monkeypatch.setenv("PARALLELTRAIN_EPOCS", "1")
    printed = run(
        "train --data batches --weights first.pt --optimizer job.py:optimizer --unset lr "
        "--loss job.py:smoothed --configure job.py:one_bit --training-mode Shared-Gradients"
    )
    wrapper = twin(
        optimizer=code["optimizer"],
        loss=code["smoothed"](),
        training_mode=TrainingMode.SHARED_GRADIENTS,
        gradients_accumulator=sync.OneBitAccumulator(),
    )
    wrapper.model.load_state_dict(first.state_dict())
    wrapper.fit(batches, None, max_samples=100)
    assert_saved(wrapper.model)
    assert printed.err.count("is not a setting") == 1
    assert (
        "EPOCS is not a setting, and is ignored. Did you mean PARALLELTRAIN_EPOCHS" in printed.err
    )


def test_modules_and_classes_are_found_from_another_folder(run, twin, code, monkeypatch):
    Path("job.py").rename("command_test_module.py")
    Path("job.toml").write_text(JOB.replace("job.py", "command_test_module"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    classes = "--optimizer torch.optim:Rprop --loss torch.nn:CrossEntropyLoss"
    try:
        run(f"train --config ../job.toml {classes} --output model.pt")
    finally:
        sys.modules.pop("command_test_module", None)
    wrapper = twin(optimizer=lambda model: torch.optim.Rprop(model.parameters(), lr=0.05))
    wrapper.fit(code["data"]())
    torch.testing.assert_close(torch.load("model.pt"), wrapper.model.state_dict(), rtol=0, atol=0)


def test_ctrl_c_saves_and_resume_ends_as_an_unbroken_run(run, twin, code):
    job = (
        "train --epochs 3 --checkpoints run --checkpoint-every-batches 4 --checkpoint-keep 2 "
        "--csv-log log.csv --json-lines-log log.jsonl --log-every-batches 12"
    )
    run(f"{job} --configure job.py:interrupted", exits=130)
    assert not Path("out").exists()
    facts = json.loads(run("inspect run --json --tensors").out)
    assert (facts["epochs"], facts["batches"], facts["workers"]) == (1, 12, 2)
    assert (facts["optimizer"], facts["learning_rates"], facts["seed"]) == ("Adam", [0.05], 3)
    assert facts["tensors"]["0.weight"] == {"dtype": "float32", "shape": [8, 4]}
    assert "Pass --resume" in run(job, exits=1).err

    resumed = run(f"{job} --resume --report-every-rounds 4 --tensorboard board")
    assert "after 12 batches" in resumed.err
    assert "Round 16: " in resumed.err
    (wrapper := twin()).fit(code["data"](), 3)
    assert_saved(wrapper.model)
    assert len(list(Path("run").glob("checkpoint-*"))) == 2
    rows = list(csv.DictReader(Path("log.csv").read_text().splitlines()))
    assert [row["batches"] for row in rows] == ["8", "12", "16", "24", "24"]
    assert len(Path("log.jsonl").read_text().splitlines()) == 5
    assert b"epoch/loss" in next(Path("board").iterdir()).read_bytes()


def test_early_stopping_writes_the_best_weights(run, twin, code):
    job = "train --validation job.py:contrary --json --early-stopping"
    figures = json.loads(run(f"{job} loss --patience 2 --epochs 9").out)
    stopping = (
        es.EarlyStoppingConfiguration.Builder()
        .score_calculator(es.DataSetLoss(code["contrary"]()))
        .epoch_termination_conditions(es.ScoreImprovement(2))
    )
    result = es.EarlyStoppingParallelTrainer(stopping.build(), twin(), code["data"]()).fit()
    assert_saved(result.best_model)
    assert (figures["epochs"], figures["best_epoch"]) == (3, 0)
    assert figures["best_score"] == result.best_model_score
    for flags, ending in {
        "accuracy --target-score -1": "BestScore(target=-1.0)",
        "f1 --max-seconds 0.001": "MaxTime(seconds=0.001)",
        "auc --epochs 5 --max-loss 0": "MaxScore(loss=0.0)",
    }.items():
        assert json.loads(run(f"{job} {flags}").out)["stopped_by"] == ending
    flags = "loss --patience 1 --min-improvement 9 --evaluate-every-n-epochs 3"
    assert json.loads(run(f"{job} {flags} --validation job.py:held_out").out)["epochs"] == 4


def test_a_run_that_diverges_fails_but_keeps_its_best_weights(run, twin, code):
    stopping = "--validation job.py:held_out --early-stopping loss --epochs 3"
    printed = run(f"train {stopping} --optimizer sgd --configure job.py:reckless", exits=1)
    assert "diverged after its best epoch" in printed.err.splitlines()[-1]
    wrapper = twin(optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.05))
    wrapper.fit(code["data"]())
    assert_saved(wrapper.model)


def test_profile_reports_and_saves_no_weights(run):
    flags = "--max-batch-num 10 --first-batches-to-skip 4 --no-operators --trace out/trace.json"
    printed = run(f"profile {flags}")
    assert printed.out.startswith("6 batches in")
    assert "operator" not in printed.out
    assert [path.name for path in Path("out").iterdir()] == ["trace.json"]
    assert json.loads(Path("out/trace.json").read_text())["traceEvents"]


def test_tune_prints_flags_that_train_takes(run):
    printed = run("tune --tune-seconds 0.1 --lr-scaling sqrt")
    assert "Kept as you set them: workers, threads_per_worker, lr_scaling" in printed.out
    chosen = given(*printed.out.rpartition("As flags: ")[2].split())
    assert (chosen["workers"], chosen["lr_scaling"]) == (2, "sqrt")
    assert f".averaging_frequency({chosen['averaging_frequency']})" in printed.out
    assert run("tune").out.endswith("\nAs flags: --workers 2 --threads-per-worker 1\n")


def test_listen_waits_for_min_workers(run, monkeypatch):
    monkeypatch.setattr(driver, "Pool", Pool)
    run("keygen key")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = f"--listen {address} --key-file key --min-workers 2 --workers 1 --timeout 0.5"
    assert "min_workers" in run(f"train {flags}", exits=1).err
    assert (
        "training_mode has settled" in run(f"tune {flags} --training-mode averaging", exits=2).err
    )


def test_a_worker_command_joins_the_training_and_ends_with_it(run, monkeypatch):
    monkeypatch.setattr(driver, "Pool", Pool)
    run("keygen key")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = f"-m paralleltrain worker {address} --key-file key --workers 1 --devices cpu"
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, *command.split()], env=variables) as host:
        try:
            flags = f"--listen {address} --key-file key --min-workers 2 --workers 1 --timeout 60"
            run(f"train {flags} --checkpoints run")
            assert host.wait(30) == 0
        finally:
            host.kill()
    assert json.loads(run("inspect run --json").out)["workers"] == 2


def test_flags_outrank_variables_which_outrank_the_file(folder):
    (folder / "jobs").mkdir()
    (folder / "jobs/a.toml").write_text(
        'epochs = 1\nseed = 1\nworkers = 1\noutput = "m"\nmodel = "a.py:f"\nprogress = false\n'
        'checkpoints = "run"\ncheckpoint_keep = "all"\nresume = true\nmax_batches = "wrong"'
    )
    variables = {"EPOCHS": "2", "SEED": " '2'\r", "WORKERS": "", "CONFIG": "jobs/a.toml"}
    variables = {environment.PREFIX + name: text for name, text in variables.items()}
    flags = ["--epochs", "3", "--progress", "--max-batches=4", "--csv-log", "log"]
    found = given(*flags, **variables)
    assert [found[n] for n in ("epochs", "seed", "workers", "progress")] == [3, 2, 1, True]
    assert (found["output"], found["csv_log"]) == (folder / "jobs/m", folder / "log")
    assert (found["model"].module, found["checkpoint_keep"]) == (folder / "jobs/a.py", None)
    found = given(*flags, "--unset", "checkpoints,seed", **variables)
    assert found.keywords("seed", "checkpoints", "checkpoint_keep", "resume") == {}


@pytest.mark.parametrize(
    "data",
    [
        JOB.encode("utf-8-sig"),
        JOB.replace("\n", "\r\n").encode(),
        JOB.replace("= 1", '= "1"').replace("0.05", "' 5e-2 '").replace("false", '"Off"').encode(),
        JOB.replace("_", "-").replace("adam", "Adam").replace("false", "False").encode(),
        JOB.replace("workers", "WORKERS").replace('["cpu"]', '"CPU"').encode(),
    ],
    ids=["BOM", "CRLF", "quotes", "hyphens", "capitals"],
)
def test_a_config_file_reads_the_same_however_it_was_typed(data):
    Path("other.toml").write_bytes(data)
    plain, other = (given("--config", f).keywords(*OPTIONS) for f in ("job.toml", "other.toml"))
    assert other == plain
    assert (len(plain), plain["lr"], plain["progress"]) == (11, 0.05, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("worker = 2", "is not an option. Did you mean workers?"),
        ("max_batches = 1\nMax-Batches = 2", "sets max_batches twice"),
        ("version = 2\nlater = 1", "Upgrade paralleltrain"),
        ("version = true", "that of the format, 1"),
        ("\n[training]\nepochs = 1", "has a table, training"),
        ("optimizer = adam", "line 1, column 13): 'optimizer = adam'"),
        (
            "epochs\xc2\xa0= 1",
            r"'epochs\xa0= 1'. Write each option once, as name = value, with plain",
        ),
        ("epochs = [1, 2]", "takes one text or number, not a list"),
        ("output = false", "takes text in quotes"),
        ("epochs = 1.5", "job.toml takes a whole number, not 1.5"),
        ('"\\u001b[2J" = 1', "\\x1b[2j in"),
        ("# caf\xe9", "not UTF-8"),
        pytest.param(JOB.encode("utf-16").decode("latin-1"), "Save it as UTF-8", id="UTF-16"),
        pytest.param("epochs = " + "[" * 5000, "not valid TOML", id="nested"),
        pytest.param("#" * (2**20 + 1), "over 1 MiB", id="large"),
    ],
)
def test_a_wrong_config_file_is_refused(run, text, message):
    Path("job.toml").write_bytes(text.encode("latin-1"))
    (line,) = run("train", exits=2).err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --worker 2", "Did you mean --workers?"),
        ("train job.toml", "Did you mean --config job.toml?"),
        ("evaluate --epochs 2", "is for train, and has no effect on evaluate"),
        ("evaluate --no-resume", "--no-resume is for train, and"),
        ("train --no-epochs", "train has no flag --no-epochs"),
        ("inspect run --tensor", "Did you mean --tensors?"),
        ("train --config absent.toml", "absent.toml: No such file"),
        ("train --unset modle", "Did you mean model?"),
        ("train --unset model", "--model is missing"),
        ("train --unset data", "--data is missing"),
        ("train --unset optimizer", "--optimizer is missing"),
        ("train --workers 0", "--workers must be at least 1"),
        ("train --progress maybe", "--progress takes 1, true, yes or on"),
        ("train --output=", "--output is empty"),
        ("train --model job.py", "module:function or file.py:function"),
        ("train --model jobs.py:Net", "Did you mean job.py?"),
        ("train --model job.py:Nett", "Did you mean Net?"),
        ("train --model absent.inner:f", "no module absent"),
        ("train --model job.py:rows", "is called as f()"),
        ("train --model job.py:data", "--model: The model must be"),
        ("train --data job.py:dataset", "Wrap it: DataLoader"),
        ("train --data job.py:both", "several loaders"),
        ("train --data absent", "is no folder"),
        ("train --weights absent.pt", "does not exist"),
        ("train --optimizer adan", "Did you mean adam?"),
        ("train --momentum 0.9", "no effect on the optimizer adam"),
        ("train --optimizer job.py:optimizer", "--unset lr"),
        ("train --training-mode synchronous --averaging-frequency 2", "under SYNCHRONOUS"),
        ("train --resume", "needs --checkpoints"),
        ("train --patience 1", "needs --early-stopping"),
        ("train --key-file key", "needs --listen"),
        ("train --cluster torchrun", "torchrun"),
        ("train --metrics accuracy", "needs --validation"),
        ("train --validation job.py:data --metrics acuracy", "Did you mean 'accuracy'?"),
        ("train --validation job.py:data --early-stopping loss", "would never end"),
        ("train --validation job.py:data --early-stopping f1 --max-batches 1", "does not go with"),
        ("train --scheduler job.py:halving --scheduler-monitor loss", "only for ReduceLROnPlateau"),
        ("train --output .", "is a directory"),
        ("train --output job.py/model", "cannot be written"),
        ("train --output /dev/null", "not a plain file"),
        ("train --output job.toml", "which --config needs"),
        ("train --output run --checkpoints run/a", "which --checkpoints needs"),
        pytest.param(f"train --output {'m' * 300}", "cannot be written", id="long name"),
        ("profile --no-operators --sorted-key max", "needs --operators"),
        ("evaluate", "model.safetensors, which does not exist"),
        ("inspect absent", "does not exist"),
    ],
)
def test_wrong_arguments_get_one_line_and_leave_nothing(run, folder, line, message):
    (printed,) = run(line, exits=2).err.splitlines()
    assert message in printed
    assert sorted(path.name for path in folder.iterdir()) == ["job.py", "job.toml"]


def test_no_flag_may_be_abbreviated(run):
    for line in ("--vers", "keygen --hel", "worker ADDRESS --key absent"):
        assert "arguments are required" in run(line, exits=2).err


def test_a_full_disk_is_found_before_training(run, monkeypatch):
    usage = outputs.shutil.disk_usage(".")._replace(free=10)
    monkeypatch.setattr(outputs.shutil, "disk_usage", lambda _: usage)
    assert "The weights take 232 bytes" in run("train", exits=2).err


@pytest.mark.parametrize(
    ("flags", "message", "source"),
    [
        ("--model job.py:broken", "--model: broken raised TypeError", "def broken"),
        ("--data job.py:leaving", "SystemExit", "def leaving"),
        ("--data job.py:failing_batches", "gone", '"gone"'),
        ("--configure job.py:objecting", "ValueError: not today", "not today"),
        ("--loss job.py:failing", "no such class", "def failing("),
    ],
)
def test_an_error_in_the_users_code_names_its_line(run, folder, flags, message, source):
    (line,) = run(f"train {flags}", exits=1).err.splitlines()
    assert message in line
    assert f"({folder / 'job.py'}, line {line_of(source)})" in line


def test_a_traceback_comes_when_asked_for(run, monkeypatch):
    Path("job.py").write_text("\ndef Net(:")
    assert "job.py, line 2). Add --traceback" in run("train", exits=1).err
    assert "Traceback (most recent" in run("train --traceback", exits=1).err
    monkeypatch.setenv("PARALLELTRAIN_TRACEBACK", "on")
    assert "Traceback (most recent" in run("train", exits=1).err


def test_inspect_reads_every_released_format_and_prints_only_text(run):
    for path in FORMATS.glob("checkpoint-v*/*"):
        assert json.loads(run(f"inspect {path} --json").out)["element_count"] > 0
    safetensors.torch.save_file({"a\x1b[2J\n\u202e": torch.zeros(2, 3)}, "odd")
    printed = run("inspect odd --tensors").out
    assert "element_count: 6" in printed
    assert "a\\x1b[2J\\n\\u202e  float32  [2, 3]" in printed
    assert "no a\\x1b[2J" in run("evaluate --weights odd", exits=1).err
    assert "neither safetensors nor" in run("inspect job.toml", exits=1).err
    assert "no checkpoint" in run("inspect .", exits=1).err


def test_inspect_passes_over_a_damaged_checkpoint(run):
    run("train --checkpoints run --checkpoint-every-batches 4")
    Path("run/checkpoint-000002/model.safetensors").write_bytes(b"")
    printed = run("inspect run --json")
    assert json.loads(printed.out)["batches"] == 4
    assert printed.err.endswith("Reading checkpoint-000001 instead.\n")


def test_help_and_the_manual_have_every_option(run):
    helps = "".join(run(f"{name} --help").out for name in ("train", "profile", "tune"))
    manual = (ROOT / "docs" / "reference" / "command-line.md").read_text()
    assert set(CHECKS) < set(OPTIONS)
    assert [name for name in OPTIONS if f"{flag_of(name)} " not in helps] == []
    assert [n for n in OPTIONS if n not in CHECKS and f"`{flag_of(n)}" not in manual] == []
    assert "Flags outrank environment variables" in helps
    assert run("--version").out == f"{paralleltrain.__version__}\n"


def test_the_example_trains_and_python_dash_m_inspects_its_run(run, monkeypatch, capsys):
    job = ROOT / "examples" / "command_line.toml"
    assert (config.read(job)["workers"], given("--config", str(job))["resume"]) == ("2", True)
    images, labels = torch.randn(8, 1, 28, 28), torch.arange(8) % fashion_mnist.CLASSES
    save_minibatches([(images, labels)] * 2, "batches")
    places = "--data batches --validation batches --checkpoints run --csv-log log --output model"
    run(f"train --config {job} {places} --devices cpu --threads-per-worker 1")
    model = load_weights(command_line.model(), "model").eval()
    loss = functional.cross_entropy(model(images), labels).item()

    monkeypatch.setattr(sys, "argv", ["paralleltrain", "inspect", "run", "--json"])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("paralleltrain", run_name="__main__")
    facts = json.loads(capsys.readouterr().out)
    assert (facts["epochs"], facts["scheduler"]) == (3, "ExponentialLR")
    assert facts["last_epoch"]["val_loss"] == pytest.approx(loss, rel=1e-3)

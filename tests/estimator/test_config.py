"""The Estimator's settings and files. Nothing here starts a worker."""

import dataclasses
import functools
import json
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from paralleltrain import estimator as est
from paralleltrain.config.settings import CHECKS
from tests.support.helpers import pretend_gpus

MODEL = nn.Linear(2, 2)
LOSS = nn.functional.mse_loss
LAUNCHED = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}


def model_fn(mode):
    return est.EstimatorSpec(mode, model=MODEL, loss=LOSS)


def table(*servers):
    ranks = iter(range(100))
    listed = [
        {"server_id": f"s{n}", "device": [{"device_id": i, "rank_id": next(ranks)} for i in ids]}
        for n, ids in enumerate(servers)
    ]
    return {"version": "1.0", "server_count": len(servers), "server_list": listed}


@pytest.fixture
def builder(tmp_path):
    """The Builder that an Estimator makes of such a config, and of such files."""

    def builder(job=None, ranks=None, **config):
        for name, content in (("job.json", job), ("ranks.json", ranks)):
            is_raw = isinstance(content, bytes)
            (tmp_path / name).write_bytes(content if is_raw else json.dumps(content).encode())
        if job is not None:
            config["job_start_file"] = tmp_path / "job.json"
        made = est.Estimator(model_fn, tmp_path, est.RunConfig(**config))
        return made._builder(model_fn("eval"))

    return builder


@pytest.fixture
def gpus(monkeypatch):
    pretend_gpus(monkeypatch, 4)


def test_a_config_is_immutable_and_replace_copies_it():
    config = est.RunConfig()
    assert (config.save_checkpoints_secs, config.save_checkpoints_steps) == (600, None)
    assert (config.save_summary_steps, config.log_step_count_steps) == (100, 100)
    assert (config.keep_checkpoint_max, config.tf_random_seed) == (5, None)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.tf_random_seed = 1
    stepped = config.replace(save_checkpoints_steps=7)
    assert stepped == est.RunConfig(save_checkpoints_steps=7)
    assert stepped.save_checkpoints_secs is None
    assert stepped.replace(save_checkpoints_secs=600) == config
    assert est.RunConfig(save_checkpoints_steps=None).replace().save_checkpoints_secs is None


def test_the_other_defaults_are_those_of_the_originals():
    config, wishes = est.RunConfig(), est.EvalSpec(list)
    assert (config.iterations_per_loop, config.session_config) == (None, None)
    assert (config.hcom_parallel, config.enable_data_pre_proc) == (False, True)
    assert (wishes.steps, wishes.start_delay_secs, wishes.throttle_secs) == (100, 120, 600)
    assert not est.ProfilingConfig().enable_profiling
    assert est.StepCounterHook()._trigger.batches == 100


def test_the_model_dir_rules(tmp_path, monkeypatch, caplog):
    config = est.RunConfig(model_dir=tmp_path)
    assert est.Estimator(model_fn, config=config).model_dir == str(tmp_path)
    assert est.Estimator(model_fn, tmp_path).config.model_dir == str(tmp_path)
    assert est.Estimator(model_fn, f"{tmp_path}/.", config).model_dir == str(tmp_path)
    with pytest.raises(ValueError, match="only one of them"):
        est.Estimator(model_fn, tmp_path / "other", config)
    assert not caplog.messages
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    folder = est.Estimator(model_fn).model_dir
    assert Path(folder).parent == tmp_path
    assert folder in caplog.text


SPEC = functools.partial(est.EstimatorSpec, model=MODEL)


def test_wrong_settings_are_refused():
    for make, message in [
        (lambda: est.RunConfig(save_checkpoints_steps=1, save_checkpoints_secs=1), "only one of"),
        (lambda: est.RunConfig().replace(sav_summary_steps=1), "mean save_summary_steps"),
        (lambda: est.RunConfig(precision_mode="force_fp16"), "cannot force"),
        (lambda: est.RunConfig(precision_mode="allow_fp32_to_fp16"), "never falls back"),
        (lambda: est.RunConfig(iterations_per_loop=0), "at least 1"),
        (lambda: est.RunConfig(chip="tpu"), "one of 'cpu', 'gpu', 'npu'"),
        (lambda: est.RunConfig(session_config={}), "instance of SessionConfig"),
        (
            lambda: est.RunConfig(save_checkpoints_steps=1, keep_checkpoint_every_n_hours=1),
            "needs save_checkpoints_secs",
        ),
        (lambda: est.SessionConfig(visible_device_list="0,x"), "is 'x'"),
        (lambda: est.ProfilingConfig(True, '{"aicpu": "on"}'), "no AI CPU"),
        (lambda: est.ProfilingConfig(True, '{"fp_point": "conv1"}'), "without being named"),
        (lambda: est.ProfilingConfig(True, '{"outptu": "a"}'), "no profiling option"),
        (lambda: est.ProfilingConfig(True, '{"task_trace": "yes"}'), "'on', 'off'"),
        (lambda: est.ProfilingConfig(True, "task_trace"), "not valid JSON"),
        (lambda: SPEC("train", loss=LOSS), "needs optimizer"),
        (lambda: SPEC("eval"), "needs loss"),
        (lambda: SPEC("infer"), "needs predictions"),
        (lambda: SPEC("eval", loss=torch.ones(())), "takes a function"),
        (lambda: SPEC("eval", loss=LOSS, eval_metric_ops={"loss": "mae"}), "named 'loss'"),
        (lambda: SPEC("eval", loss=LOSS, tensors={"global_step": LOSS}), "another name"),
        (lambda: est.Estimator(lambda inputs: None), "needs the argument 'inputs'"),
        (lambda: est.StopAtStepHook(), "exactly one"),
        (lambda: est.StopAtStepHook(1, 2), "exactly one"),
        (lambda: est.LoggingTensorHook(["loss"]), "Give one of"),
        (lambda: est.LoggingTensorHook("loss", 1), "takes a list"),
        (lambda: est.StepCounterHook(every_n_secs=1), "None for the other"),
        (lambda: est.WarmStartSettings("a", "("), "regular expressions"),
        (lambda: est.TrainSpec(list, 0), "max_steps"),
        (lambda: est.EvalSpec(list, throttle_secs=-1), "throttle_secs"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            make()


def test_an_absent_chip_names_what_to_install_or_gives_way(builder, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    for chip, remedy in (("gpu", "CUDA"), ("npu", "torch_npu")):
        with pytest.raises(ValueError, match=f"Install.*{remedy}"):
            builder(chip=chip)
    soft = est.SessionConfig(allow_soft_placement=True)
    assert builder(chip="npu", session_config=soft).config.chosen().devices == ("cpu",)
    assert "Using the CPU" in caplog.text


def test_chips_and_the_session_place_the_workers(builder, gpus):
    def placed(chip, **session):
        return (
            builder(chip=chip, session_config=est.SessionConfig(**session))
            .config.chosen()
            .placement()
        )

    assert placed("gpu").devices == ("cuda:0", "cuda:1", "cuda:2", "cuda:3")
    assert placed("gpu", workers=2).devices == ("cuda:0", "cuda:1")
    assert placed(None, visible_device_list="3, 1").devices == ("cuda:3", "cuda:1")
    on_cpu = placed("cpu", workers=2, intra_op_parallelism_threads=3)
    assert (on_cpu.devices, on_cpu.threads) == (("cpu", "cpu"), 3)
    with pytest.raises(ValueError, match="torch sees 4"):
        placed("gpu", visible_device_list=[4])
    with pytest.raises(ValueError, match="no effect"):
        placed("cpu", visible_device_list=[0])
    for chip, precision in (("gpu", "fp16"), ("cpu", "bf16")):
        chosen = builder(chip=chip, precision_mode="allow_mix_precision").config.chosen()
        assert chosen.precision == precision


def test_an_npu_is_reached_through_torchs_module_for_it(builder, monkeypatch):
    # Naming a backend cannot be undone, so torch's parser of devices is left out.
    npu = types.SimpleNamespace(device_count=lambda: 2, is_available=lambda: True)
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    monkeypatch.setitem(CHECKS, "devices", lambda _, devices: tuple(devices))
    assert builder(chip="npu").config.chosen().devices == ("npu:0", "npu:1")


OLDER = {
    "status": "completed",
    "group_list": [
        {
            "instance_list": [
                {"rank_id": "1", "server_id": "a", "devices": [{"device_id": "1"}]},
                {"rank_id": "0", "server_id": "a", "devices": [{"device_id": "3"}]},
            ]
        }
    ],
}
QUOTED = json.dumps(json.loads(json.dumps(table([3, 1])), parse_int=str), indent=1)
JOB = {"device_info": {"Index": "0"}, "rank_size": "2", "rank_table_file": "ranks.json"}


@pytest.mark.parametrize(
    "ranks",
    [
        table([3, 1]),
        OLDER,
        QUOTED.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=["plain", "older", "bom-crlf-quoted"],
)
def test_a_rank_table_reads_the_same_in_every_form(builder, gpus, ranks):
    for built in (builder(ranks), builder(JOB, ranks)):
        assert built.config.chosen().placement().devices == ("cuda:3", "cuda:1")
        assert built.config.cluster is None


def test_a_job_of_one_rank_runs_on_its_index(builder, gpus):
    job = {"device_info": {"Index": 1}, "rank_size": 1}
    assert builder(job).config.chosen().devices == ("cuda:1",)
    assert builder(JOB | job, table([0, 2])).config.chosen().devices == ("cuda:2",)


def test_a_launcher_spreads_a_table_over_its_processes(builder, gpus, monkeypatch):
    for name, value in LAUNCHED.items():
        monkeypatch.setenv(name, value)
    by_server, by_device = builder(table([0], [2, 3])), builder(table([3, 1]))
    assert (by_server.config.cluster, by_server.config.chosen().devices) == (
        "auto",
        ("cuda:2", "cuda:3"),
    )
    assert (by_device.config.cluster, by_device.config.chosen().devices) == ("auto", ("cuda:1",))
    with pytest.raises(ValueError, match="started 2 processes"):
        builder(table([0, 1, 2]))


def test_variables_stand_in_for_the_file_on_an_npu(builder, monkeypatch):
    monkeypatch.setenv("RANK_SIZE", "3")
    soft = functools.partial(est.SessionConfig, allow_soft_placement=True)
    assert builder(chip="npu", session_config=soft()).config.chosen().workers == 3
    assert builder(chip="npu", session_config=soft(workers=2)).config.chosen().workers == 2
    assert builder(chip="cpu").config.chosen().workers is None


def test_a_wrong_job_file_is_refused(builder):
    for job, ranks, message in [
        (table([0], [0]), None, "2 servers, but no launcher"),
        (JOB | {"device_info": {"Index": 1}}, table([0, 1]), "Start the script once"),
        (JOB | {"device_info": {"Index": 2}}, table([0, 1]), "Index is 2"),
        (JOB, table([0, 1, 2]), "rank_size is 2, but"),
        (JOB | {"rank_table_file": "gone.json"}, None, "not a file"),
        ({"rank_size": "two"}, None, "rank_size is 'two'"),
        ({"rank_size": 10**8}, None, "at most 65,536"),
        ({}, None, "has neither"),
        (table([0, 0]), None, "one device_id twice"),
        (table([0]) | {"server_count": 2}, None, "server_count is 2"),
        (table([0]) | {"status": "initializing"}, None, "Wait until"),
        (table([]), None, "device must be a list"),
        (QUOTED.replace('"rank_id": "1"', '"rank_id": 0').encode(), None, "used twice"),
        (QUOTED.replace('"rank_id": "1"', '"rank_id": 5').encode(), None, "from 0 to 1"),
        (b'{"rank_size": 1, "rank_size": 2}', None, "twice"),
        (QUOTED.encode("utf-16"), None, "job.json is not UTF-8 text. Save it as UTF-8"),
        (b"", None, "job.json is empty"),
        (b"// Mine\n{}", None, "at '// Mine'.*no comments"),
        (b"[" * 100_000, None, "nested too deeply"),
    ]:
        with pytest.raises(ValueError, match=message):
            builder(job, ranks)


def test_a_job_file_has_a_limit_and_must_agree_with_the_session(builder, tmp_path):
    with pytest.raises(ValueError, match="has 3 workers"):
        builder(table([0, 1]), session_config=est.SessionConfig(workers=3))
    os.truncate(tmp_path / "job.json", 1 << 32)
    with pytest.raises(ValueError, match="over 16 MiB"):
        est.Estimator(model_fn, tmp_path, est.RunConfig(job_start_file=tmp_path / "job.json"))


def test_a_misspelt_key_in_a_job_file_gets_a_warning(builder, caplog):
    builder({"rank_size": 1, "Local-Checkpoint-Dir": "earlier", "job_id": 7})
    (warning,) = caplog.messages
    assert "Did you mean local_checkpoint_dir?" in warning

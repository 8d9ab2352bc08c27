"""Checkpoints in a real S3 server. Clients are other processes, as s3fs keeps a thread."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import safetensors.torch

from tests.support import ROOT, bucket_job
from tests.support.helpers import adam, assert_close
from tests.support.oracle import plain_loop
from tests.support.services import Service

pytestmark = pytest.mark.slow

FILES = ("checkpoint.json", "model.safetensors", "state.safetensors")


@pytest.fixture
def s3(tmp_path):
    with contextlib.closing(Service("s3", tmp_path)) as service:
        service.request("PUT", "/bucket")
        yield service


def keys(s3, query="list-type=2"):
    return re.findall("<Key>(.*?)</Key>", s3.request("GET", f"/bucket?{query}").decode())


def start(s3, home, *arguments):
    """On a machine that has no files but those in `home`, which is new."""
    home.mkdir()
    variables = {"AWS_ENDPOINT_URL": s3.url, "HOME": home, "TMPDIR": home, "PYTHONPATH": ROOT}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *arguments]
    return subprocess.Popen(command, cwd=home, env=os.environ | variables, **pipes)


def job(s3, home, **options):
    settings = json.dumps({"url": "s3://bucket", **options})
    return start(s3, home, "-m", bucket_job.__name__, settings)


@pytest.mark.parametrize(
    ("fatal", "options", "repeated"),
    [
        ("PUT .*000003/state", {"expiry": 0.4}, 22),
        ("PUT .*000003/checkpoint.json", {"workers": 2}, 22),
        ("PUT .*000001/state", {"expiry": 0.4}, 30),
        ("DELETE .*000001/model", {"expiry": 0.4}, 18),
        ("PUT .*000001/model-frozen.*partNumber=2", {"expiry": 0.4, "ballast": 110 << 20}, 30),
    ],
)
def test_a_fit_that_is_killed_while_it_uploads_resumes_on_another_machine(
    s3, tmp_path, fatal, options, repeated
):
    s3.disturb(fatal)
    killed = job(s3, tmp_path / "first", seed=0, machine=1, **options)
    try:
        s3.await_disturbed()
    finally:
        killed.kill()
        errors = killed.communicate()[1]
    assert killed.returncode == -signal.SIGKILL, errors
    s3.disturb(status=503)  # The last request dies with its sender.
    assert any(".partial-checkpoint" in key for key in keys(s3))
    assert bool(keys(s3, "uploads")) == ("partNumber" in fatal)

    # A run that has a checkpoint must owe nothing to this process's seed.
    resumed = job(s3, tmp_path / "second", seed=int(repeated < 30), machine=2, **options)
    output, errors = resumed.communicate()
    assert resumed.returncode == 0, errors
    assert int(output) == repeated
    assert "truncated" not in errors
    assert "missing" not in errors

    model = bucket_job.new_model(0, options.get("ballast", 0))
    plain_loop(model, adam(model), bucket_job.data(), bucket_job.EPOCHS)
    weights = safetensors.torch.load(s3.request("GET", "/bucket/model.safetensors"))
    assert_close(weights, dict(model.state_dict()))
    left = [key.split("/")[1:] for key in keys(s3) if "/" in key and "frozen" not in key]
    folders = sorted({each[0] for each in left})
    assert len(folders) == 2
    assert left == [[folder, name] for folder in folders for name in FILES]
    assert keys(s3, "uploads") == []
    assert list((tmp_path / "second").glob(".partial*")) == []


REFUSALS = """
import torch, traceback
from paralleltrain import CheckpointError, load_weights, save_weights
from tests.support.bucket_job import main
model, secret = torch.nn.Linear(2, 2), "hunter2" + "/swordfish"
for call in (
    lambda: main("s3://misspelt", 0, 1),
    lambda: save_weights(model, "s3://misspelt/model.pt"),
    lambda: main("s3://bucket/forbidden", 0, 1),
    lambda: load_weights(model, "s3://bucket/absent"),
    lambda: main(f"s3://key:{secret}@bucket", 0, 1),
):
    try:
        call()
    except CheckpointError as error:
        print(error)
        traceback.print_exc()
"""


def test_what_the_server_refuses_is_named(s3, tmp_path):
    s3.disturb("PUT /bucket/forbidden", 403)
    output, errors = start(s3, tmp_path / "home", "-c", REFUSALS).communicate()
    wanted = [
        "write s3://misspelt/run/.*bucket exists",
        "write s3://misspelt/model.pt.*bucket exists",
        "write s3://bucket/forbidden/run/.*Check the credentials",
        "s3://bucket/absent is missing",
        r"s3://\*\*\*@bucket/run",
    ]
    assert len(output.splitlines()) == len(wanted), errors
    for pattern, line in zip(wanted, output.splitlines(), strict=True):
        assert re.search(pattern, line)
    assert not re.search("hunter2|swordfish", output + errors)
    assert b"misspelt" not in s3.request("GET", "/")
    assert list((tmp_path / "home").iterdir()) == []

"""The driver's threads, torch settings and modules reach the workers."""

import importlib.util
import operator
import sys

import pytest
import torch

from tests.support.helpers import Journal, network, numbered


@pytest.mark.real_start
def test_threads_and_torchs_settings_reach_the_workers(build, tmp_path):
    def note(*_):
        deterministic = torch.are_deterministic_algorithms_enabled()
        return [torch.get_num_threads(), str(torch.get_default_dtype()), deterministic]

    journal = Journal(tmp_path, note)
    wrapper = build(network(), train_step=journal, workers=1, threads_per_worker=2)
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    try:
        wrapper.fit(numbered(1))
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)
    wrapper.fit(numbered(1))
    assert [note for _, note in journal.take()] == [
        [2, "torch.float64", True],
        [2, "torch.float32", False],
    ]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("cudnn.allow_tf32", False),
        ("cudnn.enabled", False),
        ("cudnn.benchmark", True),
        ("cudnn.conv.fp32_precision", "ieee"),
        ("cuda.matmul.allow_bf16_reduced_precision_reduction", False),
        ("cuda.matmul.fp32_precision", "tf32"),
        ("mkldnn.enabled", False),
    ],
)
def test_a_switch_of_a_back_end_reaches_the_workers_and_goes_back(build, tmp_path, path, value):
    if path.endswith("fp32_precision") and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("torch 2.8 has no such switch")
    read, (owner, _, name) = operator.attrgetter(path), path.rpartition(".")
    journal, usual = Journal(tmp_path, lambda *_: read(torch.backends)), read(torch.backends)
    wrapper = build(network(), train_step=journal)
    for each in (value, usual):
        setattr(operator.attrgetter(owner)(torch.backends), name, each)
        wrapper.fit(numbered(1))
    assert [note for _, note in journal.take()] == [value, usual]


def test_the_choice_of_attention_kernels_reaches_the_workers(build, tmp_path):
    journal = Journal(tmp_path, lambda *_: torch.backends.cuda.flash_sdp_enabled())
    wrapper = build(network(), train_step=journal)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        wrapper.fit(numbered(1))
    wrapper.fit(numbered(1))
    assert [note for _, note in journal.take()] == [False, True]


@pytest.mark.parametrize(
    "name", ["backends", "backends.cudnn", "backends.mkldnn", "ops", "classes", "_dynamo.config"]
)
def test_a_step_may_refer_to_one_of_torchs_unusual_modules(build, name):
    module = importlib.import_module(f"torch.{name}")
    wrapper = build(network(), train_step=lambda *_: float(module is sys.modules[f"torch.{name}"]))
    assert wrapper.fit(numbered(2)).loss == 1


def test_a_second_prediction_on_the_same_data_gets_the_settings_of_its_own_call(build):
    wrapper, data = build(network(), predict_step=lambda *_: torch.ones(1)), numbered(2)
    assert wrapper.predict(data).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert wrapper.predict(data).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_code_from_a_module_that_workers_cannot_import(build, tmp_path, monkeypatch):
    (tmp_path / "hidden.py").write_text("VALUE = 7\ndef step(*_):\n    return VALUE\n")
    spec = importlib.util.spec_from_file_location("hidden_module", tmp_path / "hidden.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert build(network(), train_step=module.step).fit(numbered(2)).loss == 7

"""The files in tests/formats, which earlier releases wrote, still open and resume."""

import shutil

import pytest
import safetensors.torch
import torch

from paralleltrain import earlystopping as es
from paralleltrain.checkpoint import checkpoint, weights
from tests.formats import former_default, long_run, make, tables
from tests.support import FORMATS
from tests.support.helpers import assert_identical, listener
from tests.synchronous.cases import IN_THE_DRIVER


@pytest.mark.parametrize("version", range(1, checkpoint.VERSION + 1))
@pytest.mark.parametrize("mode", make.MODES)
def test_checkpoints_of_every_format_version_resume(build, tmp_path, version, mode):
    source = FORMATS / f"checkpoint-v{version}" / mode
    folder = shutil.copytree(source, tmp_path / "run")
    with build(make.new_model(), checkpoints=folder, **make.options(mode)) as wrapper:
        result = make.trainer(wrapper).fit(resume=True)
    wanted = safetensors.torch.load_file(source / "unbroken.safetensors")
    # Another processor may round differently.
    torch.testing.assert_close(dict(wrapper.model.state_dict()), wanted, rtol=1e-5, atol=1e-6)
    assert list(result.score_vs_epoch) == [0, 1, 2]


@pytest.mark.parametrize("version", range(1, checkpoint.VERSION + 1))
def test_runs_of_top_k_go_on_under_the_default_rule(build, tmp_path, version):
    def check_what_was_opened(event):
        opened.append(event.batches)
        assert_identical(dict(event.model.state_dict()), stored.model)

    folder = shutil.copytree(FORMATS / f"checkpoint-v{version}" / "shared", tmp_path / "run")
    stored, opened = checkpoint.read(max(checkpoint.numbered(folder).items())[1]), []
    options = make.options("shared") | {"gradients_accumulator": None, "checkpoints": folder}
    wrapper = build(
        make.new_model(), listeners=listener(on_fit_start=check_what_was_opened), **options
    )
    result = make.trainer(wrapper).fit(resume=True)
    assert (wrapper.settings.averaging_frequency, list(result.score_vs_epoch)) == (8, [0, 1, 2])
    assert opened[0] > 0


@pytest.mark.parametrize("name", former_default.STOPS)
@pytest.mark.parametrize("where", [IN_THE_DRIVER, {"workers": 2}], ids=["driver", "workers"])
def test_checkpoints_of_the_former_default_go_on_synchronously(synchronous, tmp_path, name, where):
    def stored(moment):
        return safetensors.torch.load_file(source / f"{moment}.safetensors")

    def check_what_was_opened(event):
        assert_identical(former_default.tensors_of(event.wrapper), stored("stopped"))
        opened_at.append(event.batches)

    source, opened_at, stop = former_default.folder_of(name), [], former_default.STOPS[name]
    wrapper = synchronous(
        former_default.new_model(),
        checkpoints=shutil.copytree(source, tmp_path / "run"),
        listeners=listener(on_fit_start=check_what_was_opened),
        **former_default.OPTIONS | where,
    )
    result = wrapper.fit(former_default.data(), former_default.EPOCHS, resume=True)
    assert (opened_at, result.rounds, result.fallback) == ([stop], 30 - stop, None)
    assert [epoch["samples"] for epoch in result.history] == [80] * 3
    found = former_default.tensors_of(wrapper)
    torch.testing.assert_close(found, stored("continued"), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "version"),
    [(k, v) for k, since in tables.SINCE.items() for v in range(since, checkpoint.VERSION + 1)],
)
def test_checkpoints_with_tables_of_every_format_version_resume(build, tmp_path, kind, version):
    source, model = tables.folder_of(kind, version), tables.new_model()
    shutil.copytree(source, tmp_path / "run")
    wrapper = build(model, **tables.options(kind), checkpoints=tmp_path / "run")
    assert wrapper.fit(tables.BATCHES, resume=True).batches == 5
    wanted = safetensors.torch.load_file(source / "unbroken.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("version", range(long_run.SINCE, checkpoint.VERSION + 1))
def test_checkpoints_of_long_runs_of_every_format_version_resume(tmp_path, version):
    source, model = long_run.folder_of(version), long_run.new_model()
    result = long_run.search(model, shutil.copytree(source, tmp_path / "run"), long_run.EPOCHS)
    wanted = safetensors.torch.load_file(source / "unbroken.safetensors")
    torch.testing.assert_close(dict(model.state_dict()), wanted, rtol=1e-5, atol=1e-6)
    assert list(result.score_vs_epoch) == list(range(long_run.EPOCHS))


@pytest.mark.parametrize("version", range(1, weights.VERSION + 1))
def test_saved_models_of_every_format_version_load(version):
    folder = FORMATS / f"model-v{version}"
    model = es.LocalFileModelSaver(folder).load_best(make.new_model())
    wanted = safetensors.torch.load_file(folder / "best_model.safetensors")
    assert_identical(dict(model.state_dict()), wanted)

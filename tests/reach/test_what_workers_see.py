"""A step on a worker computes what it would in the user's process, whatever that has set up."""

import copy
import functools
import importlib
import logging
import os
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from paralleltrain import SideEffectError, StepResult, WorkerError
from paralleltrain.serialization.user_code import is_users
from tests.reach.modes import SPLIT, WHOLE, assert_fit_is_plain, both_modes, step_with
from tests.support.helpers import assert_close, listener, loader, network
from tests.support.oracle import cross_entropy_step, plain_loop

SETTINGS = """
beta, weights, writer = 1.0, {"first": [1.0]}, None
class Config:
    gamma = 1.0
DEFAULT = object()
def scale(given=DEFAULT):
    assert given is DEFAULT
    return beta * weights["first"][0] * Config.gamma
"""
LOSSES = """
import torch, NAME as settings
from NAME import scale
def by_module(output, target):
    return settings.beta * settings.Config.gamma * torch.nn.functional.cross_entropy(output, target)
def by_call(output, target):
    return scale() * torch.nn.functional.cross_entropy(output, target)
def by_late_import(output, target):
    import NAME
    return getattr(NAME, "beta") * torch.nn.functional.cross_entropy(output, target)
def if_writing(output, target):
    return (1 + bool(settings.writer)) * torch.nn.functional.cross_entropy(output, target)
class Scaled(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return torch.full((5,), index * scale()).double(), index % 3
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A module of settings, and one that reads them."""
    name = f"settings_{abs(hash(tmp_path))}"
    (tmp_path / f"{name}.py").write_text(SETTINGS)
    (tmp_path / f"{name}_losses.py").write_text(LOSSES.replace("NAME", name))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name), importlib.import_module(f"{name}_losses")
    del sys.modules[name], sys.modules[f"{name}_losses"]


@both_modes
@pytest.mark.parametrize("reader", ["by_module", "by_call", "by_late_import"])
def test_values_set_on_an_imported_module_reach_the_workers(build, project, mode, reader):
    settings, losses = project
    loss = getattr(losses, reader)
    wrapper = build(network(), loss=loss, **mode)
    for change in (
        lambda: vars(settings).update(beta=2.0),
        lambda: settings.weights["first"].insert(0, 0.5),
        lambda: setattr(settings.Config, "gamma", 3.0),
    ):
        change()
        assert_fit_is_plain(wrapper, loss, loader(8))


def test_they_reach_a_data_set_and_follow_a_listener(build, project):
    settings, losses = project
    data, wanted = DataLoader(losses.Scaled(), 4), network()
    model, optimizer = copy.deepcopy(wanted), torch.optim.SGD(wanted.parameters(), lr=0.1)
    for beta in (1.0, 0.5, 0.25):
        vars(settings).update(beta=beta)
        plain_loop(wanted, optimizer, data, step=step_with(losses.by_call))
    vars(settings).update(beta=1.0)
    halving = listener(on_epoch_end=lambda _: vars(settings).update(beta=settings.beta / 2))
    assert (
        build(model, loss=losses.by_call, listeners=halving, **SPLIT).fit(data, 3).fallback is None
    )
    assert_close(model.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("reloads", [True, False])
def test_workers_run_the_drivers_code_after_its_file_is_edited(build, project, reloads):
    settings, losses = project
    wrapper = build(network(), loss=lambda *given: losses.by_call(*given), **SPLIT)
    if reloads:
        assert_fit_is_plain(wrapper, losses.by_call, loader(8))
    Path(settings.__file__).write_text(SETTINGS.replace("return beta", "return 0.25 * beta"))
    for module in (settings, losses) if reloads else ():
        importlib.reload(module)
    assert settings.scale() == (0.25 if reloads else 1)
    assert_fit_is_plain(wrapper, losses.by_call, loader(8))


def test_one_that_cannot_be_sent_is_not_replaced_by_the_imports(build, project):
    settings, losses = project
    vars(settings).update(writer=threading.Lock())
    with pytest.raises(WorkerError, match="writer is a lock"):
        build(network(), loss=losses.if_writing, **WHOLE).fit(loader(8))
    wanted = network()
    model, optimizer = copy.deepcopy(wanted), torch.optim.SGD(wanted.parameters(), lr=0.1)
    plain_loop(wanted, optimizer, loader(8), step=step_with(losses.if_writing))
    assert "writer" in build(model, loss=losses.if_writing, **SPLIT).fit(loader(8)).fallback
    assert_close(model.state_dict(), wanted.state_dict())


def test_a_global_of_the_script_that_a_listener_anneals_reaches_the_workers(build):
    script = {"__name__": "__main__", "beta": 8.0}
    exec("def loss(output, _): return beta + 0 * output.sum()", script)
    halving = listener(on_epoch_end=lambda _: script.update(beta=script["beta"] / 2))
    result = build(network(), loss=script["loss"], listeners=halving).fit(loader(8), 3)
    assert [each["loss"] for each in result.history] == [8, 4, 2]


SCRIPT = """
import torch
model = torch.nn.Linear(5, 3).double()
class Penalized(torch.nn.Module):
    def forward(self, output, target):
        return torch.nn.functional.cross_entropy(output, target) + model.weight.square().sum()
"""


@both_modes
def test_a_class_of_the_script_keeps_its_globals_after_a_validation(build, mode):
    def script():
        torch.manual_seed(0)
        exec(SCRIPT, names := {"__name__": "__main__"})
        return names["model"], names["Penalized"]()

    (wanted, loss), data = script(), loader(8)
    plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), data, 3, step=step_with(loss))
    model, loss = script()
    assert build(model, loss=loss, **mode).fit(data, 3, validation=data).fallback is None
    assert_close(model.state_dict(), wanted.state_dict())


def halved(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        return function(*arguments, **options) / 2

    return wrapper


def assign_another_function():
    functional.silu = functional.gelu


@both_modes
@pytest.mark.parametrize("kind", ["method", "wrapped function", "assignment", "hook"])
def test_a_patch_of_a_library_reaches_the_workers_and_leaves_them(build, monkeypatch, mode, kind):
    model = network(nn.SiLU(), nn.Softsign())
    wrapper = build(model, **mode)
    if kind == "method":
        monkeypatch.setattr(nn.Tanh, "forward", lambda _, value: value.clamp(-0.1, 0.1))
    elif kind == "wrapped function":
        monkeypatch.setattr(functional, "softsign", halved(functional.softsign))
    elif kind == "assignment":
        monkeypatch.setattr(functional, "silu", functional.silu)
        monkeypatch.setattr(functional, "gelu", lambda x, inplace: x.sin())
        assign_another_function()
    else:
        monkeypatch.setattr(nn.modules.module, "_global_forward_hooks", {0: lambda *a: a[2] / 2})
    inputs = next(iter(loader(4)))[0]
    for _ in range(2):
        assert_fit_is_plain(wrapper, cross_entropy, loader(8))
        assert_close(wrapper.predict([inputs]), model(inputs).detach())
        monkeypatch.undo()


def set_a_librarys_flag():
    from PIL import ImageFile

    ImageFile.LOAD_TRUNCATED_IMAGES = True


def test_a_package_that_pip_put_in_any_folder_is_a_library(tmp_path, monkeypatch):
    (tmp_path / "carried-1.0.dist-info").mkdir()
    (tmp_path / "carried-1.0.dist-info" / "RECORD").write_text("carried.py,sha256=0,0\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("carried", "beside"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        sys.modules[name].__file__ = str(tmp_path / f"{name}.py")
    assert (is_users("carried"), is_users("beside")) == (False, True)


def test_a_librarys_setting_reaches_the_workers(build, monkeypatch):
    image_file = pytest.importorskip("PIL.ImageFile")
    monkeypatch.setattr(image_file, "LOAD_TRUNCATED_IMAGES", False)
    set_a_librarys_flag()
    wrapper = build(network(), eval_step=lambda *_: float(image_file.LOAD_TRUNCATED_IMAGES))
    assert wrapper.evaluate(loader(8))["loss"] == 1


@pytest.mark.parametrize(
    "mode", [SPLIT, WHOLE, SPLIT | {"workers": None, "devices": None}], ids=str
)
def test_an_enclosing_autocast_applies_to_each_step(build, mode):
    def loss(output, target):
        metrics = {"narrow": float(output.dtype is torch.bfloat16)}
        return StepResult(cross_entropy(output.float(), target), metrics=metrics)

    wanted, data = network(dtype=torch.float32), loader(64, 16, torch.float32)
    model, optimizer = copy.deepcopy(wanted), torch.optim.SGD(wanted.parameters(), lr=0.1)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        plain_loop(wanted, optimizer, data, 3)
    threads = 1 if mode["workers"] else None
    wrapper = build(model, loss=loss, threads_per_worker=threads, **mode)
    with torch.autocast("cpu", torch.bfloat16):
        assert wrapper.fit(data, 3).history[0]["narrow"] == 1
        assert torch.is_autocast_cache_enabled()
    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=5e-3)
    assert wrapper.evaluate(data)["narrow"] == 0


class Halving(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.tanh else result


def rounding_saved_tensors():
    return torch.autograd.graph.saved_tensors_hooks(
        lambda each: (each * 9).div(9.1) if each.is_floating_point() else each, lambda each: each
    )


@pytest.mark.parametrize("context", [Halving, rounding_saved_tensors])
def test_a_call_inside_a_mode_stays_in_the_driver(build, context):
    wrapper, inputs = build(network(), **SPLIT), torch.ones(2, 5).double()
    wanted = copy.deepcopy(wrapper.model)
    with context():
        plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), loader(8))
        assert "is inside" in wrapper.fit(loader(8)).fallback
        assert_close(wrapper.predict([inputs]), wanted(inputs).detach())
        with pytest.raises(SideEffectError, match="is inside"):
            build(network(), **WHOLE).fit(loader(8))
    assert_close(wrapper.model.state_dict(), wanted.state_dict())
    assert_fit_is_plain(wrapper, cross_entropy, loader(8))


@both_modes
def test_a_variable_of_the_environment_and_a_cached_function_reach_the_workers(
    build, mode, monkeypatch
):
    @functools.cache
    def number(text):
        return float(text)

    def loss(output, target):
        return number(os.environ.get("LOSS_FACTOR", "1")) * cross_entropy(output, target)

    wrapper = build(network(), loss=loss, **mode)
    monkeypatch.setenv("LOSS_FACTOR", "0.5")
    assert_fit_is_plain(wrapper, loss, loader(8))
    monkeypatch.delenv("LOSS_FACTOR")
    assert_fit_is_plain(wrapper, loss, loader(8))


def data_that_sets(kind):
    settings, numbers, ratio = {"ratio": 1.0}, [1.0], 1.0

    def batches():
        for number, batch in enumerate(loader(32)):
            if number > 4:
                settings["ratio"] = 0.1 * number
            yield batch

    def appending():
        for number, batch in enumerate(loader(32)):
            numbers.append(0.1 * number)
            yield batch

    def loss(output, target):
        return settings["ratio"] * numbers[-1] * ratio * cross_entropy(output, target)

    def only_by_closure():
        nonlocal ratio
        for number, batch in enumerate(loader(32)):
            ratio = 0.1 * number
            yield batch

    return {"list": appending, "closure": only_by_closure}.get(kind, batches)(), loss


@both_modes
@pytest.mark.parametrize("kind", ["late entry", "closure", "list"])
def test_what_the_data_sets_for_the_step_is_that_of_its_batch(build, mode, kind):
    wanted, (data, loss) = network(), data_that_sets(kind)
    model = copy.deepcopy(wanted)
    plain_loop(wanted, torch.optim.SGD(wanted.parameters(), lr=0.1), data, step=step_with(loss))
    data, loss = data_that_sets(kind)
    build(model, loss=loss, **mode).fit(data)
    assert_close(model.state_dict(), wanted.state_dict())


def test_averaging_refuses_data_that_sets_it_within_a_round(build):
    (data, loss), model = data_that_sets("list"), network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(SideEffectError, match="from batch to batch"):
        build(model, loss=loss).fit(data)
    assert_close(model.state_dict(), before)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()
        self.frozen = nn.Parameter(torch.ones(5), requires_grad=False)
        self.register_buffer("large", torch.ones(20_000))
        self.table = np.arange(1.0, 10_001.0)

    def forward(self, inputs):
        return self.layers(inputs * self.frozen * self.large[:5] * float(self.table[0]))


@both_modes
def test_a_listeners_writes_reach_the_workers_however_they_are_made(build, mode):
    changes = [
        lambda model: model.frozen.data.mul_(0.5),
        lambda model: model.large.data.mul_(0.5),
        lambda model: np.copyto(model.table[:2], model.table[1::-1].copy()),
        lambda model: None,
    ]
    wanted = Masked()
    model, optimizer = copy.deepcopy(wanted), torch.optim.SGD(wanted.parameters(), lr=0.1)
    for change in changes:
        plain_loop(wanted, optimizer, loader(8))
        change(wanted)
    changing = listener(on_epoch_end=lambda event: changes[event.epoch](event.model))
    build(model, listeners=changing, **mode).fit(loader(8), 4)
    assert_close(model.state_dict(), wanted.state_dict())


@pytest.mark.parametrize("mode", [SPLIT, WHOLE | {"workers": 2}], ids=["split", "whole batches"])
def test_what_a_step_prints_and_logs_appears_once_in_the_driver(build, caplog, capsys, mode):
    def step(model, batch, optimizer):
        loss = cross_entropy_step(model, batch, optimizer)
        print("printed", round(loss, 6))
        logging.getLogger("experiment").info("logged %.6f", loss)
        logging.getLogger("experiment").debug("below the level")
        return loss

    with caplog.at_level(logging.INFO, "experiment"):
        result = build(network(), train_step=step, **mode).fit(loader(32))
    printed = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    logged = [float(each.message.split()[1]) for each in caplog.records]
    assert (len(printed), sorted(printed), result.fallback) == (8, sorted(logged), None)
    assert sum(printed) / 8 == pytest.approx(result.loss, abs=1e-5)
    assert {(each.name, each.funcName) for each in caplog.records} == {("experiment", "step")}

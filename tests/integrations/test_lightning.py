"""Unchanged LightningModules, against Lightning's own Trainer."""

import copy
import importlib
import itertools
import logging
import os
import signal
import warnings

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from paralleltrain import DataError, Listener, ParallelWrapper, SideEffectError, WorkerError, tune
from paralleltrain.integrations import from_lightning

EPOCHS = 3
MORE_SLOWLY = pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])


@pytest.fixture(scope="module")
def modules():
    pytest.importorskip("lightning")
    return importlib.import_module("tests.integrations.modules")


def loader(samples=22, size=8):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(samples)).double()
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=size)


def by_lightning(module, validation=None, package="lightning.pytorch", **arguments):
    """A trained copy, and the values that were logged as of each epoch's end."""
    pl, module, history = importlib.import_module(package), copy.deepcopy(module), []

    class Recorder(pl.Callback):
        def on_train_epoch_start(self, trainer, _):
            if trainer.current_epoch:
                self.on_train_end(trainer, _)

        def on_train_end(self, trainer, _):
            history.append({name: float(each) for name, each in trainer.callback_metrics.items()})

    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "logger"), False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pl.Trainer(
            **quiet | arguments,
            accelerator="cpu",
            max_epochs=EPOCHS,
            num_sanity_val_steps=0,
            enable_model_summary=False,
            callbacks=[Recorder()],
        ).fit(module, loader(24 if "accumulate_grad_batches" in arguments else 22), validation)
    return module, history


def assert_same(module, history, expected, logged, left_out=()):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=1e-8, atol=1e-10)
    for own, wanted in zip(history, logged, strict=True):
        names = [n for n in wanted if not n.endswith(("_step", "_epoch")) and n not in left_out]
        assert {n: own[n] for n in names} == pytest.approx({n: wanted[n] for n in names}, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *itertools.product(["Classifier", "VAE", "GAN", "Measured"], [0, 2]),
        ("Updating", 0),
        pytest.param("Updating", 2, marks=pytest.mark.slow),
    ],
)
def test_a_module_gets_lightnings_weights_and_logs(modules, built, name, workers):
    module = getattr(modules, name)().double()
    validation = None if name in ("VAE", "GAN") else loader(13, 5)
    expected = by_lightning(module, validation)
    builder = from_lightning(module, trainer_attributes={"estimated_stepping_batches": 3 * EPOCHS})
    wrapper = built(builder, workers)
    result = wrapper.fit(loader(), EPOCHS, validation=validation)
    assert (result.fallback, len(wrapper.worker_pids)) == (None, workers)
    assert_same(module, result.history, *expected)
    assert wrapper.model is module
    assert len(list(module.buffers())) == len(list(expected[0].buffers()))
    with pytest.raises(RuntimeError, match="not attached"):
        _ = module.trainer


@MORE_SLOWLY
def test_hooks_come_in_lightnings_order_and_see_the_same(modules, built, workers):
    module, validation = modules.Hooked().double(), loader(13, 5)
    torch.manual_seed(1)
    expected, logged = by_lightning(module, validation)
    torch.manual_seed(1)
    wrapper = built(from_lightning(module), workers)
    wrapper.set_listeners()
    result = wrapper.fit(loader(), EPOCHS, validation=validation)
    assert result.fallback is None
    assert module.notes == expected.notes
    assert_same(module, result.history, expected, logged)
    spread = wrapper.evaluate(validation)["spread"]
    assert spread == pytest.approx(logged[-1]["spread"])


FORMS = [
    *("an optimizer", "a list", "two lists", "a list and a scheduler", "a dict", "a list of dicts"),
    *("a monitor", "an epoch's mean", "the last step's value", "a monitor for each step"),
    *("a lenient monitor", "every other epoch", "every other step", "LBFGS"),
]


@MORE_SLOWLY
@pytest.mark.sampled("form", FORMS[:6], FORMS[6:9], FORMS[9:13])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_configure_optimizers(modules, built, form, workers):
    module, validation = modules.Configured(form).double(), loader(13, 5)
    expected, _ = by_lightning(module, validation)
    result = built(from_lightning(module), workers).fit(loader(), EPOCHS, validation=validation)
    assert "twice" in result.fallback if workers and form == "LBFGS" else result.fallback is None
    assert_same(module, [], expected, [])


@MORE_SLOWLY
def test_lr_scheduler_step_is_called_with_the_current_step(modules, built, workers):
    module = modules.SteppingByEpoch("two lists").double()
    expected, _ = by_lightning(module)
    assert built(from_lightning(module), workers).fit(loader(), EPOCHS).fallback is None
    assert_same(module, [], expected, [])


@MORE_SLOWLY
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("Skipping", "returned None"),
        ("Ranking", "model.area"),
        ("Summing", "logs 'labels' with reduce_fx='sum'"),
        ("SteppingItsScheduler", "uses self.lr_schedulers().step"),
    ],
)
def test_what_needs_one_process_falls_back(modules, built, name, reason, workers):
    module = getattr(modules, name)().double()
    expected = by_lightning(module)
    result = built(from_lightning(module), workers).fit(loader(), EPOCHS)
    assert reason in result.fallback if workers else result.fallback is None
    assert_same(module, result.history, *expected)


@pytest.mark.slow
def test_random_noise_is_split(modules, built):
    attributes = {"estimated_stepping_batches": 30}
    wrapper = built(from_lightning(modules.RandomVAE().double(), trainer_attributes=attributes), 2)
    result = wrapper.fit(loader(80), EPOCHS)
    assert result.fallback is None
    assert result.history[-1]["error"] < 0.8 * result.history[0]["error"]


@MORE_SLOWLY
def test_the_builder_takes_the_place_of_the_trainers_arguments(modules, built, workers):
    class Averaged(modules.VAE):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def training_step(self, batch, batch_idx):
            made = super().training_step(batch, batch_idx)["made"]
            return made.square().mean() * (1 + self.global_step + batch_idx)

    module = Averaged().double()
    expected = by_lightning(module, accumulate_grad_batches=3, gradient_clip_val=0.5)
    builder = from_lightning(module).accumulate(3).clip_grad_norm(0.5)
    result = built(builder, workers).fit(loader(24), EPOCHS)
    assert result.fallback is None
    assert_same(module, result.history, *expected)


@pytest.mark.parametrize("name", ["Classifier", "Updating"])
def test_a_step_runs_under_autocast_also_in_a_closure(modules, built, name):
    module, seen = getattr(modules, name)(), set()
    module.net[0].register_forward_hook(lambda *call: seen.add(call[2].dtype))
    batches = [(x.float(), y) for x, y in loader()]
    built(from_lightning(module).precision("bf16")).fit(batches)
    assert seen == {torch.bfloat16}


def test_first_epoch_numbers_the_modules_epochs_too(modules, built):
    module, seen = modules.Classifier().double(), []
    hook = {"on_train_epoch_start": lambda self: seen.append(self.current_epoch)}
    module.__class__ = type("Counting", (modules.Classifier,), hook)
    wrapper = built(from_lightning(module))
    for first in (5, None, 7, 7):
        wrapper.fit(loader(), first_epoch=first)
    assert seen == [5, 6, 7, 7]


def test_lightnings_habits_are_answered_with_ours(modules, built):
    module = modules.Classifier().double()
    with pytest.raises(ValueError, match="from_lightning"):
        ParallelWrapper.Builder(module).build()
    wrapper = built(from_lightning(module))
    with pytest.raises(TypeError, match="validation=loader"):
        wrapper.fit(loader(), loader())
    with pytest.raises(TypeError, match="one loader"):
        wrapper.fit(loader(), validation=[loader(), loader()])
    with pytest.raises(TypeError, match=r"train_dataloader\(\)"):
        wrapper.fit(modules.pl.LightningDataModule())


def test_iterate_calls_the_hooks_and_step_is_refused(modules, built):
    module = modules.GAN().double()
    expected, wrapper = by_lightning(module), built(from_lightning(module))
    with wrapper.iterate(loader(), EPOCHS) as events:
        assert all("critic_loss" in event.metrics for event in events)
    assert_same(module, events.result.history, *expected)
    with pytest.raises(ValueError, match="iterate"):
        wrapper.step(next(iter(loader())))


@pytest.mark.parametrize("name", ["Measured", pytest.param("GAN", marks=pytest.mark.slow)])
def test_a_resumed_run_is_an_unbroken_one(modules, built, tmp_path, name):
    module = getattr(modules, name)().double()
    expected, again = by_lightning(module), copy.deepcopy(module)
    built(from_lightning(module).checkpoints(tmp_path)).fit(loader(), EPOCHS, max_batches=4)
    result = built(from_lightning(again).checkpoints(tmp_path)).fit(loader(), EPOCHS, resume=True)
    assert_same(again, result.history, *expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["VAE", "Measured"])
def test_a_death_rewinds_the_counters_and_the_metrics(modules, name):
    class Killer(Listener):
        needs_weights, every_batches = False, 4

        def on_round_end(self, event):
            if event.batches == 4:
                os.kill(event.wrapper.worker_pids[1], signal.SIGKILL)

    module = getattr(modules, name)().double()
    expected = by_lightning(module)
    builder = from_lightning(module, trainer_attributes={"estimated_stepping_batches": 3 * EPOCHS})
    with builder.workers(2).listeners(Killer()).progress(False).build() as wrapper:
        result = wrapper.fit(loader(), EPOCHS)
    assert (result.worker_failures, result.fallback) == (1, None)
    assert_same(module, result.history, *expected)


@pytest.mark.slow
def test_steps_on_a_device_know_it(modules, accelerator):
    attributes = {"estimated_stepping_batches": 6}
    builder = from_lightning(modules.RandomVAE().double(), trainer_attributes=attributes)
    with builder.devices(accelerator.devices).workers(2).progress(False).build() as wrapper:
        assert wrapper.fit(loader(), 2).fallback is None


@MORE_SLOWLY
def test_a_module_of_pytorch_lightning_with_another_inside(built, workers):
    pl = pytest.importorskip("pytorch_lightning")

    class Inner(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def forward(self, x):
            return self.layer(x) * (self.current_epoch + 1)

    class Outer(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = Inner()

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.inner(batch[0]).square().mean())
            return loss

        def predict_step(self, batch, batch_idx):
            return self.inner.layer(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Outer().double()
    expected, _ = by_lightning(module, package="pytorch_lightning")
    wrapper = built(from_lightning(module), workers)
    result = wrapper.fit(loader(), EPOCHS)
    assert result.fallback is None
    assert result.history[0]["logged_loss"] == pytest.approx(result.history[0]["loss"])
    assert_same(module, [], expected, [])
    x = loader().dataset.tensors[0]
    torch.testing.assert_close(wrapper.predict(loader()), expected.inner.layer(x))


@pytest.mark.slow
def test_averaging_trains_a_module_but_refuses_to_average_its_metrics(modules, built):
    wrapper = built(from_lightning(modules.Classifier().double()).averaging_frequency(1), 2)
    history = wrapper.fit(loader(32), EPOCHS, validation=loader()).history
    assert history[-1]["val_loss"] < history[0]["val_loss"]
    wrapper.close()
    wrapper = built(from_lightning(modules.Measured().double()).averaging_frequency(1), 2)
    with pytest.raises(SideEffectError, match="updates a TorchMetrics"):
        wrapper.fit(loader(32), EPOCHS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Classifier", "Summing"])
def test_tune_leaves_a_module_as_it_is(modules, built, capsys, name):
    module = getattr(modules, name)().double()
    expected = by_lightning(module)
    builder = tune(from_lightning(module), loader(400), seconds=2)
    assert ("reduce_fx" in capsys.readouterr().out) == (name == "Summing")
    assert_same(module, built(builder).fit(loader(), EPOCHS).history, *expected)


def with_methods(modules, **methods):
    return type("Mine", (modules.Classifier,), methods)().double()


def test_methods_that_would_not_be_called_are_refused_by_name(modules, built):
    names = ["configure_callbacks", "on_save_checkpoint", "training_epoch_end", "teardown", "log"]
    harmless = ["test_step", "on_test_epoch_end", "on_predict_start", "val_dataloader", "helper"]
    module = with_methods(modules, **dict.fromkeys(names + harmless, lambda *_: None))
    with pytest.raises(ValueError, match="cannot honour") as raised:
        from_lightning(module)
    assert [n for n in names + harmless if f"Mine.{n} " in str(raised.value)] == names
    assert f"ignore={sorted(names)}" in str(raised.value)
    wrapper = built(from_lightning(module, ignore=names))
    assert wrapper.fit(loader()).batches == 3
    with pytest.raises(DataError, match="on_predict_start"):
        wrapper.predict(loader())


def test_what_cannot_be_trained_is_refused(modules, built):
    def configured(form):
        sgd = lambda self: torch.optim.SGD(self.parameters(), lr=0.1)  # noqa: E731
        return with_methods(modules, configure_optimizers=lambda self: form(sgd(self)))

    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
    for module, message in [
        (modules.VAE(), r"self\.trainer\.estimated_stepping_batches.*trainer_attributes"),
        (modules.pl.LightningModule(), "no training_step"),
        (with_methods(modules, training_step=lambda self, dataloader_iter: 0), "dataloader_iter"),
        (configured(lambda each: None), "returned None"),
        (configured(lambda each: [each, each]), "manual optimization"),
        (configured(lambda each: {"optimizer": each, "scheduler": 1}), r"keys \['scheduler'\]"),
        (configured(lambda each: ([each], [plateau(each)])), "needs a 'monitor'"),
        (configured(modules._with(interval="batch")), "'step' or 'epoch'"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_lightning(module)
    with pytest.raises(TypeError, match="takes a LightningModule, not Linear"):
        from_lightning(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="gradient_clip_val"):
        from_lightning(modules.Classifier(), trainer_attributes={"gradient_clip_val": 1})
    for builder, message in [
        (from_lightning(modules.GAN()).accumulate(2), "optimizes manually"),
        (from_lightning(modules.Updating()).precision("fp16"), "overrides .*optimizer_step"),
        (from_lightning(modules.Classifier()).loss(print), r"loss\(...\) cannot be set"),
        (from_lightning(modules.Configured("every other step")).warm_start(1), "default training"),
    ]:
        with pytest.raises(ValueError, match=message):
            builder.build()


def test_what_only_a_fit_can_show_is_refused_there(modules, built, caplog):
    with pytest.raises(ValueError, match="no validation_step"):
        built(from_lightning(modules.GAN())).fit(loader(), validation=loader())
    with pytest.raises(ValueError, match="monitors 'val_loss'"):
        built(from_lightning(modules.Configured("a monitor").double())).fit(loader())
    for methods, message in [
        ({"on_train_batch_start": lambda *_: -1}, "returned -1"),
        ({"training_step": lambda self, batch: self.log("all", batch[0])}, "takes one number"),
        ({"training_step": lambda self, batch: self.trainer.save_checkpoint()}, "save_checkpoint"),
        ({"training_step": lambda self, batch: self.logger.experiment}, "if self.logger:"),
    ]:
        with pytest.raises(WorkerError, match=message):
            built(from_lightning(with_methods(modules, **methods))).fit(loader())
    with caplog.at_level(logging.WARNING, "paralleltrain"):
        built(from_lightning(with_methods(modules, val_dataloader=loader))).fit(loader())
    assert "val_dataloader is not used" in caplog.text

"""LightningModules, written as for Lightning's own Trainer. Only tests import this, and late."""

import lightning.pytorch as pl
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler


class Classifier(pl.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = functional.cross_entropy(self(x), y)
        self.log("train_loss", loss, on_step=False, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("val_loss", functional.cross_entropy(logits, y))
        self.log_dict({"val/accuracy": (logits.argmax(1) == y).double().mean()})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.rate)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


def noise_for(x, columns):
    """It follows from the samples, as the frameworks' random draws differ."""
    return torch.sin(1000 * x[:, :columns]).detach()


class VAE(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(2, 4)

    def noise(self, x):
        return noise_for(x, 2)

    def training_step(self, batch, batch_idx):
        x, _ = batch
        mean, log_variance = self.encoder(x).chunk(2, 1)
        made = self.decoder(mean + (log_variance / 2).exp() * self.noise(x))
        error = functional.mse_loss(made, x, reduction="sum")
        divergence = -0.5 * torch.sum(1 + log_variance - mean**2 - log_variance.exp())
        beta = (1 + self.global_step + self.current_epoch + batch_idx / 2) / 20
        self.log_dict({"error": error, "divergence": divergence}, on_epoch=True)
        return {"loss": error + beta * divergence, "made": made}

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class RandomVAE(VAE):
    def noise(self, x):
        return torch.randn(len(x), 2, device=self.device, dtype=self.dtype)


class GAN(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 4))
        self.critic = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def verdict(self, x, is_real):
        logits = self.critic(x)
        return functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))

    def training_step(self, batch, batch_idx):
        (real, _), (for_generator, for_critic) = batch, self.optimizers()
        self.toggle_optimizer(for_critic)
        fake = self.generator(noise_for(real, 2))
        critic_loss = (self.verdict(real, 1) + self.verdict(fake.detach(), 0)) / 2
        for_critic.zero_grad()
        self.manual_backward(critic_loss)
        self.clip_gradients(for_critic, gradient_clip_val=0.1, gradient_clip_algorithm="norm")
        for_critic.step()
        self.untoggle_optimizer(for_critic)
        self.log("critic_loss", critic_loss, on_epoch=True)
        if batch_idx % 2 == 0:
            with for_generator.toggle_model():
                loss = self.verdict(self.generator(noise_for(real, 2)), 1)
                self.manual_backward(loss * (1 + self.global_step / 100))
                for_generator.step()
                for_generator.zero_grad()
            self.log("generator_loss", loss, on_epoch=True)

    def on_train_epoch_end(self):
        for each in self.lr_schedulers():
            each.step()

    def configure_optimizers(self):
        pair = [torch.optim.Adam(each.parameters(), 0.01) for each in (self.generator, self.critic)]
        return tuple(
            {"optimizer": each, "lr_scheduler": lr_scheduler.ExponentialLR(each, 0.5)}
            for each in pair
        )


class Measured(Classifier):
    def __init__(self):
        import torchmetrics

        super().__init__()
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.recall = torchmetrics.Recall("multiclass", num_classes=3, average="macro")

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.f1(logits, y)
        self.accuracy.update(logits, target=y)
        self.log("train_f1", self.f1, on_step=True, on_epoch=True)
        self.log("rate", self.lr_schedulers().get_last_lr()[0], on_epoch=True)
        return functional.cross_entropy(logits, y)

    def on_train_epoch_end(self):
        self.log("train_accuracy", self.accuracy.compute())
        self.accuracy.reset()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.recall(self(x), y)
        self.log("val_recall", self.recall)
        self.log("val_largest", x.max() * batch_idx, reduce_fx="max")
        self.log("val_first", x[0, 0], batch_size=7)


class Ranking(Classifier):
    def __init__(self):
        import torchmetrics

        super().__init__()
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        self.area.update(self(batch[0]).detach().softmax(1), batch[1])
        self.log("area", self.area, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


class Hooked(Classifier):
    """It notes each hook between the epochs, and what it finds there."""

    def __init__(self):
        super().__init__()
        self.notes, self.outputs = [], []

    def note(self, name):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        modes = self.training, torch.is_grad_enabled()
        self.notes.append((name, self.current_epoch, self.global_step, rate, *modes))

    def setup(self, stage):
        self.net.append(nn.Linear(3, 3).double())

    def on_train_epoch_start(self):
        self.note("on_train_epoch_start")
        self.net[0].requires_grad_(self.current_epoch > 0)

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self(batch[0]))

    def on_validation_epoch_end(self):
        self.note("on_validation_epoch_end")
        self.log("spread", torch.cat(self.outputs).std())
        self.outputs.clear()

    def on_train_epoch_end(self):
        self.note("on_train_epoch_end")
        known = self.trainer.callback_metrics
        self.log("both", known["train_loss"] + known["spread"])


for _name in ("fit", "train", "validation", "validation_epoch"):
    for _hook in {f"on_{_name}_start", f"on_{_name}_end"} - vars(Hooked).keys():
        setattr(Hooked, _hook, lambda self, _hook=_hook: self.note(_hook))


class Updating(Classifier):
    """It has a say in each part of the update."""

    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(3))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]

    def on_after_backward(self):
        self.net[0].bias.grad.mul_(0.1)

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", self.net[0].weight.grad.norm(), on_epoch=True)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, gradient_clip_val=0.05, gradient_clip_algorithm="value")

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] = 0.01 * (self.trainer.global_step + epoch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.average.lerp_(self.net[3].bias.detach() * outputs["loss"], 0.1)


class Skipping(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch, batch_idx)


class Summing(Classifier):
    def training_step(self, batch):
        self.log("labels", batch[1].sum().double(), on_epoch=True, reduce_fx="sum")
        self.log("first", batch[0][0, 0], on_epoch=True, batch_size=8)
        return super().training_step(batch, 0)


class SteppingItsScheduler(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)

        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss)

        self.optimizers().step(closure=closure)
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()


class Configured(Classifier):
    def __init__(self, form):
        super().__init__()
        self.form = form

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.log("latest", loss)
        return loss

    def configure_optimizers(self):
        return FORMS[self.form](torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5))


class SteppingByEpoch(Configured):
    def lr_scheduler_step(self, scheduler, metric):
        scheduler.gamma = 1 / (self.global_step + 1)
        scheduler.step()


def _decay(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.8)


def _plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.2)


def _with(**config):
    def form(optimizer):
        scheduler = (_plateau if "monitor" in config else _decay)(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **config}}

    return form


FORMS = {
    "an optimizer": lambda each: each,
    "a list": lambda each: [each],
    "two lists": lambda each: (
        [each],
        [_decay(each), {"scheduler": _decay(each), "interval": "step"}],
    ),
    "a list and a scheduler": lambda each: ([each], _decay(each)),
    "a dict": lambda each: {"optimizer": each},
    "a list of dicts": lambda each: [{"optimizer": each, "lr_scheduler": _decay(each)}],
    "a monitor": lambda o: {"optimizer": o, "lr_scheduler": _plateau(o), "monitor": "val_loss"},
    "an epoch's mean": _with(monitor="train_loss"),
    "the last step's value": _with(monitor="latest"),
    "a monitor for each step": _with(monitor="latest", interval="step"),
    "a lenient monitor": _with(monitor="missing", strict=False),
    "every other epoch": _with(frequency=2, name="rate"),
    "every other step": _with(interval="step", frequency=2),
    "LBFGS": lambda each: torch.optim.LBFGS(each.param_groups[0]["params"], lr=0.1, max_iter=3),
}

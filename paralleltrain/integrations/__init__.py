"""Training a LightningModule or a Hugging Face Trainer as it is."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from paralleltrain.wrapper import Builder

__all__ = ["from_hf_trainer", "from_lightning"]


def from_lightning(
    module: Any,
    *,
    trainer_attributes: Mapping[str, Any] | None = None,
    ignore: Collection[str] = (),
) -> Builder:
    """A Builder with the steps, optimizers, schedulers and hooks of a LightningModule.

    It calls the module's `prepare_data`, `setup`, `configure_model` and `configure_optimizers`.

    Args:
        trainer_attributes: What the module reads from `self.trainer`, and only a Trainer's
            arguments could tell, such as `max_epochs` or `estimated_stepping_batches`.
        ignore: Overridden methods that would be refused, and that you can do without.

    Raises:
        ValueError: The module needs something that cannot be honoured. The message names it.
    """
    from paralleltrain.integrations.lightning.building import builder_for

    return builder_for(module, trainer_attributes or {}, ignore)


def from_hf_trainer(trainer: Any, *, ignore: Collection[str] = ()) -> Builder:
    """A Builder with the model, loss, optimizer, schedule and arguments of a Trainer.

    Call `fit(trainer.get_train_dataloader(), epochs=None)`, which ends where the Trainer would.

    Args:
        ignore: Arguments and overridden methods that would be refused, and that you can do
            without.

    Raises:
        ValueError: The Trainer needs something that cannot be honoured. The message names it.
    """
    from paralleltrain.integrations.huggingface.building import builder_for

    return builder_for(trainer, ignore)

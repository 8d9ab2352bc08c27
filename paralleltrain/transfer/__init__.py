"""Transfer learning: run a model's frozen part once, and train the rest on its outputs."""

from paralleltrain.transfer.helper import TransferLearningHelper

__all__ = ["TransferLearningHelper"]

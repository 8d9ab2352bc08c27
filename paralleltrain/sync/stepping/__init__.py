"""Quicker ways through torch's optimizers, which as a rule give the bits of their own `step`."""

from paralleltrain.sync.stepping.stepper import Stepper, is_torchs_own

__all__ = ["Stepper", "is_torchs_own"]

"""The `paralleltrain` command."""

from paralleltrain.cli.running import main

__all__ = ["main"]

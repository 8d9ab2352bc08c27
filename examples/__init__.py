"""Runnable examples, as `python -m examples.<name>` from a clone."""

"""How replicas stay in step: `base.py` has the interface, and each strategy is one file.

The driver builds a strategy and reads its attributes. Each worker gets a copy, and calls its hooks.
"""

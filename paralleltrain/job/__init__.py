"""The user's model and functions, and how a batch goes through them. Runs in driver and workers."""

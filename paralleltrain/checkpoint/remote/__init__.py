"""Checkpoints and weights at a URL, in a store that need have neither renames nor locks."""

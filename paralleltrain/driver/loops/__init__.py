"""The user's own loop: `step` and `iterate`, which keep one call open while its body runs."""

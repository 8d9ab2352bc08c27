"""The driver's side of the synchronous mode."""

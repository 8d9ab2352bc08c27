"""Running totals of losses and metrics, and the built-in metrics. Runs in driver and workers."""

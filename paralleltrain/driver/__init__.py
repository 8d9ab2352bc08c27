"""What runs in the user's process: the fit loop, dispatching batches, and recovery."""

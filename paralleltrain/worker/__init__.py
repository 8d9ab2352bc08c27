"""What runs in a worker process: its loop, its replica and the training step."""

"""How replicas stay in step: one file for each way. Runs in workers."""

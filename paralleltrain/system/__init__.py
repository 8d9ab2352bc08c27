"""The operating system's cores, memory, shared memory and signals. Runs in every process."""

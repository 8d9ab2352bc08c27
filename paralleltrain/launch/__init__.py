"""Starting and watching worker processes, on any host. Runs in the driver and in agents."""

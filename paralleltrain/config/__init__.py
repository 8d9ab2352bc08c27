"""What the Builder has been told, and the checks of it. Runs in the driver."""

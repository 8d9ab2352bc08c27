"""The state that training changes, and where it lies in memory. Runs in driver and workers."""

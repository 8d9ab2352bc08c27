"""Private and version-dependent names of torch's accelerators."""

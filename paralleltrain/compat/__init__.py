"""Every use of a private or version-dependent name of torch or Transformers. Runs anywhere."""

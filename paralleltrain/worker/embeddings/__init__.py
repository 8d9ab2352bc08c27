"""A worker's use of embedding tables: replicated, in host memory, or on servers."""

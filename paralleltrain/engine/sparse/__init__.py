"""Embedding tables with sparse gradients: replicated, in host memory, or on servers."""

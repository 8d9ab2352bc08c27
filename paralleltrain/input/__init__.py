"""Batches, and one pass over the data. The driver reads ahead, and workers load and split."""

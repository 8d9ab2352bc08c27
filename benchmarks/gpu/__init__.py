"""Workers on one GPU beside a tuned plain loop on it: speed, memory, waits and results.

The models have random weights and the data is random, so it needs no network.
"""

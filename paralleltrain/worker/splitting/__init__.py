"""The synchronous mode's step: each worker computes its part of what a plain loop would.

With L_r the loss that worker r finds, and s_r its share of the batch, the workers together
differentiate the sum of s_r L_r. Each starts its backward pass from W s_r, so the plain mean of
their gradients is the batch's. Taking that mean again changes nothing, which lets gradients
accumulate over several backward passes.
"""

"""Running the same code as torch would, and on the fast paths."""

import torch

from paralleltrain.kernels import fast_kernels


def assert_as_plain(run, context=fast_kernels, tolerance=1e-4):
    """`run` draws its own inputs, and returns tensors. This returns those of the fast path."""
    torch.manual_seed(1)
    wanted = run()
    torch.manual_seed(1)
    with context():
        found = run()
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    return found


def gradients(outputs, inputs, **options):
    """Of a loss that weighs every element differently, and the same in every run."""
    weights = (torch.arange(each.numel()).sin().view(each.shape) for each in outputs)
    loss = sum((each * weight).sum() for each, weight in zip(outputs, weights, strict=True))
    return torch.autograd.grad(loss, list(inputs), materialize_grads=True, **options)

"""Finding what a loss is a mean over, which is what its batch counts for beside other batches.

Training reads that from the loss's autograd graph, which costs the model's operators nothing.
Evaluation has no graph, and watches the calls that make the loss.
"""

"""`tune`: a short trial that chooses a Builder's settings for speed."""

from paralleltrain.tuning.search import tune

__all__ = ["tune"]

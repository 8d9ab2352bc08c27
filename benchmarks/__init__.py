"""Speed beside peers, as `python -m benchmarks` from a clone. See docs/reference/performance.md."""

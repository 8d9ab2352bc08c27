"""The workers, and the caller's side that feeds them. See docs/architecture.md."""

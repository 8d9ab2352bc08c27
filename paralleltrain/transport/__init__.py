"""Moving bytes between processes. Nothing here knows about models."""

"""The driver's side of tables that lie in host memory or on servers."""

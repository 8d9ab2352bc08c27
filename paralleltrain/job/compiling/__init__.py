"""`compile(True)`: which modules run compiled, on which shapes, and for how long."""

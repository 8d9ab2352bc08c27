"""The mathematics of staying in step. Nothing here knows about sockets or processes."""

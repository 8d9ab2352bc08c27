"""Turning values into bytes, on any process. Each format has a job that the others cannot do.

`wire` is for messages, and `tree` for files: neither runs code when it reads. `pickling` carries
the user's code to workers. All three take tensors apart with `tensors`.
"""

"""oneDNN compiles code for each new shape, and keeps 0.6 MB of it. So it gets only round sizes."""

_BITS = 3


def rounded_down(size: int) -> int:
    """To one of four sizes between two powers of two."""
    spare = max(size.bit_length() - _BITS, 0)
    return size >> spare << spare


def rounded_up(size: int) -> int:
    spare = max(size.bit_length() - _BITS, 0)
    return -(-size >> spare) << spare

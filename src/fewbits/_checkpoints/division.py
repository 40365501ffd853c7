"""Integer division that rounds up."""


def ceil_div(count: int, size: int) -> int:
    """Return how many blocks of `size` hold `count` values. It is exact for any count that a file may claim."""
    return -(-count // size)

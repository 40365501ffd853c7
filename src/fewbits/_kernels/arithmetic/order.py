"""The sort order that `searchsorted` uses."""

from fewbits._kernels.arithmetic.vector import Vector


def precedes(boundary: Vector, keys: Vector, right: bool) -> Vector:
    """NaN comes after everything else."""
    if keys.dtype.kind != "f":
        return boundary <= keys if right else boundary < keys
    return (boundary <= keys) | (keys != keys) if right else ~(boundary >= keys) & (boundary == boundary)

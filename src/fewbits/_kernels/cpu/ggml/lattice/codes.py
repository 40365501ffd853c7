"""A value's code: the index of its level, and below that one bit for its flag."""

import numpy as np

from fewbits._formats import Format, Lattice
from fewbits._kernels.arithmetic.vector import Vector, full, where

#: The values that are rounded together: a group or two, whose signs or shift may be bound to each other.
OCTET = 8


def lattice_of(format: Format) -> Lattice:
    assert isinstance(format.element, Lattice)
    return format.element


def code_of(level: Vector, flag: Vector) -> Vector:
    return level << 1 | flag


def level_in(code: Vector) -> Vector:
    return code >> 1


def flag_in(code: Vector) -> Vector:
    return code & 1


def element_of(lattice: Lattice, code: Vector) -> Vector:
    """What a code decodes to under a scale of one."""
    index = level_in(code)
    level = full(code.lanes, lattice.levels[0], np.float32)
    for number in range(1, len(lattice.levels)):
        level = where(index == number, lattice.levels[number], level)
    if lattice.shift:
        return level + shift_of(lattice, flag_in(code))
    return (level.bits | code << 31).view(np.float32)


def shift_of(lattice: Lattice, flag: Vector) -> Vector:
    return where(flag == 0, full(flag.lanes, lattice.shift, np.float32), -lattice.shift)

"""A lattice's grid, as one table of int32 that kernels read.

A group's levels, read as the digits of a number, are its position. The first half of the digits is its prefix, and the
second half its suffix. The table holds, one after another:

- for each entry, its levels, in `LEVEL_BITS` bits each;
- for each position, its entry, or zero if the grid lacks it;
- the number of runs, and the runs. A run has the entries of one prefix: `RUN_HEADER`, and then their suffixes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._formats import Lattice
from fewbits._kernels.arithmetic.vector import LANES, Vector
from fewbits._kernels.cpu.simd import Pointer, gather

LEVEL_BITS = 3
#: A run's suffixes are repeated to fill whole chunks of this many.
CHUNK = 4
#: A run's prefix as a position; the offsets of its two quarters; and how many suffixes follow.
RUN_HEADER = ("position", "first_quarter", "second_quarter", "length")


def quarters(lattice: Lattice) -> int:
    """How many ways there are to choose the levels of a quarter of a group."""
    count: int = len(lattice.levels) ** (lattice.group // 4)
    return count


@cache
def grid_table(lattice: Lattice) -> NDArray[np.int32]:
    levels = _levels_of_entries(lattice)
    places = np.arange(lattice.group)
    packed_levels = (levels << (LEVEL_BITS * places)).sum(axis=1)

    positions = levels @ len(lattice.levels) ** places[::-1]
    entry_at = np.zeros(quarters(lattice) ** 4, np.int32)
    entry_at[positions] = np.arange(len(levels))
    return np.concatenate([packed_levels, entry_at, _runs(positions, quarters(lattice))], dtype=np.int32)


def _levels_of_entries(lattice: Lattice) -> NDArray[np.intp]:
    """[entries, group], as indices into the lattice's levels."""
    # The gguf package is slow to import.
    from gguf import quants

    decoder = getattr(quants, lattice.name.upper())
    decoder.init_grid()
    levels: NDArray[np.intp] = np.searchsorted(decoder.grid_map, decoder.grid[0, 0])
    return levels


def _runs(positions: NDArray[np.intp], quarter_count: int) -> list[int]:
    """Offsets are in items, into arrays that hold a vector for each quarter or suffix."""
    prefixes, suffixes = np.divmod(positions, quarter_count**2)
    runs = []
    for prefix in np.unique(prefixes).tolist():
        own = suffixes[prefixes == prefix]
        offsets = np.resize(own * LANES, len(own) + -len(own) % CHUNK).tolist()
        first, second = divmod(prefix, quarter_count)
        runs.append([prefix * quarter_count**2, first * LANES, second * LANES, len(offsets), *offsets])
    # The processor predicts where a run ends far better if like lengths follow each other.
    runs.sort(key=len)
    return [len(runs), *(number for run in runs for number in run)]


class Grid(NamedTuple):
    """A `grid_table` inside a kernel."""

    lattice: Lattice
    table: Pointer

    @classmethod
    def at(cls, lattice: Lattice, table: Pointer) -> Grid:
        return cls(lattice, table.of(np.int32))

    @property
    def runs(self) -> Pointer:
        return self._entries + quarters(self.lattice) ** 4

    @property
    def _entries(self) -> Pointer:
        return self.table + (1 << self.lattice.entry_bits)

    def entry_at(self, position: Vector) -> Vector:
        return gather(self._entries, position)

    def entry_with(self, levels: Sequence[Vector]) -> Vector:
        position = levels[0]
        for level in levels[1:]:
            position = position * len(self.lattice.levels) + level
        return self.entry_at(position)

    def levels_of(self, entry: Vector) -> list[Vector]:
        packed = gather(self.table, entry)
        mask = (1 << LEVEL_BITS) - 1
        return [(packed >> LEVEL_BITS * place) & mask for place in range(self.lattice.group)]

"""What an imatrix holds: the sums of the squares of each weight's inputs in the original model. They wait on disk."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.kept_files import KeptFiles

_PREFIX = "squares-"


class InputSquares(NamedTuple):
    #: [matrices, columns]. Each expert of a stack is a matrix.
    sums: NDArray[np.float64]
    #: [matrices]: how many inputs each one got.
    counts: NDArray[np.float64]

    @classmethod
    def zeros(cls, matrices: int, columns: int) -> "InputSquares":
        return cls(np.zeros((matrices, columns)), np.zeros(matrices))

    def add(self, matrix: int, inputs: NDArray[np.float32]) -> None:
        """`inputs` is [tokens, columns]."""
        self.add_sums(matrix, np.einsum("ij,ij->j", inputs, inputs), len(inputs))

    def add_sums(self, matrix: int, sums: NDArray[np.float32], count: int) -> None:
        self.sums[matrix] += sums
        self.counts[matrix] += count


def keep_squares(kept: KeptFiles, step: int, squares: Mapping[str, InputSquares]) -> None:
    """Write those of one step through the model, unless an earlier run has."""
    file_name = f"{_PREFIX}{step}"
    if not squares or file_name in kept.names:
        return
    with kept.writing(file_name) as file:
        np.save(file, np.array(list(squares)))
        for sums, counts in squares.values():
            np.save(file, sums)
            np.save(file, counts)


def read_squares(kept: KeptFiles) -> dict[str, InputSquares]:
    squares = {}
    for file_name in kept.names:
        if file_name.startswith(_PREFIX):
            with (kept.folder / file_name).open("rb") as file:
                for name in np.load(file).tolist():
                    sums = np.load(file)
                    counts = np.load(file)
                    squares[name] = InputSquares(sums, counts)
    return squares

"""The imatrix of a ladder that is calibrated, from the squares that calibration summed in the original model."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from fewbits._calibration.input_squares import InputSquares
from fewbits._checkpoints.files.gguf.imatrix import Imatrix
from fewbits._checkpoints.local_paths import LONGEST_NAME, cut_to
from fewbits._targets.model import TargetModel
from fewbits._words import printable

if TYPE_CHECKING:
    from fewbits._targets.gguf.model import GgufModel


def weights_in_imatrix(model: TargetModel) -> list[str]:
    """List the projections, whether or not a rung quantizes them. Like llama-imatrix, it leaves out the head."""
    role = model.target.architecture.role
    matrices = [tensor.name for tensor in model.matrices.tensors if len(tensor.shape) > 1]
    return [name for name in matrices if role(name).is_projection and not name.endswith("bias")]


def imatrix_of(
    squares: Mapping[str, InputSquares], model: "GgufModel", dataset: str, samples: int, seq_len: int
) -> Imatrix | None:
    if model.source.gguf is None:
        squares = _by_gguf_name(squares, model)
    if not squares:
        return None
    entries = {}
    counts = {}
    for name, own in squares.items():
        entries[name] = (own.sums / np.maximum(own.counts, 1)[:, None]).astype(np.float32).ravel()
        counts[name] = own.counts.astype(np.float32)
    return Imatrix("", entries, counts, cut_to(printable(dataset), LONGEST_NAME), samples, seq_len)


def _by_gguf_name(squares: Mapping[str, InputSquares], model: "GgufModel") -> dict[str, InputSquares]:
    """A GGUF stacks the experts, and splits some fused projections. No conversion of ours moves a column."""
    stacks: dict[str, InputSquares] = {}
    for name, own in squares.items():
        for part in model.placements[name].parts:
            *experts, rows, columns = model.conversion.shapes[part.name]
            if part.name not in stacks:
                stacks[part.name] = InputSquares.zeros(math.prod(experts), columns)
            expert = part.first // rows
            stacks[part.name].sums[expert] = own.sums[0]
            stacks[part.name].counts[expert] = own.counts[0]
    return stacks

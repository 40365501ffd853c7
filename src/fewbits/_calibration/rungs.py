"""What a calibration is asked for, and what it gives, in either engine. Nothing here needs torch.

A rung is one quantized model. All rungs go through the model together, so that the original runs only once.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.runtime_rounding import ActivationSchemes
from fewbits._checkpoints.tensor import Encoder, Encoding


class RungToCalibrate(NamedTuple):
    tensors: Checkpoint
    encodings: Mapping[str, Encoding]
    #: Gives the encodings for other largest magnitudes, as folded weights have.
    encode: Encoder
    activations: ActivationSchemes
    #: Keeps its results, and what a later run needs to go on with it.
    folder: Path


class GraphRung(NamedTuple):
    """What llama.cpp's process needs to know of a rung."""

    encodings: dict[str, Encoding]
    results: Path


class Shared(NamedTuple):
    """The work on the original model. It is the same however many rungs an earlier run has finished."""

    folder: Path
    #: Keeps the gradients' moments. A budget's backward pass has taken them already.
    gradients_folder: Path
    #: The weights that any rung quantizes, and whether every rung is coarse.
    names: list[str]
    is_coarse: bool
    #: The weights whose inputs are summed for an imatrix.
    imatrix_names: list[str]

    @property
    def original_folder(self) -> Path:
        """Keeps the original's activations, and the sums of their squares."""
        return self.folder / "original"


class Calibrated(NamedTuple):
    """A rung's tensors with the results over them, and notes on what was left out."""

    tensors: Checkpoint
    notes: list[str]


def is_coarse(encodings: Mapping[str, Encoding]) -> bool:
    """Tell whether products may be in low precision, which adds up to as much noise as rounding to 8 bits does."""
    return any(encoding.scheme.format.element.bits < 8 for encoding in encodings.values())

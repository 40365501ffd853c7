"""NVFP4 where llama.cpp applies no tensor scale.

The block scales must then follow the weights alone. They are E4M3 floats, which lose precision below 2^-6. So large
weights are held as well as with a tensor scale, and the usual small ones are not.
"""

import math

import numpy as np

from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme
from fewbits._ops import measure
from fewbits._ops.options import tensor_scale_for

_MOST_LOST_DECIBELS = 0.1
#: The loss is measured on about this many values, from this many places in the matrix.
_SAMPLE = 1 << 16
_PLACES = 16


def check_needs_no_tensor_scale(matrix: Tensor, architecture: str) -> None:
    if (lost := _decibels_lost(matrix)) > _MOST_LOST_DECIBELS:
        raise ValueError(
            f"nvfp4 would lose {lost:.1f} dB in {matrix.name}: its values need a tensor scale, and llama.cpp is not "
            f"known to apply one to this weight of a {architecture} model. Use iq4_nl, which has the same size."
        )


def _decibels_lost(matrix: Tensor) -> float:
    rows, columns = matrix.shape
    places = min(rows, _PLACES)
    run = max(1, min(rows // places, _SAMPLE // (places * columns)))
    starts = [place * rows // places for place in range(places)]
    sample = np.concatenate([matrix.rows(start, start + run).converted(np.float32) for start in starts])
    largest = float(np.abs(sample).max())
    if not 0 < largest < math.inf:  # The export refuses NaN and infinity in its own words.
        return 0.0
    scheme = Scheme("nvfp4")
    # A power of two changes no rounding but that of scales out of range, so even a small sample shows the loss.
    power_of_two = 2.0 ** math.ceil(math.log2(tensor_scale_for(largest, scheme.format)))
    scaled = measure(sample, scheme, tensor_scale=power_of_two)
    unscaled = measure(sample, scheme, tensor_scale=1.0)
    return 0.0 if unscaled.exact else scaled.sqnr - unscaled.sqnr

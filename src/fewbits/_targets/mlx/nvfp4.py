"""NVFP4 as MLX's layers have it: without a tensor scale.

The block scales of small weights are then subnormal E4M3 numbers, which have few bits or none.
"""

from collections.abc import Mapping

import numpy as np

from fewbits._checkpoints.tensor import Tensor
from fewbits._ops import compare, fake_quantize

_SAMPLED_ROWS = 32
#: That doubles the squared error.
_MOST_DECIBELS = 3.0
_NOTED_DECIBELS = 0.2
#: With a tensor scale, on normally distributed values.
_SQNR_OF_NVFP4 = 21.7


def decibels_lost(matrix: Tensor) -> float:
    """Measure it on some rows from the middle. An embedding's first rows may be untrained."""
    start = max(0, matrix.shape[0] - _SAMPLED_ROWS) // 2
    rows = matrix.rows(start, min(start + _SAMPLED_ROWS, matrix.shape[0])).converted(np.float32)
    # An export refuses NaN and infinity in its own words.
    if not np.isfinite(rows).all():
        return 0.0
    scaled = compare(rows, fake_quantize(rows, "nvfp4:scale=search"))
    unscaled = compare(rows, fake_quantize(rows, "nvfp4:scale=search", tensor_scale=1.0))
    if unscaled.exact:
        return 0.0
    # Values that NVFP4 has rounded before are exact with their own scale, which says nothing of the loss.
    return max(0.0, min(scaled.sqnr, _SQNR_OF_NVFP4) - unscaled.sqnr)


def notes_on(losses: Mapping[str, float]) -> list[str]:
    """`losses` are the `decibels_lost` of the weights in NVFP4. Refuse too large a one."""
    worst = max(losses, key=losses.__getitem__, default=None)
    if worst is None or losses[worst] < _NOTED_DECIBELS:
        return []
    if losses[worst] > _MOST_DECIBELS:
        raise ValueError(
            f"nvfp4 would lose {losses[worst]:.1f} dB in {worst}, whose values are too small for MLX, which has no "
            "tensor scale. Use mlx4 or mxfp4, or give that weight one of them with --tensor-type."
        )
    return [f"MLX has no tensor scale for nvfp4, which costs up to {losses[worst]:.1f} dB, in {worst}."]

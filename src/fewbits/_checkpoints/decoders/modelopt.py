"""Decode ModelOpt's INT4. Its FP8 and NVFP4 are laid out as other quantizers' are."""

from typing import Any

import numpy as np

from fewbits._arrays import FLOATS
from fewbits._checkpoints.decoders.parts import decoded_tensor, mismatch_error
from fewbits._checkpoints.tensor import Tensor


def decoded_int4(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Decode two's complement codes with a float scale for each group. A byte holds two rows, the even one low."""
    rows, groups = scales.shape
    columns = codes.shape[1]
    if scales.dtype not in FLOATS or groups == 0 or columns % groups != 0:
        raise mismatch_error(codes, scales)

    def decode(start: int, stop: int) -> Any:
        packed = codes.rows(start // 2, (stop + 1) // 2).data.view(np.int8)
        # Shifting a signed byte to the right extends its sign.
        even_rows = (packed << 4) >> 4
        odd_rows = packed >> 4
        values = np.stack([even_rows, odd_rows], axis=1).reshape(2 * len(packed), columns)
        values = values[start % 2 :][: stop - start]
        factors = scales.rows(start, stop).converted(np.float32)
        return values * factors.repeat(columns // groups, axis=1)

    return decoded_tensor(name, (rows, columns), decode)

"""The public `searchsorted` and `bucketize`, which find where values belong among sorted boundaries."""

from __future__ import annotations

from typing import Any

from fewbits._arrays import is_compiling, is_tensor
from fewbits._ops.backends.shortcuts import small_searchsorted
from fewbits._ops.eager import searchsorted as eager


def searchsorted(
    sorted_sequence: Any,
    values: Any,
    *,
    side: str | None = None,
    right: bool = False,
    sorter: Any = None,
    out_int32: bool = False,
    out: Any = None,
) -> Any:
    """For each value, how many boundaries are below it, or with `right` not above it. As `torch.searchsorted`.

    NaN comes last, and different dtypes are compared by their exact values.

    Args:
        sorted_sequence: boundaries in rising order along the last axis. One row serves values of any shape; several
            need values with the same leading dimensions.
        values: an array or a number.
        side: "left" or "right", another way to give `right`.
        sorter: the indices that sort each row, if it is not sorted.
        out_int32: return int32 instead of int64.
        out: the array to fill and return.
    """
    if side is not None:
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}")
        if side == "left" and right:
            raise ValueError("side='left' conflicts with right=True")
        right = side == "right"
    if is_compiling() and is_tensor(sorted_sequence):
        from fewbits._ops import custom_ops

        return custom_ops.searchsorted(sorted_sequence, values, right, sorter, out_int32, out)
    right, out_int32 = bool(right), bool(out_int32)
    if out is None and (quick := small_searchsorted(sorted_sequence, values, right, sorter, out_int32)) is not None:
        return quick
    return eager.searchsorted(sorted_sequence, values, right, sorter, out_int32, out)


def bucketize(input: Any, boundaries: Any, *, right: bool = False, out_int32: bool = False, out: Any = None) -> Any:
    """`searchsorted` with the arguments exchanged, for one row of boundaries. As `torch.bucketize`."""
    if getattr(boundaries, "ndim", 1) != 1:
        raise ValueError(f"the boundaries must have one dimension, not shape {tuple(boundaries.shape)}")
    return searchsorted(boundaries, input, right=right, out_int32=out_int32, out=out)

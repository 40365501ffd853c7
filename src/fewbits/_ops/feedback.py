"""GPTQ's inner loop as an op: rounds a panel of a weight's columns, on the device that holds it."""

import torch

from fewbits._formats import Scheme
from fewbits._kernels.arithmetic.feedback import PANEL, ZERO_POINT_SHIFT
from fewbits._kernels.arithmetic.vector import LANES
from fewbits._kernels.cpu.ggml.numbers import SUB_BLOCK_NUMBERS
from fewbits._kernels.jobs import Panel
from fewbits._ops.backends import able_to_run, backend_for

__all__ = ["LANES", "PANEL", "ZERO_POINT_SHIFT", "Panel", "round_panel"]

_DTYPES = (*[torch.float32] * 5, torch.uint8, torch.int32)


def round_panel(panel: Panel, scheme: Scheme, tensor_scale: float, *, is_first: bool) -> None:
    """Round a panel of tensors in place. Scales are kept unless `scheme` searches.

    After the first sweep, a block changes only if that lowers its loss.
    """
    _check(panel, scheme)
    able_to_run(backend_for(*panel), scheme).round_panel(panel, scheme, tensor_scale, is_first)


def _check(panel: Panel, scheme: Scheme) -> None:
    """The kernels take bare addresses, so a wrong tensor would corrupt memory."""
    (columns, rows), block, device = panel.weights.shape, panel.factors.shape[-1], panel.weights.device
    if not 0 < columns <= PANEL or columns % block or rows % LANES:
        raise ValueError(
            f"a panel holds up to {PANEL} columns in whole blocks of {block}, and a multiple of {LANES} rows, "
            f"not {columns} columns and {rows} rows"
        )
    whole, blocks = (columns, rows), columns // block
    if block != (scheme.format.sub_block or block):
        raise ValueError(f"a panel of {scheme} holds blocks of {scheme.format.sub_block} columns, not of {block}")
    scales = (blocks, len(SUB_BLOCK_NUMBERS), rows) if scheme.format._has_records else (blocks, rows)
    shapes = whole, whole, (columns, columns), (blocks, block, block), whole, whole, scales
    for name, tensor, shape, dtype in zip(Panel._fields, panel, shapes, _DTYPES, strict=True):
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device or not tensor.is_contiguous():
            raise ValueError(
                f"a panel's {name} must be contiguous {dtype} of shape {shape} on {device}, not {tensor.dtype} of "
                f"shape {tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
            )

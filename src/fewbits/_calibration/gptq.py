"""The quantized weight that best keeps a layer's output, given its inputs' Hessian H.

The loss of a row's error e is e H e. The first sweep is "GPTQ" (Frantar and others, 2022), a block at a time. Later
sweeps choose each block again with all the others fixed, which can only lower the loss.
"""

from typing import NamedTuple

import numpy as np
import torch

from fewbits._calibration.hessian import HessianCholesky
from fewbits._calibration.row_feedback import RowFeedback
from fewbits._formats import Scheme
from fewbits._kernels.cpu import packed_codes, sub_block_numbers, to_records
from fewbits._ops import Quantized, dequantize, quantize
from fewbits._ops.feedback import LANES, PANEL, ZERO_POINT_SHIFT, Panel, round_panel
from fewbits._ops.quantized import layout_of, matrix_from

#: Values rounded at a time, where rows do not depend on each other.
_CHUNK = 1 << 24


class GptqOptions(NamedTuple):
    scheme: Scheme
    tensor_scale: float | None
    refinements: int
    #: Where rows share their scales, those are chosen beforehand: their codes, as [rows, blocks].
    scales: torch.Tensor | None = None


def rounding_block(scheme: Scheme, columns: int) -> int:
    """The scheme's own block if a panel holds it. Otherwise scales are chosen beforehand, and this divides it."""
    length = scheme.format.sub_block or scheme._by_rows.format._block_in(columns)
    if length <= PANEL and scheme._by_rows == scheme:
        return length
    return next(size for size in range(32, 0, -1) if not length % size)


def round_weight(
    weight: torch.Tensor, hessian: HessianCholesky, how: GptqOptions, across: RowFeedback | None = None
) -> Quantized:
    """`weight` is [out, in]."""
    (rows, columns), format = weight.shape, how.scheme.format
    layout, words = layout_of((rows, columns), 1, how.scheme), f"u{format.scale_type.bits // 8}"
    codes, scales = np.empty(layout.codes_shape, np.uint8), np.empty(layout.scales_shape, np.int32)
    column_places, block_places = hessian.order.argsort(), hessian.block_order.argsort()
    blocks_in_scale = format._block_in(columns) // hessian.block
    for number, group in enumerate(
        across.groups if across else torch.arange(rows).split(max(LANES, _CHUNK // columns))
    ):
        targets = weight[group]
        moved = targets if across is None else targets + across.feedback(number)
        found_codes, found_scales, errors = _round_rows(
            moved, hessian, how if how.scales is None else how._replace(scales=how.scales[group])
        )
        places = group.cpu().numpy()
        unpacked = found_codes[column_places].T.contiguous().cpu().numpy()
        by_row = found_scales[block_places].movedim(-1, 0).cpu().numpy()
        if format._is_ggml:
            codes[places] = to_records(format, unpacked, by_row)
        else:
            codes[places] = packed_codes(unpacked, format.element.bits)
            scales[places] = by_row[:, ::blocks_in_scale]
        if across is not None:
            across.record(number, (targets - moved).add_(errors[column_places].T))
    parts = [codes, scales.astype(words).view(layout.scales_dtype)]
    parts += [(scales >> ZERO_POINT_SHIFT).astype(np.uint8)] if format.has_zero_points else []
    return matrix_from(parts, (rows, columns), how.scheme, how.tensor_scale)


def round_transposed(stored: torch.Tensor, hessian: HessianCholesky, how: GptqOptions) -> Quantized:
    """For a weight that is stored [in, out]. Each input's row has its own blocks, so it is rounded in one step."""
    scheme, feedback = Scheme(how.scheme.format, scale="search"), hessian.sweep(0).feedback
    errors, rounded = torch.zeros_like(stored), {}
    for place, row in enumerate(hessian.order.tolist()):
        target = stored[row : row + 1] + feedback[place : place + 1, :place] @ errors[:place]
        rounded[row] = quantize(target.cpu().numpy(), scheme, tensor_scale=how.tensor_scale)
        errors[place] = stored[row] - torch.tensor(dequantize(rounded[row])[0])
    parts = [np.concatenate(part) for part in zip(*(rounded[row]._parts for row in sorted(rounded)), strict=True)]
    return matrix_from(parts, stored.shape, how.scheme, how.tensor_scale)


def _round_rows(weight: torch.Tensor, hessian: HessianCholesky, how: GptqOptions) -> list[torch.Tensor]:
    """Codes, scale codes and errors, with a row for each column or block, in the Hessian's order."""
    (rows, columns), block, format = weight.shape, hessian.block, how.scheme.format
    padded = -rows % LANES + rows
    chooses_scales = how.scales is None and (format._is_ggml or format._block_in(columns) == block)
    weights, errors = torch.zeros(columns, padded), torch.zeros(columns, padded)
    weights[:, :rows] = weight.index_select(1, hessian.order).T
    codes = torch.zeros(columns, padded, dtype=torch.uint8)
    scales = torch.nn.functional.pad(_first_scales(weight, hessian, how), (0, padded - rows)).contiguous()

    step, scheme = PANEL // block * block, Scheme(format, scale="search" if chooses_scales else None)
    for sweep in range(1 + how.refinements):
        feedback, factors = hessian.sweep(sweep)
        for start in range(0, columns, step):
            part, blocks = slice(start, start + step), slice(start // block, (start + step) // block)
            known = columns if sweep else start
            targets = torch.addmm(weights[part], feedback[part, :known], errors[:known])
            own = feedback[part, part].contiguous()
            panel = Panel(weights[part], targets, own, factors[blocks], errors[part], codes[part], scales[blocks])
            round_panel(panel, scheme, how.tensor_scale or 1.0, is_first=not sweep)
    return [each[..., :rows] for each in (codes, scales, errors)]


def _first_scales(weight: torch.Tensor, hessian: HessianCholesky, how: GptqOptions) -> torch.Tensor:
    """A `Panel`'s scales for all columns. What several of its blocks share is chosen here, and stays."""
    (rows, columns), format = weight.shape, how.scheme.format
    blocks_in_scale, searching = format._block_in(columns) // hessian.block, Scheme(format, scale="search")
    if how.scales is not None:
        return how.scales.T[hessian.block_order // blocks_in_scale]
    if blocks_in_scale == 1 and not format._is_ggml:
        return torch.zeros(columns // hessian.block, rows, dtype=torch.int32)
    chosen = quantize(weight, searching, importance=hessian.importance, tensor_scale=how.tensor_scale)
    if format._is_ggml:
        return torch.tensor(sub_block_numbers(format, chosen.codes.cpu().numpy())).movedim(0, -1)[hessian.block_order]
    words = chosen.scales.view(getattr(torch, f"int{format.scale_type.bits}")).long() % (1 << format.scale_type.bits)
    if format.has_zero_points:
        words |= chosen.zero_points.long() << ZERO_POINT_SHIFT
    return torch.as_tensor(words.T[hessian.block_order // blocks_in_scale], dtype=torch.int32)

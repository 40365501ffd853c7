"""Finding the quantized weight that best keeps a layer's output, given its inputs' Hessian H.

The loss of a row's error e is e H e. The first sweep is "GPTQ" (Frantar and others, 2022), a block at a time. Later
sweeps choose each block again with all the others fixed, which can only lower the loss.
"""

from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from fewbits._calibration.hessian import Blocking, HessianCholesky
from fewbits._calibration.row_feedback import RowFeedback
from fewbits._formats import Scheme
from fewbits._kernels.cpu import packed_codes, sub_block_numbers, to_records
from fewbits._ops import Quantized, dequantize, quantize
from fewbits._ops.feedback import LANES, PANEL, ZERO_POINT_SHIFT, Panel, round_panel
from fewbits._ops.products import add_product, product
from fewbits._ops.quantized import layout_of, matrix_from

#: Values rounded at a time, where rows do not depend on each other.
_CHUNK = 1 << 24
#: Panels whose feedback from all other columns is one product.
_PANELS_IN_STRETCH = 4
#: A longer block keeps the scale of its first sweep. The others have adapted to it, and a new one seldom wins.
_LONGEST_SEARCHED_AGAIN = 32


class GptqOptions(NamedTuple):
    scheme: Scheme
    tensor_scale: float | None
    #: Sweeps after the first.
    refinements: int
    #: Where rows share their scales, those are chosen beforehand: their codes, as [rows, blocks].
    scales: torch.Tensor | None = None

    def for_rows(self, rows: torch.Tensor) -> "GptqOptions":
        if self.scales is None:
            return self
        return self._replace(scales=self.scales[rows])


class _RoundedRows(NamedTuple):
    """Each tensor has the columns or blocks on its first axis, in the Hessian's order, and the rows on its last."""

    codes: torch.Tensor
    scales: torch.Tensor
    errors: torch.Tensor


def blocking_for(scheme: Scheme, columns: int) -> Blocking:
    """Return which columns are rounded together.

    That is the scheme's own block if a panel holds it. Otherwise scales are chosen beforehand, and this divides it.
    """
    length = scheme.format.sub_block or scheme._by_rows.format._block_in(columns)
    if length <= PANEL and scheme._by_rows == scheme:
        return Blocking(length, keeps_order=scheme.format._is_lattice)
    return Blocking(next(size for size in range(32, 0, -1) if length % size == 0))


def round_weight(
    weight: torch.Tensor, hessian: HessianCholesky, options: GptqOptions, row_feedback: RowFeedback | None = None
) -> Quantized:
    """Quantize a weight of [out, in]."""
    rows, columns = weight.shape
    format = options.scheme.format
    layout = layout_of((rows, columns), 1, options.scheme)
    codes = np.empty(layout.codes_shape, np.uint8)
    scales = np.empty(layout.scales_shape, np.int32)
    column_places = hessian.order.argsort()
    block_places = hessian.block_order.argsort()
    blocks_in_scale = format._block_in(columns) // hessian.block

    rows_in_chunk = max(LANES, _CHUNK // columns)
    groups = torch.arange(rows).split(rows_in_chunk) if row_feedback is None else row_feedback.groups
    for number, group in enumerate(groups):
        original = weight[group]
        target = original if row_feedback is None else original + row_feedback.feedback(number)
        rounded = _round_rows(target, hessian, options.for_rows(group))

        group_rows = group.cpu().numpy()
        group_codes = rounded.codes[column_places].T.contiguous().cpu().numpy()
        group_scales = rounded.scales[block_places].movedim(-1, 0).cpu().numpy()
        if format._has_records:
            codes[group_rows] = to_records(format, group_codes, group_scales)
        else:
            codes[group_rows] = packed_codes(group_codes, format.element.bits)
            scales[group_rows] = group_scales[:, ::blocks_in_scale]
        if row_feedback is not None:
            row_feedback.record(number, (original - target).add_(rounded.errors[column_places].T))

    scale_words = scales.astype(f"u{format.scale_type.bits // 8}")
    parts = [codes, scale_words.view(layout.scales_dtype)]
    if format.has_zero_points:
        parts.append((scales >> ZERO_POINT_SHIFT).astype(np.uint8))
    return matrix_from(parts, (rows, columns), options.scheme, options.tensor_scale)


def round_transposed(stored: torch.Tensor, hessian: HessianCholesky, options: GptqOptions) -> Quantized:
    """Quantize a weight that is stored [in, out], from tensors on the CPU.

    Each input's row has its own blocks, so it takes one step.
    """
    scheme = Scheme(options.scheme.format, scale="search")
    feedback = hessian.sweep(0).feedback
    errors = torch.zeros_like(stored)
    rounded = {}
    for place, row in enumerate(hessian.order.tolist()):
        target = stored[row : row + 1] + feedback[place : place + 1, :place] @ errors[:place]
        rounded[row] = quantize(target.numpy(), scheme, tensor_scale=options.tensor_scale)
        errors[place] = stored[row] - torch.tensor(dequantize(rounded[row])[0])
    parts_by_row = [rounded[row]._parts for row in sorted(rounded)]
    parts = [np.concatenate(part) for part in zip(*parts_by_row, strict=True)]
    return matrix_from(parts, stored.shape, options.scheme, options.tensor_scale)


def _round_rows(weight: torch.Tensor, hessian: HessianCholesky, options: GptqOptions) -> _RoundedRows:
    rows, columns = weight.shape
    block = hessian.block
    format = options.scheme.format
    searches_scales = options.scales is None and (format._has_records or format._block_in(columns) == block)

    # The kernel rounds many rows side by side, so they lie along the last axis and fill whole vectors.
    padding = -rows % LANES
    weights = torch.zeros(columns, rows + padding)
    weights[:, :rows] = weight.index_select(1, hessian.order).T
    errors = torch.zeros(columns, rows + padding)
    codes = torch.zeros(columns, rows + padding, dtype=torch.uint8)
    scales = torch.nn.functional.pad(_first_scales(weight, hessian, options), (0, padding)).contiguous()

    panel_width = PANEL // block * block

    def round_stretch(stretch: slice, targets: torch.Tensor, sweep: int) -> None:
        """`targets` already have the feedback from outside the stretch."""
        feedback, factors = hessian.sweep(sweep)
        searches = searches_scales and (sweep == 0 or block <= _LONGEST_SEARCHED_AGAIN)
        scheme = Scheme(format, scale="search" if searches else None)
        for start, own in zip(count(stretch.start, panel_width), targets.split(panel_width)):
            span = slice(start, start + panel_width)
            blocks = slice(span.start // block, span.stop // block)
            # In the first sweep, only the columns before the panel have an error yet.
            known = slice(stretch.start, start) if sweep == 0 else stretch
            add_product(own, feedback[span, known], errors[known])
            within = feedback[span, span].contiguous()
            panel = Panel(weights[span], own, within, factors[blocks], errors[span], codes[span], scales[blocks])
            round_panel(panel, scheme, options.tensor_scale or 1.0, is_first=sweep == 0)

    # Later sweeps go to and fro. What lies ahead of a stretch is then as the last sweep saw it, and so is its feedback.
    stretch_width = _PANELS_IN_STRETCH * panel_width
    starts = range(0, columns, stretch_width)
    from_ahead: dict[int, torch.Tensor] = {}
    for sweep in range(1 + options.refinements):
        feedback = hessian.sweep(sweep).feedback
        goes_back = sweep > 0 and sweep % 2 == 0
        for start in reversed(starts) if goes_back else starts:
            stretch = slice(start, start + stretch_width)
            before = slice(0, start)
            after = slice(stretch.stop, None)
            behind = after if goes_back else before
            from_behind = product(feedback[stretch, behind], errors[behind])
            targets = weights[stretch] + from_behind
            if sweep == 1:
                add_product(targets, feedback[stretch, after], errors[after])
            elif sweep > 1:
                targets += from_ahead.pop(start)
            if 0 < sweep < options.refinements:
                from_ahead[start] = from_behind
            round_stretch(stretch, targets, sweep)
    return _RoundedRows(codes[..., :rows], scales[..., :rows], errors[..., :rows])


def _first_scales(weight: torch.Tensor, hessian: HessianCholesky, options: GptqOptions) -> torch.Tensor:
    """Return a `Panel`'s scales for all columns. A scale that several blocks share is chosen here, and stays."""
    rows, columns = weight.shape
    format = options.scheme.format
    blocks_in_scale = format._block_in(columns) // hessian.block
    if options.scales is not None:
        return options.scales.T[hessian.block_order // blocks_in_scale]
    if blocks_in_scale == 1 and not format._has_records:
        return torch.zeros(columns // hessian.block, rows, dtype=torch.int32)

    searching = Scheme(format, scale="search")
    chosen = quantize(weight, searching, importance=hessian.importance, tensor_scale=options.tensor_scale)
    if format._has_records:
        numbers = torch.tensor(sub_block_numbers(format, chosen.codes.numpy()))
        return numbers.movedim(0, -1)[hessian.block_order]
    bits = format.scale_type.bits
    words = chosen.scales.view(getattr(torch, f"int{bits}")).long() % (1 << bits)
    if format.has_zero_points:
        words |= chosen.zero_points.long() << ZERO_POINT_SHIFT
    return torch.as_tensor(words.T[hessian.block_order // blocks_in_scale], dtype=torch.int32)

"""Rounding a tile of blocks, and adding its errors to a tally."""

from collections.abc import Callable

from fewbits._kernels.arithmetic.control import Variable, counting
from fewbits._kernels.arithmetic.elements import rounded, unsigned_if_symmetric
from fewbits._kernels.arithmetic.floats import widened
from fewbits._kernels.arithmetic.recipe import Rules, Variant
from fewbits._kernels.arithmetic.vector import LANES, Operand, Vector
from fewbits._kernels.cpu.floats import advance, load_floats, prefetch_floats
from fewbits._kernels.cpu.scales import Tile, scale_of
from fewbits._kernels.cpu.simd import Pointer, inlined, load, processor, scratch, store
from fewbits._kernels.cpu.tally import (
    Tally,
    add_errors,
    add_known_errors,
    add_range,
    empty_tally,
    merged,
    with_reference_sums,
)


@inlined
def tally_for(rules: Rules) -> Tally:
    # A multiply-add takes four cycles. In a loop that does little else, one register for a sum would set the pace.
    return empty_tally(rules.variant.dtype, registers_per_sum=2 if _goes_in_stages(rules) else 1)


@inlined
def add_tile(tally: Tally, rules: Rules, source: Pointer, tile: Tile, first: Vector, blocks: Vector) -> Tally:
    """Count `blocks` blocks, from block `first` on."""
    if _goes_in_stages(rules):
        return merged(tally, _tally_in_stages(rules, source, tile, first, blocks))

    def add_block(tally: Tally, block: Vector) -> Tally:
        scale = scale_of(tile, block)

        def add_vector(tally: Tally, offset: Vector) -> Tally:
            index = (first + block) * rules.span + offset
            prefetch_floats(rules.variant.dtype, source, index)
            values = load_floats(rules.variant.dtype, source, index)
            elements = rounded(rules, values, scale, index)
            tally = _add_range(tally, rules, values, elements)
            return add_errors(tally, unsigned_if_symmetric(rules, values), elements, scale.value)

        return _repeated(add_vector, tally, rules.span, LANES)

    return _repeated(add_block, tally, blocks)


def _goes_in_stages(rules: Rules) -> bool:
    """With 16 registers, rounding and the sums do not fit at once. So each goes over the tile in a loop of its own."""
    return bool(rules.variant.span) and processor().register_bytes < 64 and not processor().is_arm


def _errors_fit_float32(variant: Variant) -> bool:
    """Under a power-of-two scale, the nearest element has no bits below the value's last: subtracting is exact."""
    is_nearest_on_grid = variant.rounding != "stochastic" and variant.codebook is None
    return is_nearest_on_grid and variant.scales_are_powers and variant.dtype != "float64"


def _tally_in_stages(rules: Rules, source: Pointer, tile: Tile, first: Vector, blocks: Vector) -> Tally:
    dtype, span = rules.variant.dtype, rules.variant.span
    start = advance(dtype, source, first * span)
    # The first stage leaves elements and values here, or else decoded values and errors, which are quicker to sum.
    holds_errors = _errors_fit_float32(rules.variant)
    held_after = scratch(widened(dtype), LANES * span)
    held_beside = scratch(widened(dtype), LANES * span)

    def places_in(block: Vector, step: int = LANES) -> list[Vector]:
        return [block * span + offset for offset in range(0, span, step)]

    with counting(0, blocks) as block:
        scale = scale_of(tile, block)
        for place in places_in(block):
            values = load_floats(dtype, start, place)
            after = rounded(rules, values, scale, first * span + place).astype(values.dtype)
            beside = unsigned_if_symmetric(rules, values)
            if holds_errors:
                after = after * scale.value
                beside = beside - after
            store(held_after, place, after)
            store(held_beside, place, beside)

    def add_extremes(tally: Tally, block: Vector) -> Tally:
        for place in places_in(block):
            tally = _add_range(tally, rules, load_floats(dtype, start, place), load(held_after, place, LANES))
        return tally

    def add_sums(tally: Tally, block: Vector) -> Tally:
        # This is the slowest stage, so memory has the most time to fetch during it.
        for place in places_in(block):
            prefetch_floats(dtype, start, place)
        lanes = tally.products.lanes
        for place in places_in(block, lanes):
            after = load(held_after, place, lanes)
            beside = load(held_beside, place, lanes)
            if holds_errors:
                tally = add_known_errors(tally, after, beside)
            else:
                tally = add_errors(tally, beside, after, scale_of(tile, block).value)
        return tally

    tally = _repeated(add_extremes, tally_for(rules), blocks)
    tally = _repeated(add_sums, tally, blocks)
    return with_reference_sums(tally) if holds_errors else tally


def _add_range(tally: Tally, rules: Rules, values: Vector, elements: Vector) -> Tally:
    # Where no element is zero, nothing becomes zero.
    return add_range(tally, values, elements if rules.variant.holds_zero else values)


def _repeated(add: Callable[[Tally, Vector], Tally], tally: Tally, stop: Operand, step: int = 1) -> Tally:
    """`tally = add(tally, index)` for each index in `range(0, stop, step)`, as a loop at run time."""
    figures = [Variable(figure) for figure in tally]
    with counting(0, stop, step) as index:
        added = add(Tally(*(figure.value for figure in figures)), index)
        for figure, value in zip(figures, added, strict=True):
            figure.value = value
    return Tally(*(figure.value for figure in figures))

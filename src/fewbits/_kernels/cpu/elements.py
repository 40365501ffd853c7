"""Loading, quantizing, packing and unpacking one vector of elements."""

import numpy as np

from fewbits._kernels.arithmetic.elements import decoded_codes, encoded, round_trip
from fewbits._kernels.arithmetic.recipe import Rules
from fewbits._kernels.arithmetic.scales import NAN_CODES, Scale
from fewbits._kernels.arithmetic.vector import LANES, Vector, constant, where
from fewbits._kernels.cpu.floats import load_floats, prefetch_floats, store_floats
from fewbits._kernels.cpu.simd import Pointer, inlined, load, store
from fewbits._kernels.cpu.thresholds import codes_by_thresholds, has_thresholds


@inlined
def encode_elements(
    rules: Rules,
    source: Pointer,
    index: Vector,
    scale: Scale,
    scale_code: Vector,
    thresholds: Pointer,
    codes: Pointer,
    offset: Vector,
) -> None:
    """Quantize the values at `index`, and write them as elements `offset` onward of the block at `codes`."""
    values = _next_values(rules, source, index)
    bits = rules.variant.element_bits
    if has_thresholds(rules.variant):
        code = codes_by_thresholds(values, thresholds, scale_code).astype(np.uint8)
        is_finite = scale_code != NAN_CODES["e4m3"]
    else:
        code = encoded(rules, values, scale, index)
        is_finite = scale.value == scale.value
    store(codes, (offset >> 3) * bits, where(is_finite, _pack(code, bits), 0))


@inlined
def fake_quantize_elements(rules: Rules, source: Pointer, index: Vector, scale: Scale, destination: Pointer) -> None:
    decoded = round_trip(rules, _next_values(rules, source, index), scale, index, rules.variant.dtype)
    store_floats(rules.variant.dtype, destination, index, decoded)


@inlined
def decode_elements(
    rules: Rules, codes: Pointer, offset: Vector, scale: Scale, destination: Pointer, index: Vector
) -> None:
    variant, bits = rules.variant, rules.variant.element_bits
    decoded = decoded_codes(rules, _unpack(codes + (offset >> 3) * bits, bits), scale)
    prefetch_floats(variant.dtype, destination, index)
    store_floats(variant.dtype, destination, index, decoded)


def _next_values(rules: Rules, source: Pointer, index: Vector) -> Vector:
    # These values are in the cache since their scale was chosen, so memory is idle: let it fetch the next ones.
    prefetch_floats(rules.variant.dtype, source, index)
    return load_floats(rules.variant.dtype, source, index)


def _pack(codes: Vector, bits: int) -> Vector:
    """Pack codes from a byte each to `bits` each, low bits first."""
    if bits == 8:
        return codes
    pairs = codes.view(np.uint16)
    if bits == 4:
        return (pairs | (pairs >> 4)).astype(np.uint8)
    fours = ((pairs & 0x3F) | ((pairs >> 8) << 6)).view(np.uint32)
    return ((fours & 0xFFF) | ((fours >> 16) << 12)).view(np.uint8)[[byte for byte in range(16) if byte % 4 != 3]]


def _unpack(codes: Pointer, bits: int) -> Vector:
    """int32 lanes with a code in the top bits of each, and garbage below."""
    packed = load(codes, 0, LANES * bits // 8)
    if bits == 8:
        return packed.astype(np.int32) << 24
    if bits == 6:
        packed = packed[[min(3 * word + byte, 11) for word in range(4) for byte in range(4)]]
    words = packed.view(np.int32)
    per_word = LANES // words.lanes
    shifts = constant([32 - bits * (lane % per_word + 1) for lane in range(LANES)], np.int32)
    return words[[lane // per_word for lane in range(LANES)]] << shifts

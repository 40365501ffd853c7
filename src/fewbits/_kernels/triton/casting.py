"""The Triton kernel of `cast`."""

from typing import Any

import numpy as np
import torch

from fewbits._formats import FloatType
from fewbits._kernels.arithmetic.control import Variable
from fewbits._kernels.arithmetic.floats import from_bits, narrowed, saturate_finite
from fewbits._kernels.arithmetic.narrowing import Findings, Limits, Narrowing, limits_of, narrow_codes, narrowing_for
from fewbits._kernels.arithmetic.streams import Stream
from fewbits._kernels.arithmetic.vector import Vector, full
from fewbits._kernels.triton.launching import Kernel, Word, programs_for, tile_size
from fewbits._kernels.triton.philox import words_from
from fewbits._kernels.triton.tiles import Buffer, flat_tile, indices, program, reduced, weak

_TILE = 2048


def cast(values: Any, dtype: str, to: FloatType, overflow: str, rounding: str, seed: int, out: Any) -> Findings:
    """Both tensors are dense. Reading the findings makes the host wait, so only `overflow="raise"` collects them."""
    found, size = values.new_zeros((), dtype=torch.int64) if overflow == "raise" else None, tile_size(_TILE)
    variant = narrowing_for(dtype, to, overflow, rounding), to, overflow == "inf", size
    _cast(variant, programs_for(values.numel(), size), values, values.numel(), Word(seed), out, found)
    return Findings.from_bits(0 if found is None else int(found))


@Kernel
def _cast(
    variant: tuple[Narrowing, FloatType, bool, int],
    source: Buffer,
    count: Vector,
    seed: Vector,
    out: Buffer,
    findings: Any,
) -> None:
    narrowing, to, overflows, size = variant
    index, exists = flat_tile(size, count)
    values = from_bits(narrowing.dtype, source.load(index, exists).bits)
    if narrowing.rounding == "plain":
        out.store(index, narrowed(to.name, saturate_finite(to.name, values)), exists)
        return
    limits = Limits(*(full(1, number, np.float64) for number in limits_of(to, overflows).tolist()))
    words, found = words_from(seed, Stream.CAST, indices(size // 4) * 4 + program() * size), Variable(weak(index * 0))
    out.store(index, narrow_codes(narrowing, limits, values, words, found).astype(f"u{out.dtype.itemsize}"), exists)
    if findings is not None:
        for bit in range(len(Findings._fields)):
            findings.combine("or", 0, reduced("max", found.value & 1 << bit))

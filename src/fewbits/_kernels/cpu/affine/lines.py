"""A block's scale and bias: the plain rule for them, and how they are stored."""

import numpy as np

from fewbits._formats import Format
from fewbits._kernels.arithmetic.floats import from_bits, narrowed, round_down, saturate
from fewbits._kernels.arithmetic.vector import LANES, Vector, full, where
from fewbits._kernels.cpu.ggml.levels import Line


def covering_line(format: Format, lowest: Vector, highest: Vector) -> Line:
    """Return the line of `scale=minmax`. The bias is rounded down and the scale up, so that no value is clipped."""
    stored_as = format.scale_type.name
    bias = round_down(stored_as, lowest.astype(np.float64))
    step = (highest.astype(np.float64) - bias) / format.element.max
    scale = where(step > 0, -round_down(stored_as, -step), 0.0)
    return Line(scale.astype(np.float32), bias.astype(np.float32))


def words_of(format: Format, line: Line) -> Vector:
    """Return the uint32s that end the records: the scale's bits, and above them the bias's."""
    stored_as = format.scale_type.name
    scale, bias = (narrowed(stored_as, saturate(stored_as, part)).astype(np.uint32) for part in line)
    return scale | (bias << 16)


def line_in(format: Format, words: Vector) -> Line:
    """Undo `words_of`."""
    halves = words.astype(np.uint16), (words >> 16).astype(np.uint16)
    return Line(*(from_bits(format.scale_type.name, half) for half in halves))


def shrinking_for(line: Line) -> Vector:
    """Return a factor that keeps the distance from the bias to any level within float32."""
    return where(abs(line.scale) > 2.0**118, full(LANES, 0.25, np.float32), 1.0)

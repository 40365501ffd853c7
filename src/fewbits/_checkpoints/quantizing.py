"""Views of tensors as they are once quantized, or narrowed."""

from collections.abc import Callable, Mapping
from functools import cache

import numpy as np

from fewbits._arrays import Array, as_floats_or_widened
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.guessed_importance import guessed_importance
from fewbits._checkpoints.tensor import Encoding, Tensor, tensor_by_rows
from fewbits._formats import FloatType
from fewbits._ops import Quantized, dequantize
from fewbits._ops.backends import CPU
from fewbits._ops.slabs import Importance, quantize_slab


def quantized(tensor: Tensor, encoding: Encoding | None) -> Tensor:
    """Return the matrix, quantized a slab at a time as it is read. One that calibration has quantized is kept."""
    if encoding is None or tensor.encoding is not None:
        return tensor

    @cache
    def importance() -> Importance | None:
        if not encoding.guesses_importance:
            return encoding.importance
        held = tensor.held()
        return guessed_importance(tensor.shape[0], lambda start, stop: held.rows(start, stop).widened())

    def read_codes(start: int, stop: int) -> Quantized:
        run = encoding.rows_together
        first = start - start % run
        rows = tensor.rows(first, min(stop + -stop % run, tensor.shape[0]))
        if encoding.exponent:
            rows = Array(np.ldexp(rows.widened(), -encoding.exponent), "float64")
        scheme, tensor_scale, _, seed, device, _, largest, _ = encoding
        result = quantize_slab(rows, first, scheme, tensor_scale, seed, device, importance(), largest)
        return result._rows(start - first, stop - first)

    view = tensor_of_codes(tensor.name, tensor.shape, encoding, read_codes)
    return view if tensor.can_be_cut else view._replace(read_rows=None)


def converted(checkpoint: Checkpoint, dtypes: Mapping[str, FloatType]) -> Checkpoint:
    """Round the named tensors to other floats. Reading one that overflows is an error."""
    return checkpoint.view(_converted, dict(dtypes)) if dtypes else checkpoint


def _converted(checkpoint: Checkpoint, dtypes: Mapping[str, FloatType]) -> list[Tensor]:
    def narrowed(tensor: Tensor, to: FloatType) -> Tensor:
        def read_rows(start: int, stop: int) -> Array:
            data, dtype, _ = as_floats_or_widened(tensor.rows(start, stop))
            words = CPU.empty(data.shape, to.name)
            if CPU.cast(data, dtype, to, "raise", "half_even", 0, words.view(f"i{words.itemsize}")).overflow:
                raise ValueError(f"{tensor.name} overflows {to.name}, whose largest value is {to.max:g}; use bf16")
            return Array(words, to.name)

        view = tensor_by_rows(tensor.name, tensor.shape, to.name, read_rows)
        return view if tensor.can_be_cut else view._replace(read_rows=None)

    return [narrowed(t, dtypes[t.name]) if t.name in dtypes else t for t in checkpoint.tensors]


def tensor_of_codes(
    name: str, shape: tuple[int, ...], encoding: Encoding, read_codes: Callable[[int, int], Quantized]
) -> Tensor:
    def decode(start: int, stop: int) -> Array:
        values = dequantize(read_codes(start, stop), dtype="float32")
        return Array(np.ldexp(values, encoding.exponent) if encoding.exponent else values, "float32")

    return Tensor(
        name, shape, "float32", lambda: decode(0, shape[0]), read_rows=decode, encoding=encoding, read_codes=read_codes
    )

"""The `Quantized` class, and the shapes and sizes of its parts. Stored pickles name this module."""

import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Viewer, as_array, caller_dtype, float_name, for_caller, is_tensor, new_tuple, outline
from fewbits._formats import TILE, TILED, Scheme, as_scheme
from fewbits._kernels.jobs import Packed
from fewbits._ops.backends import CPU, Backend, backend_for, common_device, forces_triton
from fewbits._ops.options import checked_axis, checked_tensor_scale


class PackedLayout(NamedTuple):
    """The shapes and dtypes of a quantized array's codes, scales and zero points."""

    codes_shape: tuple[int, ...]
    scales_shape: tuple[int, ...]
    scales_dtype: str
    block_bytes: int
    has_zero_points: bool

    def empty(self, backend: Backend = CPU) -> list[Any]:
        """Allocate the codes, the scales and, if there are any, the zero points."""
        parts = [backend.empty(self.codes_shape, "uint8"), backend.empty(self.scales_shape, self.scales_dtype)]
        if self.has_zero_points:
            parts.append(backend.empty(self.scales_shape, "uint8"))
        if 0 in self.codes_shape:  # No kernel writes an empty tensor's one scale.
            for part in parts:
                backend.zero(part)
        return parts

    def described(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return each part's shape and dtype, by name."""
        parts = {"codes": (self.codes_shape, "uint8"), "scales": (self.scales_shape, self.scales_dtype)}
        return parts | {"zero_points": (self.scales_shape, "uint8")} if self.has_zero_points else parts

    def packed(self, parts: list[Any]) -> Packed:
        zero_points = parts[2].ravel() if self.has_zero_points else None
        return new_tuple(Packed, (parts[0].reshape(-1, self.block_bytes), parts[1].ravel(), zero_points))


@lru_cache(maxsize=1024)
def layout_of(shape: tuple[int, ...], axis: int, scheme: Scheme) -> PackedLayout:
    format, rows, length = scheme.format, shape[:axis] + shape[axis + 1 :], shape[axis] if shape else 1
    block = format._block_in(length)
    blocks, block_bytes = -(-length // block), block * format.element.bits // 8
    if format._has_records:  # The codes are whole records, which hold their scales.
        block_bytes = round(format.bits * block) // 8
        return PackedLayout((*rows, blocks * block_bytes), (*rows, 0), "float16", block_bytes, False)
    scales_shape = (1,) * (len(rows) + 1) if format.block == "tensor" else (*rows, blocks)
    scales_dtype = "uint8" if format.scale_type.bits == 8 else format.scale_type.name
    return PackedLayout((*rows, blocks * block_bytes), scales_shape, scales_dtype, block_bytes, format.has_zero_points)


def stored_bytes(shape: tuple[int, ...], axis: int, scheme: Scheme) -> int:
    if scheme.format.block == TILED:
        return math.prod(shape) + 4 * math.prod([*shape[:-2], *(-(-length // TILE) for length in shape[-2:])])
    format, layout = scheme.format, layout_of(shape, axis, scheme)
    scales = math.prod(layout.scales_shape) * format._scale_bits // 8
    return math.prod(layout.codes_shape) + scales + 4 * format.has_tensor_scale


class Quantized:
    """Packed codes and their scales, with all that is needed to decode them. docs/formats.md has the layouts.

    `quantize` makes one. The constructor rebuilds one from its parts, and checks that they fit together.
    """

    __slots__ = (
        "__weakref__",
        "_axis",
        "_dtype",
        "_is_torch",
        "_parts",
        "_scheme",
        "_shape",
        "_tensor_scale",
    )

    def __init__(
        self,
        codes: Any,
        scales: Any,
        *,
        shape: Sequence[int],
        scheme: str | Scheme,
        axis: int = -1,
        dtype: Any = "float32",
        zero_points: Any = None,
        tensor_scale: Any = None,
    ) -> None:
        scheme, shape = as_scheme(scheme), tuple(map(operator.index, shape))
        if min(shape, default=0) < 0:
            raise ValueError(f"the shape {shape} has a negative length")
        if (zero_points is not None) != scheme.format.has_zero_points:
            cause = "needs its zero_points" if zero_points is None else "has no zero points, so they must be None"
            raise ValueError(f"{scheme.format.name} {cause}")
        if tensor_scale is not None:
            tensor_scale = checked_tensor_scale(tensor_scale, scheme.format)
        elif scheme.format.has_tensor_scale:
            raise ValueError(f"{scheme.format.name} needs its tensor_scale")
        axis, is_torch = checked_axis(axis, len(shape)), outline(codes, "codes").is_torch
        parts = [codes, scales] if zero_points is None else [codes, scales, zero_points]
        self._fill(parts, tensor_scale or 1.0, shape, axis, float_name(dtype), scheme, is_torch)
        if any(outline(part, "a part").is_torch != is_torch for part in parts):
            raise TypeError("codes and scales must both be NumPy arrays, or both torch tensors")
        common_device(parts)
        self._arrays(layout_of(shape, axis, scheme), outline)

    @property
    def codes(self) -> Any:
        """uint8, with the blocked axis last and each row padded to whole blocks.

        For one of ggml's types these are its blocks as GGUF stores them, scales included. For one of MLX's, each
        block's codes are followed by its scale and its bias.
        """
        return self._part(0)

    @property
    def scales(self) -> Any:
        """One for each block, with the blocked axis last: uint8 bytes for E8M0 and E4M3, otherwise floats.

        For one of ggml's or MLX's types this is empty.
        """
        return self._part(1)

    @property
    def zero_points(self) -> Any:
        """uint8, in the shape of `scales`: the code of zero. Only uint4 and uint8 have them."""
        return self._part(2) if len(self._parts) > 2 else None

    @property
    def tensor_scale(self) -> Any:
        """The float32 scalar that multiplies every block's scale, or None if the format has none."""
        if not self.scheme.format.has_tensor_scale:
            return None
        if not self._is_torch:
            return np.float32(self._tensor_scale)
        is_ready = is_tensor(self._tensor_scale)
        return (
            self._tensor_scale
            if is_ready
            else self.codes.new_full((), self._tensor_scale, dtype=caller_dtype("float32", True))
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """The original array's shape."""
        return self._shape

    @property
    def axis(self) -> int:
        """The axis of the original array that blocks run along, counted from the front."""
        return self._axis

    @property
    def dtype(self) -> Any:
        """The original array's dtype, which `dequantize` returns by default."""
        return caller_dtype(self._dtype, self._is_torch)

    @property
    def scheme(self) -> Scheme:
        return as_scheme(self._scheme)

    @property
    def nbytes(self) -> int:
        """The size of the codes and all the scales."""
        return stored_bytes(self._shape, self._axis, self.scheme)

    def __repr__(self) -> str:
        return f"Quantized({self._scheme}, shape={self._shape}, axis={self._axis}, dtype={self._dtype})"

    def __reduce__(self) -> tuple[Any, ...]:
        tensor_scale = float(self._tensor_scale) if self.scheme.format.has_tensor_scale else None
        described = {"shape": self._shape, "scheme": str(self._scheme), "axis": self._axis, "dtype": self._dtype}
        return _rebuild, (
            self.codes,
            self.scales,
            {**described, "tensor_scale": tensor_scale, "zero_points": self.zero_points},
        )

    def _fill(
        self,
        parts: list[Any],
        tensor_scale: Any,
        shape: tuple[int, ...],
        axis: int,
        dtype: str,
        scheme: Scheme | str,
        is_torch: bool,
    ) -> "Quantized":
        """On a GPU `tensor_scale` is a tensor. Under `torch.compile` it is too, and `scheme` is a string."""
        self._parts, self._tensor_scale, self._shape = parts, tensor_scale, shape
        self._axis, self._dtype, self._scheme, self._is_torch = axis, dtype, scheme, is_torch
        return self

    def _rows(self, start: int, stop: int) -> "Quantized":
        """Of a matrix whose blocks run along its rows."""
        parts, shape = [part[start:stop] for part in self._parts], (stop - start, self._shape[1])
        return Quantized.__new__(Quantized)._fill(
            parts, self._tensor_scale, shape, 1, self._dtype, self._scheme, self._is_torch
        )

    def _taken_apart(self) -> tuple[list[Any], tuple[Any, ...]]:
        """Of one on a device: its tensors, and all else that `_put_together` needs."""
        number = None if is_tensor(self._tensor_scale) else self._tensor_scale
        tensors = self._parts if number is not None else [*self._parts, self._tensor_scale]
        return tensors, (number, self._shape, self._axis, self._dtype, self._scheme)

    @staticmethod
    def _put_together(description: tuple[Any, ...], tensors: list[Any]) -> "Quantized":
        number, shape, axis, dtype, scheme = description
        tensor_scale = tensors.pop() if number is None else number
        return Quantized.__new__(Quantized)._fill(tensors, tensor_scale, shape, axis, dtype, scheme, True)

    def _backend(self, out: Any) -> Backend:
        codes = self._parts[0]
        if self._is_torch and type(codes) is np.ndarray and forces_triton():
            codes = self.codes
        return backend_for(codes, *self._parts[1:], out)

    def _part(self, index: int) -> Any:
        """Parts become tensors only when asked for: wrapping them is a fifth of the time of a small call."""
        part = self._parts[index]
        if self._is_torch and isinstance(part, np.ndarray):
            part = self._parts[index] = for_caller(part, part.dtype.name, True)
        return part

    def _arrays(self, layout: PackedLayout, view: Viewer = as_array) -> list[NDArray[Any]]:
        """Return the parts, checked at each use: kernels trust their sizes, and a tensor can be resized."""
        arrays = [
            self._checked(self._parts[0], "codes", layout.codes_shape, "uint8", view),
            self._checked(self._parts[1], "scales", layout.scales_shape, layout.scales_dtype, view),
        ]
        if layout.has_zero_points:
            arrays.append(self._checked(self._parts[2], "zero_points", layout.scales_shape, "uint8", view))
        return arrays

    def _checked(self, part: Any, name: str, shape: tuple[int, ...], dtype: str, view: Viewer) -> NDArray[Any]:
        array = view(part, name)
        if array.dtype != dtype:
            raise TypeError(f"the {name} of {self._scheme} must have dtype {dtype}, not {array.dtype}")
        if array.data.shape != shape:
            raise ValueError(
                f"the {name} have shape {tuple(array.data.shape)}, but {self._scheme} along axis {self._axis} "
                f"of {self._shape} needs {shape}"
            )
        return array.data


def matrix_from(parts: Sequence[Any], shape: Sequence[int], scheme: Scheme, tensor_scale: float | None) -> Quantized:
    """`parts` are the codes, the scales, and any zero points."""
    codes, scales, zero_points = (*parts, None)[:3]
    return Quantized(codes, scales, shape=shape, scheme=scheme, zero_points=zero_points, tensor_scale=tensor_scale)


def _rebuild(codes: Any, scales: Any, described: dict[str, Any]) -> Quantized:
    """Stored pickles name this function, so it must stay here."""
    return Quantized(codes, scales, **described)

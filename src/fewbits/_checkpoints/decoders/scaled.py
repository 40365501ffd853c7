"""Decode integers or FP8 with a scale for the tensor, each row, each group or each tile.

compressed-tensors stores its weights so, and so do the FP8 releases. Here a *tile* is the shape of the values that
share one scale, and the *grid* is how many tiles lie along each axis.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, as_floats_or_widened, dense
from fewbits._checkpoints.decoders.bit_fields import unpacked
from fewbits._checkpoints.decoders.gptq_awq import check_column_order
from fewbits._checkpoints.decoders.parts import (
    E8M0_DTYPES,
    Parts,
    decoded_from_codes,
    decoded_tensor,
    positive_number,
)
from fewbits._checkpoints.division import ceil_div
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme
from fewbits._ops import Quantized

#: The scale that each E8M0 byte stands for.
_E8M0_VALUES = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
#: The tile of every release whose config does not state one.
_USUAL_TILE = [128, 128]


def decoded_weight(name: str, codes: Tensor, scales: Tensor, parts: Parts, options: dict[str, Any]) -> Tensor:
    """Return (codes - zero points) / global scale * scales. `options` is the quantization_config."""
    shape = codes.shape
    packed_bits = 0  # The width of a code, if several share an int32.
    if codes.dtype == "int32":
        shape = _unpacked_shape(parts)
        packed_bits = _packed_bits(shape, codes.shape, options)

    # The scales may lack the last axes, along which there is then one tile.
    grid = (scales.shape + (1,) * len(shape))[: len(shape)]
    tile = _tile(shape, grid, options)
    if math.prod(grid) != math.prod(scales.shape) or _grid_of(shape, tile) != grid:
        raise ValueError(f"values of shape {shape} do not go with scales of shape {scales.shape}")
    zero_points = parts.get("weight_zero_point")
    if zero_points is not None:
        _check_zero_points(zero_points, grid, packed_bits)
    order = _column_order(parts, shape[-1], grid[-1])
    global_scale = 1.0
    if "weight_global_scale" in parts:
        global_scale = positive_number(parts["weight_global_scale"])

    is_plain_matrix = len(shape) == 2 and 0 not in shape and order is None and global_scale == 1
    if is_plain_matrix and (scheme := _own_scheme(codes, scales, zero_points, packed_bits, shape[1], tile[1])):
        return _decoded_by_kernel(name, shape, scheme, codes, scales.reshaped(*grid), zero_points, tile[0])

    def spread(table: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
        """Repeat each scale or zero point over the values that share it, for these rows."""
        table = table.reshape(grid)[np.arange(start, stop) // tile[0]]
        for axis in range(1, len(shape)):
            if grid[axis] <= 1:
                continue
            if order is not None and axis == len(shape) - 1:
                groups = order.read().data
            else:
                groups = np.arange(shape[axis]) // tile[axis]
            table = table.take(groups, axis)
        return table

    def decode(start: int, stop: int) -> Any:
        values = _as_numbers(codes.rows(start, stop), packed_bits, shape[-1]).astype(np.float32)
        if zero_points is not None:
            zeros = _read_zero_points(zero_points, packed_bits, grid[0])
            values -= spread(zeros, start, stop).astype(np.float32)
        if global_scale != 1:
            values /= np.float32(global_scale)
        stored = scales.read()
        if stored.dtype in E8M0_DTYPES:
            values *= _E8M0_VALUES[spread(stored.data.view(np.uint8), start, stop)]
        else:
            values *= stored._replace(data=spread(stored.data, start, stop)).converted(np.float32)
        return values

    return decoded_tensor(name, shape, decode)


def _own_scheme(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, packed_bits: int, columns: int, group: int
) -> Scheme | None:
    """Return the scheme of ours, if any, that has these codes and scales. Its kernel decodes many times as fast."""
    if columns % group or columns * packed_bits % 32:  # The last group or word is not full.
        return None
    if zero_points is not None:
        if packed_bits != 4 or zero_points.dtype != "int32":
            return None
        element = "uint4"
    elif packed_bits in (4, 8):
        element = f"int{packed_bits}"
    elif codes.dtype == "int8":
        element = "int8"
    elif codes.dtype == "float8_e4m3fn":
        element = "mxfp8_e4m3" if scales.dtype in E8M0_DTYPES else "fp8_e4m3"
    else:
        return None

    is_by_row = group == columns and scales.dtype == "float32"
    try:
        scheme = Scheme(element, block="row" if is_by_row else group)
    except ValueError:  # Our blocks cannot have that length.
        return None
    scale_dtypes = E8M0_DTYPES if element == "mxfp8_e4m3" else (scheme.format.scale_type.name,)
    return scheme if scales.dtype in scale_dtypes else None


def _decoded_by_kernel(
    name: str,
    shape: tuple[int, ...],
    scheme: Scheme,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    tile_rows: int,
) -> Tensor:
    """Decode a matrix for which `_own_scheme` found this scheme."""
    bits = scheme.format.element.bits

    def read_codes(start: int, stop: int) -> Quantized:
        code_bytes = dense(codes.rows(start, stop).data).view(np.uint8)
        if codes.dtype == "int32" and zero_points is None:
            # Packed integers count up from the most negative. Flipping the top bit of each gives two's complement.
            code_bytes = code_bytes ^ np.uint8(0x88 if bits == 4 else 0x80)
        tiles = np.arange(start, stop) // tile_rows
        row_scales = dense(scales.read().data[tiles])
        if scales.dtype in E8M0_DTYPES:
            row_scales = row_scales.view(np.uint8)
        row_zero_points = None
        if zero_points is not None:
            # They are packed down their columns, eight to a word.
            words = zero_points.read().data.reshape(-1, scales.shape[1])[tiles // 8]
            row_zero_points = ((words >> 4 * (tiles[:, None] % 8)) & 15).astype(np.uint8)
        rows_shape = (stop - start, shape[1])
        return Quantized(code_bytes, row_scales, shape=rows_shape, scheme=scheme, zero_points=row_zero_points)

    return decoded_from_codes(name, shape, read_codes)


def _unpacked_shape(parts: Parts) -> tuple[int, ...]:
    stored = parts.get("weight_shape")
    if stored is None or not stored.dtype.startswith(("int", "uint")):
        raise ValueError("it is packed into int32, but has no weight_shape of integers")
    return tuple(int(length) for length in stored.read().data.ravel()[:8])


def _packed_bits(shape: tuple[int, ...], words: tuple[int, ...], options: dict[str, Any]) -> int:
    """Return the width of each packed integer, from the shapes of the values and of their int32 words."""
    fitting = []
    for bits in range(1, 9):
        if shape and words == (*shape[:-1], ceil_div(shape[-1] * bits, 32)):
            fitting.append(bits)
    # In a short row, whose last word is mostly padding, only the config can tell.
    if len(fitting) > 1:
        stated = [arguments.get("num_bits") for arguments in _weight_arguments(options)]
        fitting = [bits for bits in fitting if bits in stated]
    if len(fitting) != 1:
        raise ValueError(f"{shape} values in {words} words are not densely packed integers of a known width")
    return fitting[0]


def _weight_arguments(options: dict[str, Any]) -> list[dict[str, Any]]:
    """List what each of the config's groups says of its weights."""
    groups = options.get("config_groups")
    if not isinstance(groups, dict):
        return []
    found = []
    for group in groups.values():
        if isinstance(group, dict) and isinstance(group.get("weights"), dict):
            found.append(group["weights"])
    return found


def _tile(shape: tuple[int, ...], grid: tuple[int, ...], options: dict[str, Any]) -> list[int]:
    """Return how many values share a scale along each axis. If the last tile is short, the shapes cannot tell."""
    even_tile = []
    for length, count in zip(shape, grid, strict=True):
        even_tile.append(max(1, ceil_div(length, max(count, 1))))

    stated = [options.get("weight_block_size")]
    for arguments in _weight_arguments(options):
        stated.append(arguments.get("block_structure"))
        stated.append([1, arguments.get("group_size")])
    for size in [*stated, _USUAL_TILE]:
        if isinstance(size, list) and len(size) == 2 and all(map(_is_length, size)):
            tile = [*even_tile[:-2], *size]
            if _grid_of(shape, tile) == grid:
                return tile

    covered = tuple(count * size for count, size in zip(grid, even_tile, strict=True))
    if covered != shape:
        raise ValueError(f"the block size that gives {grid} scales to {shape} values is not stated")
    return even_tile


def _is_length(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 62


def _grid_of(shape: tuple[int, ...], tile: list[int]) -> tuple[int, ...]:
    return tuple(ceil_div(length, size) for length, size in zip(shape, tile, strict=True))


def _check_zero_points(zero_points: Tensor, grid: tuple[int, ...], packed_bits: int) -> None:
    rows = grid[0]
    if packed_bits and zero_points.dtype == "int32":
        rows = ceil_div(rows * packed_bits, 32)
    if math.prod(zero_points.shape) != rows * math.prod(grid[1:]):
        raise ValueError(f"zero points of shape {zero_points.shape} do not go with scales of shape {grid}")


def _read_zero_points(zero_points: Tensor, packed_bits: int, rows: int) -> NDArray[Any]:
    """Return the zero points as numbers. Those of packed integers may be packed too, down their columns."""
    stored = zero_points.read()
    if not packed_bits or stored.dtype != "int32":
        return _as_numbers(stored)
    columns = stored._replace(data=stored.data.T.copy())
    return _as_numbers(columns, packed_bits, rows).T


def _column_order(parts: Parts, columns: int, groups: int) -> Tensor | None:
    """Return the group of each column, if they were reordered. Until then, compressed-tensors fills it with -1."""
    order = parts.get("weight_g_idx")
    if order is None or groups == 1 or (order.read().data == -1).any():
        return None
    check_column_order(order, columns, groups)
    return order


def _as_numbers(codes: Array, packed_bits: int = 0, length: int = 0) -> NDArray[Any]:
    """Return codes as numbers. With `packed_bits`, unpack `length` integers from each row."""
    if packed_bits:
        zero_code = 1 << (packed_bits - 1)
        return unpacked(codes.data, packed_bits, length).astype(np.int16) - zero_code
    if codes.dtype.startswith("float8"):
        return as_floats_or_widened(codes).data
    if codes.dtype == "bfloat16":
        return codes.widened()
    return codes.data

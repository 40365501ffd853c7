"""Decode one quantized weight from its stored codes and scales. Values are read only when rows are asked for."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import FLOATS, Array, as_floats_or_widened
from fewbits._checkpoints.decoders.bit_fields import unpacked
from fewbits._checkpoints.decoders.gptq_awq import check_column_order
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._ops import Quantized, dequantize

#: A weight's stored tensors, under the names that a linear layer gives them: weight, weight_scale and so on.
Parts = Mapping[str, Tensor]
#: The decoded shape, and a function from a range of rows to their values.
_Decoder = tuple[tuple[int, ...], Callable[[int, int], Any]]

#: What the decoders read, or know to hold nothing that changes a weight.
WEIGHT_PARTS = (
    *("weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("scale", "weight_scale", "weight_scale_inv", "weight_global_scale", "weight_scale_2"),
)
#: The dtypes in which power-of-two scales are stored, and the value of each byte.
_E8M0_DTYPES = ("uint8", "float8_e8m0fnu")
_E8M0_VALUES = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
#: That of every release whose config does not state one.
_USUAL_TILE = [128, 128]
_E2M1_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def decoded_weight(name: str, codes: Tensor, scales: Tensor, parts: Parts, options: dict[str, Any]) -> Tensor:
    """`options` is the quantization_config. It is needed only for a block size that the shapes do not give."""
    if len(codes.shape) < 2:
        raise ValueError(f"its codes have the shape {codes.shape}")
    if len(codes.shape) == 2 and len(scales.shape) == 4 and scales.shape[1::2] == (1, 1):
        # ModelOpt keeps the axes over which it took each tile's maximum.
        scales = scales.reshaped(*scales.shape[::2])
    is_plain = parts.keys().isdisjoint(("weight_zero_point", "weight_global_scale"))
    is_by_row = scales.shape == (codes.shape[0], 1) and len(codes.shape) == 2 and is_plain
    if is_by_row and (codes.dtype, scales.dtype) == ("float8_e4m3fn", "float32") and all(codes.shape):
        return _fp8_by_row(name, codes, scales)
    # DeepSeek-V4 keeps two FP4 codes in each int8, so a scale for 32 values covers 16 bytes.
    may_be_fp4 = codes.dtype == "int8" and scales.shape == (*codes.shape[:-1], codes.shape[-1] / 16)
    if codes.dtype == "uint8" and len(codes.shape) == 2 and scales.shape[:-1] == (2 * codes.shape[0],):
        shape, decode = _int4_in_pairs_of_rows(codes, scales)
    elif codes.dtype == "uint8" and scales.shape == (*codes.shape[:-1], codes.shape[-1] / 24):
        shape, decode = _mxfp6(codes, scales)
    elif codes.dtype == "uint8" or (may_be_fp4 and scales.dtype in _E8M0_DTYPES):
        shape, decode = _fp4(codes, scales, parts)
    elif may_be_fp4 and options.get("quant_method") == "fp8":
        shape, decode = _fp4_with_float_scales(codes, scales)
    else:
        shape, decode = _scaled(codes, scales, parts, options)
    return tensor_by_rows(name, shape, "float32", lambda start, stop: Array(decode(start, stop), "float32"))


def decoded_gpt_oss_experts(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Stored as [experts, out, blocks, 16], and loaded as [experts, in, out]."""
    if len(codes.shape) != 4 or codes.shape != (*scales.shape, 16):
        raise ValueError(f"{codes.name} has the shape {codes.shape}, but its scales {scales.shape}")
    experts, outputs, blocks, _ = codes.shape

    def decode(start: int, stop: int) -> Array:
        parts = (
            codes.rows(start, stop).data.reshape(stop - start, outputs, 16 * blocks),
            _bytes(scales.rows(start, stop)),
        )
        values = dequantize(Quantized(*parts, shape=(stop - start, outputs, 32 * blocks), scheme="mxfp4"))
        return Array(values.swapaxes(1, 2), "float32")

    return tensor_by_rows(name, (experts, 32 * blocks, outputs), "float32", decode)


def _fp8_by_row(name: str, codes: Tensor, scales: Tensor) -> Tensor:
    """Our own layout, so that an export can check its codes without decoding them."""

    def read_codes(start: int, stop: int) -> Quantized:
        stored = _bytes(codes.rows(start, stop)), scales.rows(start, stop).converted(np.float32)
        return Quantized(*stored, shape=(stop - start, codes.shape[1]), scheme="fp8_e4m3")

    decoded = tensor_by_rows(
        name, codes.shape, "float32", lambda *rows: Array(dequantize(read_codes(*rows)), "float32")
    )
    return decoded._replace(read_codes=read_codes)


def _fp4(codes: Tensor, scales: Tensor, parts: Parts) -> _Decoder:
    """MXFP4 or NVFP4: two codes a byte, the low four bits first."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    scheme, block = ("nvfp4", 16) if scales.dtype == "float8_e4m3fn" else ("mxfp4", 32)
    if scheme == "nvfp4" and scales.shape[-1:] == (shape[-1] / 32,):  # ModelOpt's, for FP8 activations.
        scheme, block = "nvfp4:block=32", 32
    if scales.dtype not in (*_E8M0_DTYPES, "float8_e4m3fn") or scales.shape != (*shape[:-1], shape[-1] / block):
        raise ValueError(f"codes of shape {codes.shape} do not go with {scales.dtype} scales of shape {scales.shape}")
    tensor_scale = None
    if scheme != "mxfp4":
        if "weight_global_scale" in parts:  # compressed-tensors stores a divisor, and ModelOpt a multiplier.
            tensor_scale = 1 / _positive_number(parts["weight_global_scale"])
        elif "weight_scale_2" in parts:
            tensor_scale = _positive_number(parts["weight_scale_2"])
        else:
            raise ValueError("it is NVFP4, but has no weight_global_scale or weight_scale_2")

    def decode(start: int, stop: int) -> Any:
        stored = _bytes(codes.rows(start, stop)), _bytes(scales.rows(start, stop))
        return dequantize(
            Quantized(*stored, shape=(stop - start, *shape[1:]), scheme=scheme, tensor_scale=tensor_scale)
        )

    return shape, decode


def _mxfp6(codes: Tensor, scales: Tensor) -> _Decoder:
    """E2M3, four codes in three bytes."""
    if scales.dtype not in _E8M0_DTYPES:
        raise ValueError(f"codes of shape {codes.shape} do not go with {scales.dtype} scales of shape {scales.shape}")
    shape = (*codes.shape[:-1], 32 * scales.shape[-1])

    def decode(start: int, stop: int) -> Any:
        stored = _bytes(codes.rows(start, stop)), _bytes(scales.rows(start, stop))
        return dequantize(Quantized(*stored, shape=(stop - start, *shape[1:]), scheme="mxfp6_e2m3"))

    return shape, decode


def _int4_in_pairs_of_rows(codes: Tensor, scales: Tensor) -> _Decoder:
    """ModelOpt's INT4: two's complement, with even rows in the low four bits, and a float scale for each group."""
    rows, groups = scales.shape
    columns = codes.shape[1]
    if scales.dtype not in FLOATS or not groups or columns % groups:
        raise ValueError(f"codes of shape {codes.shape} do not go with {scales.dtype} scales of shape {scales.shape}")

    def decode(start: int, stop: int) -> Any:
        packed = codes.rows(start // 2, -(-stop // 2)).data.view(np.int8)
        pairs = np.stack([(packed << 4) >> 4, packed >> 4], axis=1)
        values = pairs.reshape(2 * len(packed), columns)[start % 2 :][: stop - start]
        return values * scales.rows(start, stop).converted(np.float32).repeat(columns // groups, axis=1)

    return (rows, columns), decode


def _fp4_with_float_scales(codes: Tensor, scales: Tensor) -> _Decoder:
    """MXFP4 whose scales were widened, as transformers may save them."""
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])

    def decode(start: int, stop: int) -> Any:
        packed, factors = _bytes(codes.rows(start, stop)), scales.rows(start, stop).converted(np.float32)
        values = _E2M1_VALUES[np.stack([packed & 15, packed >> 4], axis=-1)].reshape(*factors.shape, 32)
        return (values * factors[..., None]).reshape(stop - start, *shape[1:])

    return shape, decode


def _scaled(codes: Tensor, scales: Tensor, parts: Parts, options: dict[str, Any]) -> _Decoder:
    """Integers or FP8, with a scale for the tensor, each row, each group, or each tile of a matrix."""
    shape, bits = codes.shape, 0
    if codes.dtype == "int32":
        if "weight_shape" not in parts or not parts["weight_shape"].dtype.startswith(("int", "uint")):
            raise ValueError("it is packed into int32, but has no weight_shape of integers")
        shape = tuple(int(length) for length in parts["weight_shape"].read().data.ravel()[:8])
        bits = _width(shape, codes.shape, options)
    grid = (*scales.shape, *[1] * len(shape))[: len(shape)]
    tile = _tile(shape, grid, options)
    zero_points = parts.get("weight_zero_point")
    if math.prod(grid) != math.prod(scales.shape) or any(
        -(-n // t) != g for n, t, g in zip(shape, tile, grid, strict=True)
    ):
        raise ValueError(f"values of shape {shape} do not go with scales of shape {scales.shape}")
    if zero_points is not None:
        _check_zero_points(zero_points, grid, bits)
    order = _column_order(parts, shape[-1], grid[-1])
    divisor = _positive_number(parts["weight_global_scale"]) if "weight_global_scale" in parts else 1

    def spread(table: NDArray[Any], start: int, stop: int) -> NDArray[Any]:
        """Repeat each scale or zero point over the values that share it, for these rows."""
        table = table.reshape(grid)[np.arange(start, stop) // tile[0]]
        for axis in (axis for axis in range(1, len(shape)) if grid[axis] > 1):
            owners = np.arange(shape[axis]) // tile[axis]
            if order is not None and axis == len(shape) - 1:
                owners = order.read().data
            table = table.take(owners, axis)
        return table

    def decode(start: int, stop: int) -> Any:
        values = _numbers(codes.rows(start, stop), bits, shape[-1]).astype(np.float32)
        if zero_points is not None:
            offsets = zero_points.read()
            is_packed = bits and offsets.dtype == "int32"
            table = (
                _numbers(offsets._replace(data=offsets.data.T.copy()), bits, grid[0]).T
                if is_packed
                else _numbers(offsets)
            )
            values -= spread(table, start, stop).astype(np.float32)
        if divisor != 1:
            values /= np.float32(divisor)
        stored = scales.read()
        if stored.dtype in _E8M0_DTYPES:
            return np.multiply(values, _E8M0_VALUES[spread(_bytes(stored), start, stop)], out=values)
        factors = stored._replace(data=spread(stored.data, start, stop))
        return np.multiply(values, factors.converted(np.float32), out=values)

    return shape, decode


def _check_zero_points(zero_points: Tensor, grid: tuple[int, ...], bits: int) -> None:
    """Those of packed integers may be packed too, down their columns."""
    rows = -(-grid[0] * bits // 32) if bits and zero_points.dtype == "int32" else grid[0]
    if math.prod(zero_points.shape) != rows * math.prod(grid[1:]):
        raise ValueError(f"zero points of shape {zero_points.shape} do not go with scales of shape {grid}")


def _column_order(parts: Parts, columns: int, groups: int) -> Tensor | None:
    """The group of each column, if they were reordered. Until then, compressed-tensors fills it with -1."""
    order = parts.get("weight_g_idx")
    if order is None or groups == 1 or (order.read().data == -1).any():
        return None
    check_column_order(order, columns, groups)
    return order


def _width(shape: tuple[int, ...], words: tuple[int, ...], options: dict[str, Any]) -> int:
    """The bits of each packed integer. In a short row, whose last word is mostly padding, only the config can tell."""
    fitting = [bits for bits in range(1, 9) if shape and words == (*shape[:-1], -(-shape[-1] * bits // 32))]
    if len(fitting) > 1:
        fitting = [bits for bits in fitting if any(each.get("num_bits") == bits for each in _stated(options))]
    if len(fitting) != 1:
        raise ValueError(f"{shape} values in {words} words are not densely packed integers of a known width")
    return fitting[0]


def _stated(options: dict[str, Any]) -> list[dict[str, Any]]:
    """What each of the config's groups says of its weights."""
    groups = options.get("config_groups")
    found = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    return [weights for weights in found if isinstance(weights, dict)]


def _tile(shape: tuple[int, ...], grid: tuple[int, ...], options: dict[str, Any]) -> list[int]:
    """Return how many values share a scale along each axis. If the last tile is short, the shapes cannot tell."""
    stated = [options.get("weight_block_size")]
    for weights in _stated(options):
        stated += [weights.get("block_structure"), [1, weights.get("group_size")]]
    even = [max(1, -(-length // max(count, 1))) for length, count in zip(shape, grid, strict=True)]
    is_even = all(length == count * size for length, count, size in zip(shape, grid, even, strict=True))
    for size in [*stated, _USUAL_TILE]:
        if isinstance(size, list) and len(size) == 2 and all(type(n) is int and 0 < n < 1 << 62 for n in size):
            tile = [*even[:-2], *size]
            if tuple(-(-length // each) for length, each in zip(shape, tile, strict=True)) == grid:
                return tile
    if not is_even:
        raise ValueError(f"the block size that gives {grid} scales to {shape} values is not stated")
    return even


def _numbers(array: Array, bits: int = 0, length: int = 0) -> NDArray[Any]:
    """Return codes as numbers. With `bits`, unpack `length` integers from each row; code 0 is the most negative."""
    if bits:
        return unpacked(array.data, bits, length).astype(np.int16) - (1 << bits - 1)
    if array.dtype.startswith("float8"):
        return as_floats_or_widened(array).data
    return array.widened() if array.dtype == "bfloat16" else array.data


def _bytes(array: Array) -> NDArray[np.uint8]:
    return array.data.view(np.uint8)


def _positive_number(tensor: Tensor) -> float:
    array = tensor.read()
    numbers = array._replace(data=array.data.ravel()[:2]).widened()
    if numbers.size != 1 or not 0 < numbers[0] < math.inf:
        raise ValueError(f"{tensor.name} is not one positive number")
    return float(numbers[0])

"""Decoding an ONNX model's quantized weights."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fewbits._arrays import Array
from fewbits._checkpoints.division import ceil_div
from fewbits._checkpoints.files.onnx_names import as_text
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

# Positions among a fused operator's inputs.
_BIAS_INPUTS = {"QLinearConv": 8, "QGemm": 6}
_INPUT_SCALE = 1
_WEIGHT_SCALES = 4


def decoded_weights(
    path: Path, stored: dict[str, Tensor], constants: dict[str, Tensor], nodes: list[Any]
) -> tuple[dict[str, Tensor], set[str]]:
    """Return the decoded tensors by their names in the graph, and the names of all that they were decoded from."""
    known = constants | stored
    decoded = {}
    used: set[str] = set()
    for node in nodes:
        if node.op_type != "DequantizeLinear" or len(node.input) < 2 or not node.output:
            continue
        if all(name in known for name in node.input if name):
            attributes = {attribute.name: attribute.i for attribute in node.attribute}
            # The third input, the zero points, is optional.
            parts = [known.get(name) for name in (*node.input, "")[:3]]
            tensor = _dequantized(path, _weight_name(node), parts, attributes)
            known[node.output[0]] = tensor
            decoded[node.output[0]] = tensor
            used.update(node.input)

    for name, node in _fused_biases(nodes).items():
        if bias := _decoded_bias(path, node, known):
            decoded[name] = bias
            used.add(name)

    # Without such a node, onnxruntime's quantizer ties a weight's parts together only by their names.
    transposed = {node.input[3] for node in nodes if node.op_type == "QGemm" and node.input[3:] and is_transposed(node)}
    for name, codes in stored.items():
        stem = name.removesuffix("_quantized")
        if name.endswith("_quantized") and name not in used and f"{stem}_scale" in stored:
            part_names = [name, f"{stem}_scale", f"{stem}_zero_point"]
            parts = [stored.get(part) for part in part_names]
            axis = -1 if len(codes.shape) == 2 and name not in transposed else 0
            decoded[name] = _dequantized(path, stem, parts, {"axis": axis})
            used.update(part_names)
    return decoded, used


def _fused_biases(nodes: list[Any]) -> dict[str, Any]:
    """Find each bias that only one fused operator reads. To several, the same codes would mean different values."""
    readers = defaultdict(list)
    for node in nodes:
        if node.op_type in _BIAS_INPUTS and _BIAS_INPUTS[node.op_type] < len(node.input):
            readers[node.input[_BIAS_INPUTS[node.op_type]]].append(node)
    return {name: found[0] for name, found in readers.items() if len(found) == 1}


def _decoded_bias(path: Path, node: Any, known: dict[str, Tensor]) -> Tensor | None:
    """Decode the bias that an operator adds to its integer sums. Its step is the input's times the weight's."""
    codes = known.get(node.input[_BIAS_INPUTS[node.op_type]])
    input_scale = known.get(node.input[_INPUT_SCALE])
    weight_scales = known.get(node.input[_WEIGHT_SCALES])
    if codes is None or input_scale is None or weight_scales is None:
        return None
    scale_count = math.prod(weight_scales.shape)
    has_fitting_scales = math.prod(input_scale.shape) == 1 and scale_count in (1, *codes.shape[-1:])
    if codes.dtype != "int32" or not has_fitting_scales:
        return None
    alpha = next((attribute.f for attribute in node.attribute if attribute.name == "alpha"), 1.0)

    @np.errstate(all="ignore")
    def steps() -> Array:
        product = input_scale.read().converted(np.float32).item() * weight_scales.read().converted(np.float32)
        return Array(np.asarray(alpha * product), "float32")

    scales = Tensor(weight_scales.name, weight_scales.shape, weight_scales.dtype, steps)
    return _dequantized(path, codes.name.removesuffix("_quantized"), [codes, scales, None], {"axis": -1})


def _dequantized(path: Path, name: str, parts: list[Any], attributes: dict[str, int]) -> Tensor:
    """Decode as DequantizeLinear does. `parts` are the codes, the scales, and the zero points or None."""
    codes, scales, zero_points = parts
    shape = codes.shape
    block = attributes.get("block_size", 0)
    axis = attributes.get("axis", 1) % max(len(shape), 1)
    grid = _scale_grid(shape, axis, block)
    is_per_tensor = math.prod(scales.shape) == 1

    scale_count = 1 if is_per_tensor else math.prod(grid)
    sizes_fit = all(math.prod(part.shape) == scale_count for part in (scales, zero_points) if part is not None)
    are_numbers = all(re.match("b?float|u?int", part.dtype) for part in parts if part is not None)
    if not (sizes_fit and are_numbers):
        raise ValueError(
            f"{path} is damaged: {codes.name} of shape {shape} does not go with scales of shape {scales.shape}"
        )

    def spread(part: Tensor, start: int, stop: int) -> Any:
        """Return the scales or zero points of these rows, in a shape that broadcasts against their codes."""
        table = part.read().converted(np.float32)
        if is_per_tensor:
            return table.reshape(())
        table = table.reshape(grid)
        if grid[0] > 1:
            rows = np.arange(shape[0])[start:stop]
            if block > 0 and axis == 0:
                rows = rows // block
            table = table[rows]
        if block > 0 and axis > 0:
            table = table.take(np.arange(shape[axis]) // block, axis)
        return table

    def decode(start: int, stop: int) -> Array:
        values = codes.rows(start, stop).converted(np.float32)
        with np.errstate(all="ignore"):
            if zero_points is not None:
                values = values - spread(zero_points, start, stop)
            return Array(np.asarray(values * spread(scales, start, stop)), "float32")

    if codes.can_be_cut:
        return tensor_by_rows(name, shape, "float32", decode)
    return Tensor(name, shape, "float32", lambda: decode(0, shape[0] if shape else 1))


def _scale_grid(shape: tuple[int, ...], axis: int, block: int) -> tuple[int, ...]:
    """Return how many scales lie along each axis: one for each block along `axis`, or else for each slice of it."""
    if not shape:
        return ()
    if block > 0:
        grid = list(shape)
        grid[axis] = ceil_div(shape[axis], block)
    else:
        grid = [1] * len(shape)
        grid[axis] = shape[axis]
    return tuple(grid)


def _weight_name(node: Any) -> str:
    """Return the name that the weight most likely had before it was quantized."""
    codes = as_text(node.input[0])
    result = as_text(node.output[0])
    if codes.endswith("_quantized") or result.startswith("/") or result.isdecimal():
        return codes.removesuffix("_quantized")
    return re.sub(r"_(DequantizeLinear_Output|dequantized)$", "", result)


def is_transposed(node: Any) -> bool:
    """Whether a Gemm's weight has a row for each output."""
    return any(attribute.name == "transB" and attribute.i for attribute in node.attribute)

"""Read an ONNX model's initializers. External data is memory-mapped, and quantized weights are decoded."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, as_array
from fewbits._checkpoints.division import ceil_div
from fewbits._checkpoints.files.mapping import check_count, check_inside, check_length, map_array, stored_tensor
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows

try:
    import onnx
except ImportError:
    raise ImportError("reading an ONNX model needs onnx: pip install 'fewbits[onnx]'") from None

#: Operators whose inputs after the first are scales, zero points or codes.
_QUANTIZING = re.compile(r"Quantize|^QLinear|^Q(Gemm|Attention|MoE|Embed)|Integer|NBits|Bnb4|FpQ4")
_NARROW_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
#: Operators that round their first input, or that take it rounded.
_ROUNDING = re.compile(r"(?<!Block)Quantize|^QLinear|^QOrdered|^Q(Gemm|Attention|Embed)|Integer|^GemmFloat8")


class Quantizer(NamedTuple):
    """A node that rounds activations."""

    operator: str
    inputs: tuple[str, ...]
    #: The bytes of those inputs that are scales or zero points.
    parameters: tuple[bytes, ...]


def read_onnx(path: Path) -> tuple[list[Tensor], int]:
    """Return the tensors, and how many of them were decoded."""
    graphs = _graphs_in(path)
    check_count(path, sum(len(graph.initializer) for graph in graphs))
    stored = {_text(proto.name): _initializer(path, proto) for graph in graphs for proto in graph.initializer}
    nodes = [node for graph in graphs for node in graph.node]
    decoded, used = _decoded_weights(path, stored, nodes)

    codes_and_scales = set()
    for node in nodes:
        if _QUANTIZING.search(_text(node.op_type)):
            codes_and_scales.update(node.input[1:])
    kept = {}
    for name, tensor in stored.items():
        if name in used:
            continue
        if name in codes_and_scales:
            tensor = tensor._replace(dtype=f"packed {tensor.dtype}")
        kept[name] = tensor
    # What one node decodes may be only the scales of another.
    weights = {name: tensor for name, tensor in decoded.items() if name not in used or name in stored}

    axes = dict(_input_axes(nodes))
    tensors = {}
    for name, tensor in (kept | weights).items():
        tensors[tensor.name] = tensor._replace(input_axis=axes.get(name))
    return list(tensors.values()), len(weights)


def _decoded_weights(path: Path, stored: dict[str, Tensor], nodes: list[Any]) -> tuple[dict[str, Tensor], set[str]]:
    """Return the decoded tensors by their names in the graph, and the names of all that they were decoded from."""
    known = _constants(path, nodes) | stored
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

    # Without such a node, onnxruntime's quantizer ties a weight's parts together only by their names.
    transposed = {
        node.input[3] for node in nodes if node.op_type == "QGemm" and node.input[3:] and _is_transposed(node)
    }
    for name, codes in stored.items():
        stem = name.removesuffix("_quantized")
        if name.endswith("_quantized") and name not in used and f"{stem}_scale" in stored:
            part_names = [name, f"{stem}_scale", f"{stem}_zero_point"]
            parts = [stored.get(part) for part in part_names]
            axis = -1 if len(codes.shape) == 2 and name not in transposed else 0
            decoded[name] = _dequantized(path, stem, parts, {"axis": axis})
            used.update(part_names)
    return decoded, used


def _constants(path: Path, nodes: list[Any]) -> dict[str, Tensor]:
    constants = {}
    for node in nodes:
        if node.op_type == "Constant" and node.output:
            for attribute in node.attribute:
                if attribute.name == "value":
                    constants[node.output[0]] = _initializer(path, attribute.t)
    return constants


def activation_quantizers(path: Path) -> list[Quantizer]:
    """List the nodes that round a value which depends on the model's inputs."""
    graphs = _graphs_in(path)
    nodes = [node for graph in graphs for node in graph.node]
    stored = {proto.name: proto for graph in graphs for proto in graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.output and node.attribute:
            stored[node.output[0]] = node.attribute[0].t
    constants = {"", *stored}
    quantizers = []
    for node in nodes:
        if node.input and constants.issuperset(node.input):
            constants.update(node.output)
        elif _rounds_activations(node):
            small = [stored[name] for name in node.input if name in stored and len(stored[name].dims) < 2]
            parameters = tuple(proto.SerializeToString() for proto in small)
            quantizers.append(Quantizer(_text(node.op_type), tuple(node.input), parameters))
    return quantizers


def _rounds_activations(node: Any) -> bool:
    if node.op_type != "Cast":
        return _ROUNDING.search(_text(node.op_type)) is not None
    narrow = {number for name, number in onnx.TensorProto.DataType.items() if re.match("FLOAT[468]", name)}
    return any(attribute.name == "to" and attribute.i in narrow for attribute in node.attribute)


def external_files(path: Path) -> list[str]:
    names = set()
    for graph in _graphs_in(path):
        for proto in graph.initializer:
            for entry in proto.external_data:
                if entry.key == "location":
                    names.add(check_inside(path, _text(entry.value)))
    return sorted(names)


def load_model(path: Path) -> Any:
    """Parse the model, and leave its external data where it is."""
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except Exception as error:  # protobuf's classes differ between its implementations.
        raise ValueError(f"{path} is cut short, damaged or not an ONNX model: {error}") from None


def _graphs_in(path: Path) -> list[Any]:
    model = load_model(path)
    functions = [onnx.GraphProto(node=function.node) for function in model.functions]
    return [graph for outer in (model.graph, *functions) for graph in graphs_within(outer)]


def graphs_within(graph: Any) -> Iterator[Any]:
    """Yield the graph, and the subgraphs of its nodes at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_within(attribute.g)


def external_bytes(path: Path, proto: Any) -> NDArray[np.uint8]:
    """Map the bytes of a tensor that lies in another file."""
    file, offset, size = _external_place(path, proto)
    return map_array(file, offset, (size,), np.dtype(np.uint8))


def _external_place(path: Path, proto: Any) -> tuple[Path, int, int]:
    """Return the file that holds a tensor, and the offset and size of its bytes."""
    dtype, bits = _element_type(path, proto)
    size = ceil_div(math.prod(proto.dims) * bits, 8)
    entries = {entry.key: _text(entry.value) for entry in proto.external_data}
    location = check_inside(path, entries.get("location", ""))
    file = path.parent / location
    if not file.is_file():
        raise FileNotFoundError(f"the external data {entries.get('location')} is missing, though {path} lists it")
    folder = path.parent.resolve()
    # In the hub's cache and its like, the model is a link into the same store as its data.
    if path.resolve().is_relative_to(folder) and not file.resolve().is_relative_to(folder):
        raise ValueError(f"{path} points outside its folder: {location} is a link to {file.resolve()}")
    offset = entries.get("offset") or "0"
    length = entries.get("length") or str(size)
    if not offset.isdecimal() or length != str(size) or dtype.hasobject:
        raise ValueError(f"{path} is damaged: the offset or length of {_text(proto.name)} does not fit its shape")
    check_length(file, file.stat().st_size, int(offset) + size)
    return file, int(offset), size


def _element_type(path: Path, proto: Any) -> tuple[np.dtype[Any], int]:
    """Return a tensor's dtype, and the bits that each value takes in a file."""
    is_possible = min(proto.dims, default=0) >= 0 and len(proto.dims) <= 32
    if proto.data_type not in onnx.helper.get_all_tensor_dtypes() or not is_possible:
        raise ValueError(f"{path} is damaged: {_text(proto.name)} has an unknown type, or an impossible shape")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
    return dtype, _NARROW_BITS.get(dtype.name, 8 * dtype.itemsize)


def _initializer(path: Path, proto: Any) -> Tensor:
    name = _text(proto.name)
    shape = tuple(proto.dims)
    dtype, bits = _element_type(path, proto)

    def decoded(proto: Any) -> Array:
        try:
            return as_array(onnx.numpy_helper.to_array(proto), name)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {name}: {error}") from None

    if proto.data_location != onnx.TensorProto.EXTERNAL:
        return Tensor(name, shape, dtype.name, lambda: decoded(proto))
    file, offset, _ = _external_place(path, proto)
    if bits >= 8:
        return stored_tensor(name, file, offset, shape, dtype.name)

    def unpacked(start: int, stop: int) -> Array:
        row_length = math.prod(shape[1:])
        first = start * row_length
        skipped = first % (8 // bits)  # These values share a byte with the first one that is wanted.
        count = skipped + (stop - start) * row_length
        packed = map_array(file, offset + first * bits // 8, (ceil_div(count * bits, 8),), np.dtype("u1"))
        values = decoded(onnx.TensorProto(data_type=proto.data_type, dims=[count], raw_data=packed.tobytes()))
        rows_shape = (stop - start, *shape[1:]) if shape else ()
        return values._replace(data=values.data[skipped:].reshape(rows_shape))

    return tensor_by_rows(name, shape, dtype.name, unpacked)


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
    codes = _text(node.input[0])
    result = _text(node.output[0])
    if codes.endswith("_quantized") or result.startswith("/") or result.isdecimal():
        return codes.removesuffix("_quantized")
    return re.sub(r"_(DequantizeLinear_Output|dequantized)$", "", result)


def _input_axes(nodes: list[Any]) -> Iterator[tuple[str, int]]:
    for node in nodes:
        if len(node.input) < 2:
            continue
        if node.op_type in ("MatMul", "MatMulInteger", "Gemm"):
            yield node.input[1], -1 if _is_transposed(node) else -2
        elif node.op_type == "ConvTranspose":
            yield node.input[1], 0


def _is_transposed(node: Any) -> bool:
    """Whether a Gemm's weight has a row for each output."""
    return any(attribute.name == "transB" and attribute.i for attribute in node.attribute)


def _text(name: str | bytes) -> str:
    """protobuf hands over bytes where they are not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")

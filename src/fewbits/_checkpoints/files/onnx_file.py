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
from fewbits._checkpoints.files.onnx_decoding import decoded_weights, is_transposed
from fewbits._checkpoints.files.onnx_names import as_text, uses_of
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
    stored = {as_text(proto.name): _initializer(path, proto) for graph in graphs for proto in graph.initializer}
    nodes = [node for graph in graphs for node in graph.node]
    decoded, used = decoded_weights(path, stored, _constants(path, nodes), nodes)

    codes_and_scales = set()
    for node in nodes:
        if _QUANTIZING.search(as_text(node.op_type)):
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
    in_graph = kept | weights
    uses = uses_of({name: tensor.name for name, tensor in in_graph.items()}, nodes)
    tensors = {}
    for name, tensor in in_graph.items():
        tensors[tensor.name] = tensor._replace(input_axis=axes.get(name), use=uses.get(name))
    return list(tensors.values()), len(weights)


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
            quantizers.append(Quantizer(as_text(node.op_type), tuple(node.input), parameters))
    return quantizers


def _rounds_activations(node: Any) -> bool:
    if node.op_type != "Cast":
        return _ROUNDING.search(as_text(node.op_type)) is not None
    narrow = {number for name, number in onnx.TensorProto.DataType.items() if re.match("FLOAT[468]", name)}
    return any(attribute.name == "to" and attribute.i in narrow for attribute in node.attribute)


def external_files(path: Path) -> list[str]:
    names = set()
    for graph in _graphs_in(path):
        for proto in graph.initializer:
            for entry in proto.external_data:
                if entry.key == "location":
                    names.add(check_inside(path, as_text(entry.value)))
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
    entries = {entry.key: as_text(entry.value) for entry in proto.external_data}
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
        raise ValueError(f"{path} is damaged: the offset or length of {as_text(proto.name)} does not fit its shape")
    check_length(file, file.stat().st_size, int(offset) + size)
    return file, int(offset), size


def _element_type(path: Path, proto: Any) -> tuple[np.dtype[Any], int]:
    """Return a tensor's dtype, and the bits that each value takes in a file."""
    is_possible = min(proto.dims, default=0) >= 0 and len(proto.dims) <= 32
    if proto.data_type not in onnx.helper.get_all_tensor_dtypes() or not is_possible:
        raise ValueError(f"{path} is damaged: {as_text(proto.name)} has an unknown type, or an impossible shape")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)
    return dtype, _NARROW_BITS.get(dtype.name, 8 * dtype.itemsize)


def _initializer(path: Path, proto: Any) -> Tensor:
    name = as_text(proto.name)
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


def _input_axes(nodes: list[Any]) -> Iterator[tuple[str, int]]:
    for node in nodes:
        if len(node.input) < 2:
            continue
        if node.op_type in ("MatMul", "MatMulInteger", "Gemm"):
            yield node.input[1], -1 if is_transposed(node) else -2
        elif node.op_type == "ConvTranspose":
            yield node.input[1], 0

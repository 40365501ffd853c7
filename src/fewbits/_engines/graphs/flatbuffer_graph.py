"""What TFLite and Circle share: Circle's schema is a fork of TFLite's, and both unpack into objects of one shape."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fewbits._architectures.exported_names import scope_in
from fewbits._engines.graphs.graph import Graph, Operator, Port, Role, Tensor
from fewbits._engines.graphs.grid import DynamicGrid, Grid

#: Stands for an optional operand that was left out.
_ABSENT = -1
_ROLES = {
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), Role.CONVERSION),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D", "TRANSPOSE_CONV"), Role.PRODUCT),
    **dict.fromkeys(("FULLY_CONNECTED", "BATCH_MATMUL"), Role.PRODUCT),
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"), Role.CLAMP),
    **dict.fromkeys(("ADD", "MUL"), Role.AFFINE),
    **dict.fromkeys(("SHAPE", "RANK"), Role.SHAPE),
    **dict.fromkeys(("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", "MULTINOMIAL"), Role.RANDOM),
}
_INTEGER_TYPE = re.compile(r"(?P<unsigned>U?)INT(?P<bits>\d+)")
_NUMPY_TYPE = re.compile(r"BOOL|FLOAT(16|32|64)|U?INT(8|16|32|64)")


class FlatbufferGraph(Graph):
    """The first subgraph of a model. `operator_types` are its operators', and `tensor_types` is the schema's enum."""

    def __init__(self, model: Any, label: str, operator_types: Sequence[str], tensor_types: type) -> None:
        self.label = label
        self.model = model
        self.subgraph = model.subgraphs[0]
        self.type_names = names_in_enum(tensor_types)
        self.names = _unique_names(self.subgraph.tensors or ())
        self.indices = {name: index for index, name in enumerate(self.names)}
        records = dict(zip(self.names, self.subgraph.tensors or (), strict=True))
        self.tensors: dict[str, Tensor] = {name: self._tensor(record) for name, record in records.items()}
        stored = {name: record for name, record in records.items() if _size(model.buffers[record.buffer].data)}
        self.constants = {name: tuple(integers(record.shape)) for name, record in stored.items()}
        nodes = zip(self.subgraph.operators or (), operator_types, strict=True)
        self.operators = [self._operator(node, operator_type) for node, operator_type in nodes]

        for operator in (operator for operator in self.operators if operator.type == "DEQUANTIZE"):
            # These floats lie on the grid of their codes.
            for codes, result in zip(operator.inputs, operator.outputs, strict=False):
                self.tensors[result] = self.tensors[result]._replace(grid=self.tensors[codes].grid)

        signatures = model.signatureDefs or ()
        own = next((signature for signature in signatures if signature.subgraphIndex == 0), None)
        self.inputs = self._ports(self.subgraph.inputs, own.inputs if own else None)
        self.outputs = self._ports(self.subgraph.outputs, own.outputs if own else None)
        self.other_signatures = [text(other.signatureKey) for other in signatures if other.subgraphIndex != 0]

    def dtype_of(self, type_name: str, grid: Grid | None) -> np.dtype[Any] | None:
        """Return the dtype of the runtime's arrays for a tensor."""
        return np.dtype(type_name.lower()) if _NUMPY_TYPE.fullmatch(type_name) else None

    def dynamic_grid_of(self, node: Any, operator_type: str, inputs: tuple[str, ...]) -> DynamicGrid | None:
        return None

    def cut(self, operators: list[Operator], inputs: list[str], outputs: list[str]) -> Any:
        """Return a model of only these operators and the constants that they need. It shares their bytes."""
        places: dict[int, int] = {}

        def renumbered(indices: Any) -> list[int]:
            kept = integers(indices)
            return [index if index == _ABSENT else places.setdefault(index, len(places)) for index in kept]

        subgraph = copy.copy(self.subgraph)
        subgraph.inputs = renumbered([self.indices[name] for name in inputs])
        subgraph.outputs = renumbered([self.indices[name] for name in outputs])
        subgraph.operators = [copy.copy(operator.node) for operator in operators]
        for node in subgraph.operators:
            node.inputs = renumbered(node.inputs)
            node.outputs = renumbered(node.outputs)
            node.intermediates = renumbered(node.intermediates)
        subgraph.tensors = []
        while len(subgraph.tensors) < len(places):
            added = [self.subgraph.tensors[index] for index in list(places)[len(subgraph.tensors) :]]
            subgraph.tensors += [_with_block_scales(record, renumbered) for record in added]

        model = type(self.model)()
        model.version = self.model.version
        model.operatorCodes = self.model.operatorCodes
        model.subgraphs = [subgraph, *self._called_subgraphs(subgraph)]
        # By convention the first buffer is empty, and tensors without values point to it.
        model.buffers = [type(self.model.buffers[0])()]
        for each in model.subgraphs:
            each.tensors = [self._with_buffer_in(model, record) for record in each.tensors or ()]
        return model

    def _called_subgraphs(self, caller: Any) -> list[Any]:
        """Return the other subgraphs at their old places, with an empty one for each that the caller never reaches."""
        subgraphs = self.model.subgraphs
        reached = set()
        waiting = list(_subgraphs_called_by(caller))
        while waiting:
            index = waiting.pop()
            if index not in reached:
                reached.add(index)
                waiting += _subgraphs_called_by(subgraphs[index])
        places = range(1, max(reached, default=0) + 1)
        return [copy.copy(subgraphs[index]) if index in reached else _emptied(subgraphs[index]) for index in places]

    def _with_buffer_in(self, model: Any, record: Any) -> Any:
        buffer = self.model.buffers[record.buffer]
        record = copy.copy(record)
        record.buffer = 0
        if _size(buffer.data):
            record.buffer = len(model.buffers)
            model.buffers.append(buffer)
        return record

    def _tensor(self, record: Any) -> Tensor:
        type_name = self.type_names.get(record.type, "")
        grid = _grid(record.quantization, type_name)
        return Tensor(self.dtype_of(type_name, grid), grid)

    def _operator(self, node: Any, operator_type: str) -> Operator:
        inputs = tuple(self.names[index] for index in integers(node.inputs) if index != _ABSENT)
        outputs = tuple(self.names[index] for index in integers(node.outputs) if index != _ABSENT)
        role = _ROLES.get(operator_type, Role.OTHER)
        scope = _scope_of(outputs[0]) if outputs else ""
        dynamic_grid = self.dynamic_grid_of(node, operator_type, inputs)
        return Operator(operator_type, operator_type, role, "", scope, inputs, outputs, node, dynamic_grid)

    def _ports(self, indices: Any, signature: Any) -> list[Port]:
        known_as = {entry.tensorIndex: text(entry.name) for entry in signature or ()}
        ports = []
        for index in integers(indices):
            record = self.subgraph.tensors[index]
            lengths = integers(record.shapeSignature) or integers(record.shape)
            shape = tuple(length if length >= 0 else None for length in lengths)
            ports.append(Port(self.names[index], known_as.get(index, self.names[index]), shape))
        return ports


def check_indices(model: Any, label: str) -> None:
    """Refuse a model that points to a tensor, buffer, operator or subgraph that it lacks."""

    def check(indices: Iterable[int], table: Any, what: str) -> None:
        if not all(0 <= index < _size(table) for index in indices):
            raise ValueError(f"{label} is damaged: it points to {what} that it lacks")

    check([0], model.subgraphs, "a subgraph")
    for subgraph in model.subgraphs:
        nodes = subgraph.operators or ()
        check([0, *(record.buffer for record in subgraph.tensors or ())], model.buffers, "a buffer")
        check((node.opcodeIndex for node in nodes), model.operatorCodes, "an operator")
        check(_subgraphs_called_by(subgraph), model.subgraphs, "a subgraph")
        vectors = [vector for node in nodes for vector in (node.inputs, node.outputs, node.intermediates)]
        operands = [index for vector in vectors for index in integers(vector) if index != _ABSENT]
        check([*operands, *integers(subgraph.inputs), *integers(subgraph.outputs)], subgraph.tensors, "a tensor")


def names_in_enum(enum: type) -> Mapping[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


def integers(vector: Any) -> list[int]:
    return [] if vector is None else [int(number) for number in vector]


def text(name: bytes | str | None) -> str:
    return name.decode(errors="replace") if isinstance(name, bytes) else name or ""


def _size(vector: Any) -> int:
    return 0 if vector is None else len(vector)


def _unique_names(records: Sequence[Any]) -> list[str]:
    """The formats know a tensor by its number, so names may repeat or be missing."""
    names = [text(record.name) for record in records]
    counts = Counter(names)
    return [name if name and counts[name] == 1 else f"{name}#{index}" for index, name in enumerate(names)]


def _scope_of(output: str) -> str:
    """TensorFlow names a fused operator's output after all its parts. The product's path is the layer's."""
    paths = output.split(";")
    products = [path for path in paths if re.search(r"/(conv|depthwise|matmul)\w*$", path, re.IGNORECASE)]
    return scope_in((products or paths)[0])


def _grid(quantization: Any, type_name: str) -> Grid | None:
    integer = _INTEGER_TYPE.fullmatch(type_name)
    if integer is None or quantization is None or not _size(quantization.scale):
        return None
    scales = np.asarray(quantization.scale, np.float32)
    zero_points = np.asarray(integers(quantization.zeroPoint) or [0], np.float32)
    codes = 2.0 ** int(integer["bits"])
    lowest = 0.0 if integer["unsigned"] else -codes / 2
    return Grid(scales, zero_points, quantization.quantizedDimension, lowest, lowest + codes - 1)


def _with_block_scales(record: Any, renumbered: Callable[[Any], list[int]]) -> Any:
    """A weight that is quantized in blocks points to the tensors of its scales and zero points."""
    details = getattr(record.quantization, "details", None)
    if not hasattr(details, "blockSize"):
        return record
    record = copy.deepcopy(record)
    details = record.quantization.details
    details.scales, details.zeroPoints = renumbered([details.scales, details.zeroPoints])
    return record


def _subgraphs_called_by(subgraph: Any) -> Iterator[int]:
    for node in subgraph.operators or ():
        for options in (node.builtinOptions, getattr(node, "builtinOptions2", None)):
            for field, value in getattr(options, "__dict__", {}).items():
                if re.search("subgraph", field, re.IGNORECASE):
                    yield from integers(np.ravel(value))


def _emptied(subgraph: Any) -> Any:
    empty = type(subgraph)()
    empty.inputs = []
    empty.outputs = []
    empty.operators = []
    return empty

"""An ONNX model, run by onnxruntime.

The runtime gets only bytes from memory, so it opens no file and loads no library. It does not optimize a quantized
model: the least change in a sum flips codes, and with them the figures of small tensors.
"""

import graphlib
import heapq
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from fewbits._checkpoints.files.onnx_file import external_bytes, graphs_within, load_model
from fewbits._engines.graphs.graph import (
    Graph,
    Operator,
    Port,
    Role,
    Run,
    RunFailed,
    RunSettings,
    Values,
    operators_behind,
    producers_in,
)
from fewbits._engines.graphs.onnx_operators import operator_of, tensors_of

#: Bytes from which a constant goes to the runtime beside the model, where protobuf's limit of 2 GB does not apply.
_LARGE = 4096
#: The first version of ONNX in which an initializer need not be an input too.
_OLDEST_IR = 4
_FATAL_ONLY = 4
#: A part with more outputs than this is no single layer.
_MOST_FORMS = 8
_ERROR_PREFIX = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S+\.(cc|h):\d+ .*?\) (const )?(\[.*?\] )?")


class OnnxGraph(Graph):
    def __init__(self, path: Path, label: str) -> None:
        self.label = label
        model = load_model(path)
        _check_names(model, label)
        #: What every part of the model needs besides its graph.
        self._frame = onnx.ModelProto(ir_version=max(model.ir_version, _OLDEST_IR), opset_import=model.opset_import)
        self._initializers: dict[str, Any] = {}
        #: The bytes of the large ones, whose records only point here.
        self._contents: dict[str, NDArray[np.uint8]] = {}
        self._folded: set[str] = set()
        self._take_constants(path, model)
        self._frame.functions.extend(model.functions)

        given = [info for info in model.graph.input if info.name not in self._initializers]
        self.inputs = [_port(info) for info in given]
        self.outputs = [_port(info) for info in model.graph.output]
        # A copy of the nodes lets the parsed file, with its weights, leave memory.
        nodes = _in_running_order(onnx.GraphProto(node=model.graph.node).node, label)
        self._dtypes = self._inferred_dtypes(nodes, given)
        operators = [operator_of(node, _tensors_read(node), self._dtypes) for node in nodes]
        self.operators = [operator for operator in operators if operator.outputs]
        self.tensors = tensors_of(self.operators, self._dtypes, {})
        self._fold_constants()
        self.constants = {name: tuple(proto.dims) for name, proto in self._initializers.items()}
        vectors = {name: self._array(name) for name, shape in self.constants.items() if len(shape) < 2}
        self.tensors = tensors_of(self.operators, self._dtypes, vectors)

    def stored_values(self, name: str) -> NDArray[Any] | None:
        tensor = self.tensors[name]
        return tensor.decoded(self._array(name)) if tensor.is_real else None

    def compiled(self, operators: list[Operator], inputs: list[str], outputs: list[str], settings: RunSettings) -> Run:
        read = dict.fromkeys(name for operator in operators for name in operator.inputs)
        # As constants they would be repacked, and summed in another order than when the model is run as it is.
        folded = {name: self._array(name) for name in read if name in self._folded and name in self._contents}
        constants = [name for name in read if name in self._initializers and name not in folded]
        infos = [_info(name, onnx.helper.np_dtype_to_tensor_dtype(self._dtypes[name])) for name in (*inputs, *folded)]
        session = self._session([operator.node for operator in operators], infos, outputs, constants, settings)

        def run(values: Values) -> Values:
            try:
                return dict(zip(outputs, session.run(outputs, values | folded), strict=True))
            except Exception as error:  # Its errors have no common class.
                raise self._failure(error) from None

        return run

    def _take_constants(self, path: Path, model: Any) -> None:
        if model.graph.sparse_initializer:
            raise ValueError(f"{path} has sparse initializers, which fewbits cannot run")
        for proto in model.graph.initializer:
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                self._add_constant(proto, external_bytes(path, proto))
            else:
                self._add_constant(proto, np.frombuffer(proto.raw_data, np.uint8))
        for holder in (*model.graph.node, *model.functions):
            for proto in _tensors_within(holder):
                if proto.data_location == onnx.TensorProto.EXTERNAL:
                    proto.raw_data = external_bytes(path, proto).tobytes()
                    proto.data_location = onnx.TensorProto.DEFAULT
                    del proto.external_data[:]

    def _add_constant(self, proto: Any, content: NDArray[np.uint8]) -> None:
        record = onnx.TensorProto(name=proto.name, data_type=proto.data_type, dims=proto.dims)
        if content.size >= _LARGE:
            record.data_location = onnx.TensorProto.EXTERNAL
            record.external_data.add(key="location", value=f"constant{len(self._contents)}")
            self._contents[proto.name] = content
        elif content.size or proto.data_location == onnx.TensorProto.EXTERNAL:
            record.raw_data = content.tobytes()
        else:  # Its values are in a list of their type.
            record.CopyFrom(proto)
        self._initializers[proto.name] = record

    def _array(self, name: str) -> NDArray[Any]:
        record = self._initializers[name]
        if name not in self._contents:
            return np.asarray(onnx.numpy_helper.to_array(record))
        if self.tensors[name].dtype is not None:
            return self._contents[name].view(self._dtypes[name]).reshape(record.dims)
        packed = onnx.TensorProto(data_type=record.data_type, dims=record.dims, raw_data=self._contents[name].tobytes())
        return np.asarray(onnx.numpy_helper.to_array(packed))

    def _inferred_dtypes(self, nodes: list[Any], inputs: list[Any]) -> dict[str, np.dtype[Any]]:
        """Ask the runtime, which knows its own operators too, and refuses here any that it lacks."""
        small = [name for name in self._initializers if name not in self._contents]
        large = [self._initializers[name] for name in self._contents]
        # The weights' values do not matter yet.
        infos = [*inputs, *(_info(proto.name, proto.data_type, proto.dims) for proto in large)]
        outputs = [name for node in nodes for name in node.output if name]
        session = self._session(nodes, infos, outputs, small, RunSettings())
        types = {name: proto.data_type for name, proto in self._initializers.items()}
        for port in (*session.get_inputs(), *session.get_outputs()):
            if element := re.fullmatch(r"tensor\((\w+)\)", port.type):
                types[port.name] = onnx.TensorProto.DataType.Value(element[1].upper())
        return {name: onnx.helper.tensor_dtype_to_np_dtype(number) for name, number in types.items()}

    def _fold_constants(self) -> None:
        """Compute once what does not depend on the inputs, above all the dequantized weights."""
        fixed = set(self._initializers)
        read = []
        for operator in self.operators:
            if fixed.issuperset(operator.inputs) and operator.role is not Role.RANDOM:
                fixed.update(operator.outputs)
            else:
                read += [name for name in operator.inputs if name in fixed]
        wanted = [name for name in dict.fromkeys(read) if name not in self._initializers]
        wanted = [name for name in wanted if self.tensors[name].dtype is not None]
        if not wanted:
            return
        behind = operators_behind(wanted, producers_in(self.operators))
        run = self.compiled([operator for operator in self.operators if operator in behind], [], wanted, RunSettings())
        for name, array in run({}).items():
            data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            proto = onnx.TensorProto(name=name, data_type=data_type, dims=array.shape, raw_data=b"")
            self._add_constant(proto, array.reshape(-1).view(np.uint8))
            self._folded.add(name)
        outputs = [port.tensor for port in self.outputs]
        needed = operators_behind(outputs, producers_in(self.operators), known=self._initializers)
        self.operators = [operator for operator in self.operators if operator in needed]

    def _session(
        self, nodes: list[Any], inputs: list[Any], outputs: list[str], constants: list[str], settings: RunSettings
    ) -> Any:
        model = onnx.ModelProto()
        model.CopyFrom(self._frame)
        model.graph.name = "part"
        model.graph.node.extend(nodes)
        model.graph.input.extend(inputs)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        model.graph.initializer.extend(self._initializers[name] for name in constants)

        options = onnxruntime.SessionOptions()
        if not settings.may_optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = settings.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # An arena spares a whole model its page faults, but each of hundreds of layers would hold on to one.
        options.enable_cpu_mem_arena = len(outputs) > _MOST_FORMS
        if large := [name for name in constants if name in self._contents]:
            locations = [self._initializers[name].external_data[0].value for name in large]
            contents = [self._contents[name] for name in large]
            options.add_external_initializers_from_files_in_memory(locations, contents, list(map(len, contents)))
        try:
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> RunFailed:
        cause = " ".join(_ERROR_PREFIX.sub("", str(error)).split())
        return RunFailed(f"onnxruntime cannot run {self.label}: {cause}")


def _check_names(model: Any, label: str) -> None:
    """protobuf hands over bytes where a name is not UTF-8."""
    for graph in graphs_within(model.graph):
        names = [entry.name for entry in (*graph.input, *graph.output, *graph.initializer)]
        for node in graph.node:
            names += [node.name, node.op_type, node.domain, *node.input, *node.output]
            names += [attribute.name for attribute in node.attribute]
        if not all(isinstance(name, str) for name in names):
            raise ValueError(f"{label} is damaged: a name in it is not UTF-8")


def _info(name: str, data_type: int, shape: Any = None) -> Any:
    return onnx.helper.make_tensor_value_info(name, data_type, shape)


def _port(info: Any) -> Port:
    tensor_type = info.type.tensor_type
    if not tensor_type.HasField("shape"):
        return Port(info.name, info.name, None)
    shape = tuple(length.dim_value if length.dim_value > 0 else None for length in tensor_type.shape.dim)
    return Port(info.name, info.name, shape)


def _tensors_within(message: Any) -> Iterator[Any]:
    """Yield every stored tensor of a node or a function, wherever the format allows one."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _tensors_within(child)


def _tensors_read(node: Any) -> list[str]:
    """List a node's inputs, and the tensors from outside that its subgraphs read."""
    read = list(node.input)
    defined = {""}
    for attribute in node.attribute:
        for graph in graphs_within(attribute.g) if attribute.HasField("g") else ():
            defined.update(entry.name for entry in (*graph.input, *graph.initializer))
            defined.update(name for inner in graph.node for name in inner.output)
            read += [name for inner in graph.node for name in inner.input]
            read += [output.name for output in graph.output]
    return [name for name in read if name not in defined]


def _in_running_order(nodes: Any, label: str) -> list[Any]:
    """Keep the file's order wherever it is valid. Some quantizers append their nodes at the end."""
    places = {name: place for place, node in enumerate(nodes) for name in node.output}
    needs = {
        place: [places[name] for name in _tensors_read(node) if name in places] for place, node in enumerate(nodes)
    }
    sorter = graphlib.TopologicalSorter(needs)
    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise ValueError(f"{label} is damaged: its nodes form a circle") from None
    ordered = []
    ready: list[int] = []
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        place = heapq.heappop(ready)
        ordered.append(nodes[place])
        sorter.done(place)
    return ordered

"""A TFLite model, run by LiteRT."""

import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

from fewbits._engines.graphs.flatbuffer_graph import FlatbufferGraph, check_indices, names_in_enum, text
from fewbits._engines.graphs.graph import Operator, Run, RunFailed, RunSettings, Values
from fewbits._engines.graphs.grid import DynamicGrid

_IDENTIFIER = b"TFL3"
_ALIGNMENT = 16
#: The most that one flatbuffer can hold, less room for the graph.
_LARGEST = 2_000_000_000
#: Operators that carry values from one sample over to the next, or set them up once.
_STATEFUL = ("VAR_HANDLE", "CALL_ONCE", "HASHTABLE")


class TfliteGraph(FlatbufferGraph):
    def __init__(self, path: Path, label: str) -> None:
        model = _unpacked(path)
        check_indices(model, label)
        super().__init__(model, label, _operator_types(model, label), schema.TensorType)
        # Whatever the runtime lacks is refused now.
        inputs = [port.tensor for port in self.inputs]
        outputs = [port.tensor for port in self.outputs]
        with self._failures_named():
            self._interpreter(self.operators, inputs, outputs, 1).allocate_tensors()

    def dynamic_grid_of(self, node: Any, operator_type: str, inputs: tuple[str, ...]) -> DynamicGrid | None:
        """A product of floats and quantized weights quantizes those floats."""
        tensors = [self.tensors[name] for name in inputs[:2]]
        if len(tensors) < 2 or tensors[0].grid is not None or not tensors[0].is_real:
            return None
        if self.type_names[self.subgraph.tensors[self.indices[inputs[1]]].type].startswith("FLOAT"):
            return None
        if operator_type in ("FULLY_CONNECTED", "BATCH_MATMUL"):
            return DynamicGrid(-1, is_symmetric=not getattr(node.builtinOptions, "asymmetricQuantizeInputs", False))
        return DynamicGrid(1, is_symmetric=False) if operator_type.endswith("CONV_2D") else None

    def stored_values(self, name: str) -> NDArray[Any] | None:
        record = self.subgraph.tensors[self.indices[name]]
        tensor = self.tensors[name]
        if not tensor.is_real or record.sparsity is not None:
            return None
        content = self.model.buffers[record.buffer].data
        return tensor.decoded(content.view(tensor.dtype).reshape(self.constants[name]))

    def compiled(self, operators: list[Operator], inputs: list[str], outputs: list[str], settings: RunSettings) -> Run:
        with self._failures_named():
            interpreter = self._interpreter(operators, inputs, outputs, settings.threads)
        input_places = [entry["index"] for entry in interpreter.get_input_details()]
        output_places = [entry["index"] for entry in interpreter.get_output_details()]
        running = threading.Lock()

        def run(values: Values) -> Values:
            with running, self._failures_named():
                # These two do nothing while the shapes stay the same.
                for name, place in zip(inputs, input_places, strict=True):
                    interpreter.resize_tensor_input(place, values[name].shape)
                interpreter.allocate_tensors()
                # A recurrent operator would start from the last sample's state.
                interpreter.reset_all_variables()
                for name, place in zip(inputs, input_places, strict=True):
                    interpreter.set_tensor(place, values[name])
                interpreter.invoke()
                return dict(zip(outputs, map(interpreter.get_tensor, output_places), strict=True))

        return run

    def _interpreter(self, operators: list[Operator], inputs: list[str], outputs: list[str], threads: int) -> Any:
        model = self.cut(operators, inputs, outputs)
        builder = _AligningBuilder(sum(len(buffer.data) for buffer in model.buffers[1:]) + 4096)
        builder.Finish(model.Pack(builder), _IDENTIFIER)
        # A delegate would fuse operators, and its arithmetic would differ from one device to the next.
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        return Interpreter(
            model_content=bytes(builder.Output()), num_threads=threads, experimental_op_resolver_type=kernels
        )

    @contextmanager
    def _failures_named(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            cause = " ".join(str(error).replace("Node number", " Node number").split())
            raise RunFailed(f"LiteRT cannot run {self.label}: {cause}") from None


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """The schema asks for aligned weights, which its Python code does not give."""

    def CreateNumpyVector(self, vector: NDArray[Any]) -> Any:
        self.Prep(_ALIGNMENT, vector.nbytes)
        return super().CreateNumpyVector(vector)


def _unpacked(path: Path) -> Any:
    if path.stat().st_size > _LARGEST:
        raise ValueError(f"{path} is over 2 GB, which is the limit for a TFLite model")
    content = path.read_bytes()
    if content[4:8] != _IDENTIFIER:
        raise ValueError(f"{path} is not a TFLite model")
    try:
        model = schema.ModelT.InitFromPackedBuf(content)
        for buffer in model.buffers:
            # The values may follow the flatbuffer, in the same file.
            if buffer.offset > 1:
                buffer.data = np.frombuffer(content, np.uint8, buffer.size, buffer.offset)
                buffer.offset = 0
                buffer.size = 0
    except (struct.error, TypeError, ValueError, IndexError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None
    if model.externalBuffers:
        raise ValueError(f"{path} keeps weights in other files, which fewbits does not follow")
    return model


def _operator_types(model: Any, label: str) -> list[str]:
    """List those of the first subgraph, and refuse any in the file that must not be run."""
    builtins = names_in_enum(schema.BuiltinOperator)
    types = []
    for code in model.operatorCodes or ():
        number = max(code.builtinCode, code.deprecatedBuiltinCode)
        types.append(text(code.customCode) or builtins.get(number, f"number {number}"))
    for used in (types[node.opcodeIndex] for subgraph in model.subgraphs for node in subgraph.operators or ()):
        # For TensorFlow's own operators, LiteRT would look for a library to load.
        if used.startswith(("Flex", "number ")):
            raise ValueError(f"LiteRT cannot run {label}: it lacks the operator {used}")
        if used in _STATEFUL:
            raise ValueError(f"{label} keeps state between runs ({used}), so its layers cannot be run alone")
    return [types[node.opcodeIndex] for node in model.subgraphs[0].operators or ()]

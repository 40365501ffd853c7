"""A Circle model, run by tico.

tico has no integer arithmetic. Like visq, it fake-quantizes: it computes in floats, with the weights dequantized, and
rounds each activation with its stored parameters.
"""

from pathlib import Path
from typing import Any

import numpy as np
from circle_schema import circle as schema
from numpy.typing import NDArray
from tico.circle.document import CircleDocument
from tico.circle.errors import CircleError
from tico.circle.runtime import CircleProgram, CircleReferenceRuntime, ExecutionMode, default_kernel_registry

from fewbits._engines.graphs.flatbuffer_graph import FlatbufferGraph, check_indices
from fewbits._engines.graphs.graph import Operator, Run, RunFailed, RunSettings, Values
from fewbits._engines.graphs.grid import Grid
from fewbits._words import cause_of


class CircleGraph(FlatbufferGraph):
    def __init__(self, path: Path, label: str) -> None:
        self.label = label
        self._kernels = default_kernel_registry()
        try:
            document = CircleDocument.from_bytes(path.read_bytes())
            check_indices(document.model, label)
            self._program = CircleProgram(document)
            for operator in self._program.operators:
                if operator.custom_code or not self._kernels.supports(operator.builtin_code):
                    raise ValueError(f"tico cannot run {label}: it lacks the operator {operator.name}")
            CircleReferenceRuntime(self._program, registry=self._kernels)
        except CircleError as error:
            raise self._failure(error) from None
        operator_types = [operator.name for operator in self._program.operators]
        super().__init__(document.model, label, operator_types, schema.TensorType.TensorType)

    def dtype_of(self, type_name: str, grid: Grid | None) -> np.dtype[Any] | None:
        return super().dtype_of(type_name, grid) if grid is None else np.dtype(np.float32)

    def stored_values(self, name: str) -> NDArray[Any] | None:
        stored = self._program.tensor(self.indices[name]).constant
        tensor = self.tensors[name]
        if stored is None or not tensor.is_real:
            return None
        return tensor.decoded(stored) if tensor.grid is None else tensor.grid.decoded(stored)

    def compiled(self, operators: list[Operator], inputs: list[str], outputs: list[str], settings: RunSettings) -> Run:
        document = CircleDocument(self.cut(operators, inputs, outputs))
        runtime = CircleReferenceRuntime(document, registry=self._kernels, verify=False)

        def run(values: Values) -> Values:
            try:
                result = runtime.run([values[name] for name in inputs], mode=ExecutionMode.FAKE_QUANTIZE)
            except CircleError as error:
                raise self._failure(error) from None
            return dict(zip(outputs, result.outputs, strict=True))

        return run

    def _failure(self, error: Exception) -> RunFailed:
        return RunFailed(f"tico cannot run {self.label}: {cause_of(error)}")

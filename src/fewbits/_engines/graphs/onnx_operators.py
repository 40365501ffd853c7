"""What ONNX's operators, and onnxruntime's own, say about their tensors."""

import re
from typing import Any

import numpy as np

from fewbits._checkpoints.files.onnx_names import scope_of
from fewbits._engines.graphs.graph import Operator, Role, Tensor
from fewbits._engines.graphs.grid import DynamicGrid
from fewbits._engines.graphs.onnx_grids import INTEGER_PRODUCTS, Dtypes, Parameters, grids_of

_KINDS = {
    "Conv": re.compile(r"(QLinear|Fused)?Conv(Integer)?"),
    "MatMul": re.compile(r"\w*(MatMul|Gemm)\w*"),
}
_ROLES = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), Role.CONVERSION),
    **dict.fromkeys(("Conv", "ConvTranspose", "MatMul"), Role.PRODUCT),
    **dict.fromkeys(("Relu", "Clip"), Role.CLAMP),
    **dict.fromkeys(("Add", "Mul", "BatchNormalization", "Identity", "Dropout"), Role.AFFINE),
    **dict.fromkeys(("Shape", "Size"), Role.SHAPE),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"), Role.RANDOM),
    **dict.fromkeys(("Bernoulli", "Multinomial"), Role.RANDOM),
}


def operator_of(node: Any, inputs: list[str], dtypes: Dtypes) -> Operator:
    """`inputs` are the node's own, and the tensors that its subgraphs read."""
    kind = next((kind for kind, types in _KINDS.items() if types.fullmatch(node.op_type)), None)
    kind = kind or node.op_type.removeprefix("QLinear")
    role = _ROLES.get(kind, Role.OTHER)
    outputs = tuple(name for name in node.output if name)
    if kind == "Cast" and _keeps_meaning(dtypes.get(inputs[0]), dtypes.get(outputs[0])):
        role = Role.CONVERSION
    dynamic_grid = DynamicGrid(0, is_symmetric=False) if node.op_type.startswith("DynamicQuantize") else None
    return Operator(
        type=node.op_type,
        kind=kind,
        role=role,
        name=node.name,
        scope=scope_of(node),
        inputs=tuple(inputs),
        outputs=outputs,
        node=node,
        dynamic_grid=dynamic_grid,
        lacks_bias=node.op_type in ("MatMul", "MatMulInteger", "QLinearMatMul"),
    )


def tensors_of(operators: list[Operator], dtypes: Dtypes, parameters: Parameters) -> dict[str, Tensor]:
    grids = grids_of(operators, dtypes, parameters)
    scratch = _scratch(operators)
    tensors = {}
    for operator in operators:
        tensors.update(dict.fromkeys((*operator.inputs, *operator.outputs), Tensor(None)))
    for name, dtype in dtypes.items():
        # onnxruntime takes and gives only NumPy's own dtypes.
        is_numeric = dtype.kind in "biuf" and dtype.type.__module__ == "numpy"
        tensors[name] = Tensor(dtype if is_numeric else None, grids.get(name), name in scratch)
    return tensors


def _keeps_meaning(source: np.dtype[Any] | None, result: np.dtype[Any] | None) -> bool:
    """Whether a cast is between floats, or changes nothing. torch puts one of those after each QuantizeLinear."""
    if source is None or result is None:
        return False
    return source == result or ("float" in source.name and "float" in result.name)


def _scratch(operators: list[Operator]) -> set[str]:
    """Find the floats within a dynamically quantized product: its scales, and its sums before they are scaled."""
    scales: set[str] = set()
    sums: set[str] = set()
    for operator in operators:
        if operator.type == "DynamicQuantizeLinear":
            scales.update(operator.outputs[1:2])
        elif operator.type in INTEGER_PRODUCTS or (operator.type == "Cast" and operator.inputs[0] in sums):
            sums.update(operator.outputs)
        elif operator.type == "Mul" and scales.intersection(operator.inputs) and sums.isdisjoint(operator.inputs):
            scales.update(operator.outputs)
    return scales | sums

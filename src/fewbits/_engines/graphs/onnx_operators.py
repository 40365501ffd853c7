"""What ONNX's operators, and onnxruntime's own, say about their tensors."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fewbits._engines.graphs.graph import Operator, Role, Tensor, producers_in
from fewbits._engines.graphs.grid import DynamicGrid, Grid
from fewbits._engines.graphs.layer_names import scope_in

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
_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
#: The places of a weight's codes, scales and zero points among the operands.
_FUSED_PRODUCTS = {"DynamicQuantizeMatMul": (1, 2, 3), "MatMulIntegerToFloat": (1, 3, 5)}
#: Where torch's exporter lists the modules around a node, from the whole model inwards, and then the node's name.
_NAME_SCOPES = "pkg.torch.onnx.name_scopes"

#: The dtype of each tensor, narrow ones too. Sequences and the like have none.
Dtypes = Mapping[str, np.dtype[Any]]
#: The small constants, which scales and zero points are among.
Parameters = Mapping[str, NDArray[Any]]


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
        scope=_scope_of(node),
        inputs=tuple(inputs),
        outputs=outputs,
        node=node,
        dynamic_grid=dynamic_grid,
        lacks_bias=node.op_type in ("MatMul", "MatMulInteger", "QLinearMatMul"),
    )


def tensors_of(operators: list[Operator], dtypes: Dtypes, parameters: Parameters) -> dict[str, Tensor]:
    grids = _grids(operators, dtypes, parameters)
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


def _scope_of(node: Any) -> str:
    for entry in node.metadata_props:
        if entry.key == _NAME_SCOPES:
            return str(next(reversed(re.findall(r"'([^']*)',", entry.value)), ""))
    return scope_in(node.name)


def _scratch(operators: list[Operator]) -> set[str]:
    """Find the floats within a dynamically quantized product: its scales, and its sums before they are scaled."""
    scales: set[str] = set()
    sums: set[str] = set()
    for operator in operators:
        if operator.type == "DynamicQuantizeLinear":
            scales.update(operator.outputs[1:2])
        elif operator.type in _INTEGER_PRODUCTS or (operator.type == "Cast" and operator.inputs[0] in sums):
            sums.update(operator.outputs)
        elif operator.type == "Mul" and scales.intersection(operator.inputs) and sums.isdisjoint(operator.inputs):
            scales.update(operator.outputs)
    return scales | sums


def _grids(operators: list[Operator], dtypes: Dtypes, parameters: Parameters) -> dict[str, Grid]:
    written: dict[str, Grid] = {}
    read: dict[str, Grid] = {}
    late_scales = _scales_of_integer_products(operators, parameters)
    for operator in operators:
        for name, codes, scale, zero_point, axis in _stated_grids(operator, dtypes, parameters, late_scales):
            grid = _grid(dtypes.get(codes), parameters.get(scale), parameters.get(zero_point), axis)
            if grid is not None:
                (written if name in operator.outputs else read).setdefault(name, grid)
    # Codes mean what the operator that reads them takes them for.
    grids = written | read

    # Pooling, reshaping and the like pass codes on without stating their grid.
    for operator in [*reversed(operators), *operators]:
        if operator.role is not Role.OTHER or operator.type.startswith("Q") or not operator.inputs:
            continue
        dtype = dtypes.get(operator.inputs[0])
        if dtype is None or dtype.kind not in "iu":
            continue
        passed = [name for name in (*operator.inputs, *operator.outputs) if name in dtypes and dtypes[name] == dtype]
        if grid := next((grids[name] for name in passed if name in grids and grids[name].scale), None):
            grids.update({name: grid for name in passed if name not in grids})
    return grids


def _scales_of_integer_products(operators: list[Operator], parameters: Parameters) -> dict[str, str]:
    """Find each one's weight's scale, by its output. Its sums are cast, and multiplied by the product of two scales."""
    producers = producers_in(operators)
    scales = {}
    for scaling in (operator for operator in operators if operator.type == "Mul"):
        factors = {producers[name].type: producers[name] for name in scaling.inputs if name in producers}
        if factors.keys() == {"Cast", "Mul"}:
            scales[factors["Cast"].inputs[0]] = next((name for name in factors["Mul"].inputs if name in parameters), "")
    return scales


def _stated_grids(
    operator: Operator, dtypes: Dtypes, parameters: Parameters, late_scales: Mapping[str, str]
) -> Iterator[tuple[str, str, str, str, int]]:
    """Yield each tensor that has a grid, the tensor of its codes, its scales, its zero points, and their axis."""
    attributes = {attribute.name: attribute.i for attribute in operator.node.attribute}
    operands = list(operator.node.input)
    output = operator.outputs[0]
    if operator.type in ("QuantizeLinear", "DequantizeLinear"):
        source, scale, zero_point = (*operands, "")[:3]
        codes = output if operator.type == "QuantizeLinear" else source
        if not attributes.get("block_size"):
            yield codes, codes, scale, zero_point, attributes.get("axis", 1)
            yield output, codes, scale, zero_point, attributes.get("axis", 1)
        return

    channel_axis = 0 if operator.kind == "Conv" or attributes.get("transB") else -1
    if operator.type in _INTEGER_PRODUCTS:
        weight, _, zero_point = (*operands, "", "")[1:4]
        yield weight, weight, late_scales.get(output, ""), zero_point, channel_axis
    elif operator.type in _FUSED_PRODUCTS:
        weight, scale, zero_point = ((*operands, "", "")[place] for place in _FUSED_PRODUCTS[operator.type])
        yield weight, weight, scale, zero_point, channel_axis
    elif operator.type.startswith("QLinear") or operator.type == "QGemm":
        # Each operand's codes are followed by their scale and zero point. The output's two stand alone.
        zero_points = set()
        for place, scale in enumerate(operands):
            if scale not in parameters or parameters[scale].dtype.kind != "f":
                continue
            zero_points.add(place + 1)
            before = operands[place - 1] if place > 0 and place - 1 not in zero_points else ""
            is_operand = before in dtypes and dtypes[before].itemsize <= 2
            codes = before if is_operand else output
            yield codes, codes, scale, (*operands, "")[place + 1], channel_axis


def _grid(
    dtype: np.dtype[Any] | None, scales: NDArray[Any] | None, zero_points: NDArray[Any] | None, axis: int
) -> Grid | None:
    if dtype is None or scales is None or scales.ndim > 1:
        return None
    scales = scales.astype(np.float32)
    zero_points = np.zeros_like(scales) if zero_points is None else zero_points.astype(np.float32)
    if "int" in dtype.name:
        limits = ml_dtypes.iinfo(dtype)
        return Grid(scales, zero_points, axis, limits.min, limits.max)
    largest = float(ml_dtypes.finfo(dtype).max)
    return Grid(scales, zero_points, axis, -largest, largest, dtype)

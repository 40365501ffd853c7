"""Finding the grids of an ONNX graph's quantized tensors. Its operators state them, each in its own way."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fewbits._engines.graphs.graph import Operator, Role, producers_in
from fewbits._engines.graphs.grid import Grid

#: The dtype of each tensor, narrow ones too. Sequences and the like have none.
Dtypes = Mapping[str, np.dtype[Any]]
#: The small constants, which scales and zero points are among.
Parameters = Mapping[str, NDArray[Any]]

INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
#: The places of a weight's codes, scales and zero points among the operands.
_FUSED_PRODUCTS = {"DynamicQuantizeMatMul": (1, 2, 3), "MatMulIntegerToFloat": (1, 3, 5)}


class _Stated(NamedTuple):
    """The names of the tensors that make up a grid, and the axis along which its scales run."""

    codes: str
    scales: str
    zero_points: str
    axis: int


def grids_of(operators: list[Operator], dtypes: Dtypes, parameters: Parameters) -> dict[str, Grid]:
    written: dict[str, Grid] = {}
    read: dict[str, Grid] = {}
    late_scales = _scales_of_integer_products(operators, parameters)
    for operator in operators:
        for stated in _stated_by(operator, dtypes, parameters, late_scales):
            grid = _grid(stated, dtypes, parameters)
            if grid is None:
                continue
            if stated.codes in operator.outputs:
                written[stated.codes] = grid
            else:
                read.setdefault(stated.codes, grid)
            if operator.type == "DequantizeLinear":
                written[operator.outputs[0]] = grid
    # Codes mean what the operator that reads them takes them for.
    grids = written | read
    for operator in [*reversed(operators), *operators]:
        grids |= _passed_on(operator, dtypes, grids)
    return grids


def _stated_by(
    operator: Operator, dtypes: Dtypes, parameters: Parameters, late_scales: Mapping[str, str]
) -> Iterator[_Stated]:
    attributes = {attribute.name: attribute.i for attribute in operator.node.attribute}
    # Optional operands at the end may be missing.
    operands = [*operator.node.input, "", "", ""]
    output = operator.outputs[0]
    channel_axis = 0 if operator.kind == "Conv" or attributes.get("transB") else -1
    if operator.type in ("QuantizeLinear", "DequantizeLinear"):
        codes = output if operator.type == "QuantizeLinear" else operands[0]
        if not attributes.get("block_size"):
            yield _Stated(codes, operands[1], operands[2], attributes.get("axis", 1))
    elif operator.type in INTEGER_PRODUCTS:
        yield _Stated(operands[1], late_scales.get(output, ""), operands[3], channel_axis)
    elif operator.type in _FUSED_PRODUCTS:
        codes, scales, zero_points = (operands[place] for place in _FUSED_PRODUCTS[operator.type])
        yield _Stated(codes, scales, zero_points, channel_axis)
    elif operator.type.startswith("QLinear") or operator.type == "QGemm":
        # Each operand's codes are followed by their scale and zero point. The output's two stand alone.
        places = [place for place, name in enumerate(operands) if name in parameters and dtypes[name].kind == "f"]
        for place in places:
            before = operands[place - 1]
            follows_zero_point = place - 2 in places
            # A QGemm's bias, in int32, comes just before the output's scale.
            follows_codes = not follows_zero_point and before in dtypes and dtypes[before].itemsize <= 2
            yield _Stated(before if follows_codes else output, operands[place], operands[place + 1], channel_axis)


def _scales_of_integer_products(operators: list[Operator], parameters: Parameters) -> dict[str, str]:
    """Find each one's weight's scale, by its output. Its sums are cast, and multiplied by the product of two scales."""
    producers = producers_in(operators)
    scales = {}
    for scaling in (operator for operator in operators if operator.type == "Mul"):
        factors = {producers[name].type: producers[name] for name in scaling.inputs if name in producers}
        if factors.keys() == {"Cast", "Mul"}:
            sums = factors["Cast"].inputs[0]
            scales[sums] = next((name for name in factors["Mul"].inputs if name in parameters), "")
    return scales


def _passed_on(operator: Operator, dtypes: Dtypes, grids: Mapping[str, Grid]) -> dict[str, Grid]:
    """Pooling, reshaping and the like move codes without stating their grid. Return it for those that lack it."""
    if operator.role is not Role.OTHER or operator.type.startswith("Q") or not operator.inputs:
        return {}
    dtype = dtypes.get(operator.inputs[0])
    if dtype is None or dtype.kind not in "iu":
        return {}
    codes = [name for name in (*operator.inputs, *operator.outputs) if name in dtypes and dtypes[name] == dtype]
    # Scales along an axis may not survive the move.
    known = [grids[name] for name in codes if name in grids and grids[name].scale is not None]
    return {name: known[0] for name in codes if known and name not in grids}


def _grid(stated: _Stated, dtypes: Dtypes, parameters: Parameters) -> Grid | None:
    if stated.codes not in dtypes or stated.scales not in parameters:
        return None
    dtype = dtypes[stated.codes]
    scales = parameters[stated.scales].astype(np.float32)
    zero_points = parameters.get(stated.zero_points, np.zeros_like(scales)).astype(np.float32)
    if "int" in dtype.name:
        limits = ml_dtypes.iinfo(dtype)
        return Grid(scales, zero_points, stated.axis, limits.min, limits.max)
    largest = float(ml_dtypes.finfo(dtype).max)
    return Grid(scales, zero_points, stated.axis, -largest, largest, dtype)

"""Fold into a weight the scales that its runtime applies to the layer's inputs, and SVDQuant's low-rank branch.

AWQ and SmoothQuant scale a weight's columns. Where no earlier tensor can take the inverse, they store it beside the
weight. With it folded back in, the weight means what the original's does.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from fewbits._arrays import FLOATS, Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.tensor import Tensor, tensor_by_rows
from fewbits._words import counted

#: ModelOpt multiplies a layer's inputs by this.
_MULTIPLIER = re.compile(r"(.*?)(input_quantizer\._)?pre_quant_scale")
#: AWQ divides the output of an MLP's activation by this. One of the projections reads that output.
_DIVISOR = re.compile(r"(.*\.)((?:act|gelu_impl)\.scales)")
_AFTER_ACTIVATION = ("c_proj", "dense_4h_to_h", "down_proj", "fc_out", "fc2")


def with_input_scales_folded(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Checkpoint:
    """`options` is the quantization_config. Scales that fit no weight are left as they are."""
    tensors = dict(checkpoint)
    folded: dict[str, Tensor | None] = dict.fromkeys(_add_low_rank_branches(tensors, checkpoint.decoded))
    unknown = []
    for name, scales in checkpoint.items():
        if (match := _MULTIPLIER.fullmatch(name)) and _is_matrix(weight := tensors.get(f"{match[1]}weight")):
            factors = scales
        elif options and (match := _DIVISOR.fullmatch(name)):
            readers = [tensors.get(f"{match[1]}{part}.weight") for part in _AFTER_ACTIVATION]
            weight = next(filter(_is_matrix, readers), None)
            factors = _reciprocal(scales)
        else:
            continue
        if weight is None:
            unknown.append(match[2])
            continue
        axis = 0 if checkpoint.architecture.is_transposed(weight.name) else 1
        _check_scales(scales, weight, axis, checkpoint.label)
        factors = factors.reshaped(weight.shape[axis])
        tensors[weight.name] = _scaled(weight, factors, axis)
        folded.setdefault(weight.name, factors)
        del tensors[name]

    notes = [*checkpoint.notes]
    if folded:
        notes.append(f"Folded stored input scales into {counted(len(folded), 'weight')} of {checkpoint.label}.")
    methods = tuple(dict.fromkeys(unknown))
    return replace(checkpoint, tensors=[*tensors.values()], folded=folded, notes=notes, unknown_methods=methods)


def _is_matrix(tensor: Tensor | None) -> bool:
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype in FLOATS


def _check_scales(scales: Tensor, weight: Tensor, axis: int, label: str) -> None:
    if scales.dtype not in FLOATS or math.prod(scales.shape) != weight.shape[axis]:
        raise ValueError(
            f"{label}: {scales.name} must hold a float for each of the {weight.shape[axis]} inputs of {weight.name}, "
            f"but is {scales.dtype} of shape {scales.shape}"
        )


def _reciprocal(scales: Tensor) -> Tensor:
    def read() -> Array:
        with np.errstate(divide="ignore", over="ignore"):  # The weight is then reported as not finite.
            return Array(1 / scales.read().converted(np.float32), "float32")

    return Tensor(scales.name, scales.shape, "float32", read)


def _scaled(weight: Tensor, factors: Tensor, axis: int) -> Tensor:
    def read_rows(start: int, stop: int) -> Array:
        values = weight.rows(start, stop).converted(np.float32)
        by_input = factors.read().converted(np.float32)
        with np.errstate(invalid="ignore", over="ignore"):
            values *= by_input if axis == 1 else by_input[start:stop, None]
        return Array(values, "float32")

    return tensor_by_rows(weight.name, weight.shape, "float32", read_rows)


def _add_low_rank_branches(tensors: dict[str, Tensor], decoded: list[str]) -> list[str]:
    """Replace each weight that has one, and return their names. The branch reads the scaled inputs too."""
    changed = []
    for name in decoded:
        module = name.removesuffix("weight")
        down = tensors.get(f"{module}svdquant_lora_a")
        up = tensors.get(f"{module}svdquant_lora_b")
        if down is None or up is None or not (_is_matrix(down) and _is_matrix(up)):
            continue
        if (up.shape[0], down.shape[1]) == tensors[name].shape and up.shape[1] == down.shape[0]:
            tensors[name] = _plus_product(tensors[name], up, down)
            del tensors[down.name], tensors[up.name]
            changed.append(name)
    return changed


def _plus_product(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    def read_rows(start: int, stop: int) -> Array:
        # In float64, the order in which a library sums a slab's products is lost in the rounding to float32.
        product = up.rows(start, stop).widened() @ down.read().widened()
        return Array((weight.rows(start, stop).data + product).astype(np.float32), "float32")

    return tensor_by_rows(weight.name, weight.shape, "float32", read_rows)

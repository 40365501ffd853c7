"""Undoing channel scales that were folded between norms and weights, so that a diff compares like with like.

AWQ, SmoothQuant and our own calibration multiply a projection's input columns by scales, and divide whatever makes
that input by them. The model computes the same, but each tensor alone looks ruined.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import Fold, Role
from fewbits._arrays import Array
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.tensor import tensor_by_rows
from fewbits._words import first_few

#: A norm that differs by less was only rounded to another dtype.
_ROUNDING = 0.01
#: The share of a projection's error that may be left, for scales to count as the cause of it.
_LEFT_OVER = 0.7
#: Rows of a projection on which that is judged.
_ROWS = 256


def unfolded(actual: Checkpoint, reference: Checkpoint) -> Checkpoint:
    """The actual with such scales undone, which leaves its function as it is, and with a note that says so."""
    norms = [name for name in reference if _is_rescaled_norm(name, actual, reference)]
    if not norms:
        return actual
    view = actual.view(_unfolded, reference)
    undone, left = ([name for name in norms if (view[name] is actual[name]) == is_left] for is_left in (False, True))
    view.notes = [*actual.notes]
    if undone:
        view.notes.append(f"Channel scales were folded into {first_few(undone, 1)}. They were undone before comparing.")
    if left:
        view.notes.append(
            f"Norms differ: {first_few(left, 1)}. If channel scales were folded into them, SQNR means nothing for "
            "them and the projections after them; compare with --text."
        )
    return view


def with_channel_scales(actual: Checkpoint, undone: Checkpoint, reference: Checkpoint) -> set[str]:
    """The tensors that had scales folded in. Those around a changed norm count even where noise hid the scales."""
    names = {name for name in actual if undone[name] is not actual[name]}
    for folds in reference.architecture.folds_by_layer(reference.shapes).values():
        for fold in folds:
            if _is_rescaled_norm(fold.source, actual, reference):
                names |= {fold.source, *fold.consumers}
    return names


def _is_rescaled_norm(name: str, actual: Checkpoint, reference: Checkpoint) -> bool:
    is_vector = len(reference[name].shape) == 1 and name.endswith(".weight")
    if not (is_vector and reference.architecture.role(name) is Role.NORM and _are_alike(name, actual, reference)):
        return False
    ours, theirs = (side[name].read().widened() for side in (reference, actual))
    return bool(np.isfinite([ours, theirs]).all() and np.linalg.norm(theirs - ours) > _ROUNDING * np.linalg.norm(ours))


def _are_alike(name: str, actual: Checkpoint, reference: Checkpoint) -> bool:
    pair = [side.get(name) for side in (actual, reference)]
    return all(
        t is not None and t.dtype.startswith(("float", "bfloat")) and t.shape == reference[name].shape for t in pair
    )


def _unfolded(actual: Checkpoint, reference: Checkpoint) -> list[Tensor]:
    tensors = dict(actual)
    for folds in reference.architecture.folds_by_layer(reference.shapes).values():
        # Scales between two projections take a pass over them to find, so only a layer with a changed norm gets one.
        if any(_is_rescaled_norm(fold.source, actual, reference) for fold in folds):
            for fold in folds:
                if all(_are_alike(name, actual, reference) for name in (fold.source, *fold.consumers)):
                    with np.errstate(all="ignore"):
                        tensors |= _undone(fold, tensors, reference)
    return list(tensors.values())


def _undone(fold: Fold, actual: dict[str, Tensor], reference: Checkpoint) -> dict[str, Tensor]:
    ours, theirs = (side[fold.source].read().converted(np.float32) for side in (reference, actual))
    bias = fold.source.removesuffix("weight") + "bias"
    # Gemma's norms multiply by one plus their weight.
    for offset in (0, 1) if ours.ndim == 1 else (0,):
        before, after = (ours + offset).reshape(len(ours), -1), (theirs + offset).reshape(len(ours), -1)
        factors = (before * after).sum(1) / np.square(before).sum(1)
        factors = np.where(np.isfinite(factors) & (factors > 0), factors, np.float32(1))
        factors[: fold.first_row] = 1
        columns = fold.for_columns(factors[fold.first_row :], reference.config)
        if columns is not None and _explains(columns, actual[fold.consumers[0]], reference[fold.consumers[0]]):
            undone = {name: _scaled(actual[name], columns[None], 0) for name in fold.consumers}
            undone[fold.source] = _scaled(actual[fold.source], 1 / factors.reshape(-1, *[1] * (ours.ndim - 1)), offset)
            return undone | ({bias: _scaled(actual[bias], 1 / factors, 0)} if bias in actual else {})
    return {}


def _explains(columns: NDArray[Any], actual: Tensor, reference: Tensor) -> bool:
    ours, theirs = (each.rows(0, min(_ROWS, each.shape[0])).converted(np.float32) for each in (reference, actual))
    return bool(np.square(theirs * columns - ours).sum() < _LEFT_OVER * np.square(theirs - ours).sum())


def _scaled(tensor: Tensor, factors: NDArray[Any], offset: int) -> Tensor:
    return tensor_by_rows(tensor.name, tensor.shape, "float32", partial(_scaled_rows, tensor, factors, offset))


def _scaled_rows(tensor: Tensor, factors: NDArray[Any], offset: int, start: int, stop: int) -> Array:
    values = tensor.rows(start, stop).converted(np.float32) + offset
    return Array(values * (factors if len(factors) == 1 else factors[start:stop]) - offset, "float32")

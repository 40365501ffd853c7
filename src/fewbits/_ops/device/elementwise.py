"""Comparing, casting, searching and losses on a GPU."""

from typing import Any

import torch

from fewbits._arrays import as_floats, as_reals, as_tensor, dtype_name, is_tensor, outline
from fewbits._kernels.arithmetic.curves import curve_of
from fewbits._ops.cast import check_findings, checked_options
from fewbits._ops.device.tensors import dense, result_like, room_for, with_gradient_of
from fewbits._ops.options import seed_for
from fewbits._ops.searchsorted import as_keys, check_sorter, index_dtype
from fewbits._ops.statistics import check_same_shape
from fewbits._stats import ErrorStats


def compare(reference: Any, actual: Any, *, kernels: Any) -> ErrorStats:
    sides = {"reference": reference, "actual": actual}
    check_same_shape(*(as_reals(outline(side, name), name) for name, side in sides.items()))
    device = next(side.device for side in sides.values() if is_tensor(side))
    stats: ErrorStats = kernels.compare(*(_plain(as_tensor(side, device)) for side in sides.values()))
    return stats


def cast(x: Any, dtype: Any, *, overflow: str, rounding: str, seed: int | None, kernels: Any) -> Any:
    source = as_floats(outline(x, "x"), "x").dtype
    to, overflow, rounding = checked_options(dtype, overflow, rounding, True)
    result, seed = result_like(x, x.shape, to.name, None), seed_for(seed, rounding == "stochastic", True)
    check_findings(kernels.cast(dense(x), source, to, overflow, rounding, seed, result), to, overflow)
    return with_gradient_of(x, result)


def searchsorted(
    boundaries: Any, values: Any, *, right: bool, sorter: Any, out_int32: bool, out: Any, kernels: Any
) -> Any:
    described = as_reals(outline(boundaries, "the boundaries"), "the boundaries")
    if not is_tensor(values):
        number, right = as_keys(values, boundaries, described, right)
        # Filling a tensor needs no copy from the host, which would wait.
        word = number.data.view(f"i{number.data.itemsize}").item()
        values = (
            result_like(boundaries, (), f"int{8 * number.data.itemsize}", None)
            .fill_(word)
            .view(getattr(torch, number.dtype))
        )
    shape = as_reals(outline(values, "the values"), "the values").data.shape
    result = result_like(values, shape, index_dtype(described.data.shape, shape, out_int32), out)
    if sorter is not None:
        check_sorter(outline(sorter, "sorter"), described.data.shape)
        sorter = dense(as_tensor(sorter, values.device).long())
    if not boundaries.numel() or not values.numel():
        return result.zero_()
    boundaries, values = _plain(boundaries), _plain(values)
    with room_for(result, boundaries, values, sorter) as room:
        kernels.searchsorted(boundaries, values, sorter, bool(right), room)
    return result


def plain_loss(input: Any, target: Any, reduction: str, knee: float, is_huber: bool, *, kernels: Any) -> Any:
    operands = dense(input), dense(target), dtype_name(input.dtype), curve_of(knee, is_huber)
    if reduction != "none":
        return kernels.reduced_loss(*operands, input.numel() if reduction == "mean" else 1)
    kernels.elementwise_loss(*operands, result := input.new_empty(input.shape))
    return result


def plain_gradients(
    upstream: Any,
    input: Any,
    target: Any,
    reduction: str,
    knee: float,
    is_huber: bool,
    wanted: list[bool],
    *,
    kernels: Any,
) -> list[Any]:
    operands = dense(input), dense(target), dtype_name(input.dtype), curve_of(knee, is_huber)
    results = [input.new_empty(input.shape) if is_wanted else None for is_wanted in wanted]
    kernels.loss_gradients(*operands, dense(upstream), input.numel() if reduction == "mean" else 1, results)
    return [result for result in results if result is not None]


def _plain(tensor: Any) -> Any:
    return dense(tensor.float() if dtype_name(tensor.dtype).startswith("float8") else tensor)

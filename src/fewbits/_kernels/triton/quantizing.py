"""Quantizing, decoding and measuring on a GPU. Values are dense, with their blocked axis last."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from fewbits._formats import Format, Scheme
from fewbits._kernels.arithmetic.floats import from_bits, reach_bits
from fewbits._kernels.arithmetic.recipe import Numbers, recipe_for
from fewbits._kernels.arithmetic.vector import LANES, Vector, maximum, minimum, where
from fewbits._kernels.jobs import Job, Packed
from fewbits._kernels.triton.blocks import Tiling, quantizing
from fewbits._kernels.triton.comparing import compare, compare_on_host, room_for_tallies, trusted_stats
from fewbits._kernels.triton.launching import Kernel, Word, programs_for, tile_size
from fewbits._kernels.triton.recording import allocate
from fewbits._kernels.triton.tiles import Buffer, flat_tile, reduced
from fewbits._stats import ErrorStats

#: Values in a program: 16 for each thread of four warps.
_TILE = 2048
#: The widest block that one program holds. A search reads its block again for each candidate, 16 values at a time.
_WIDEST, _WIDEST_SEARCHED = 8192, 128
_FLOAT32 = np.finfo(np.float32)


def quantize(job: Job, packed: Packed) -> None:
    _run("encode", _with_shared_scale(job), packed)


def dequantize(packed: Packed, scheme: Scheme, tensor_scale: Any, out: Any, dtype: str) -> None:
    _run("decode", Job(out, dtype, scheme, None, tensor_scale, 0), packed, out)


def fake_quantize(job: Job, out: Any) -> None:
    _run("round_trip", _with_shared_scale(job), None, out)


def measure(job: Job) -> ErrorStats:
    job = _with_shared_scale(job)
    for task in ("measure", "measure_carefully"):
        if stats := trusted_stats(_run(task, job), job.values.numel(), is_float64=job.dtype == "float64"):
            return stats
    return compare_on_host(job.values, _decoded(job))


def tensor_scale(values: Any, dtype: str, format: Format) -> Any:
    """The multiplier under which the largest finite value takes the largest block scale, as a 0-d tensor."""
    result = allocate((), torch.float32, values.device)
    _tensor_scale(format.element.max * format.scale_type.max, 1, _reach(values, dtype, (0,)), result, warps=1)
    return result


def _with_shared_scale(job: Job) -> Job:
    """For one scale in the whole tensor, `shared` becomes its extent as a tensor, and the candidate to take."""
    if job.scheme.format.block != "tensor":
        return job
    if job.shared is not None:
        return job._replace(shared=(job.values.new_tensor(job.shared[:2], dtype=torch.float64), job.shared[2]))
    extent, numbers = _reach(job.values, job.dtype, (1, -1)), Numbers(*recipe_for(job.scheme, job.dtype, 1).numbers)
    if job.scheme.scale != "search" or not extent.isfinite().all():
        return job._replace(shared=(extent, 0))

    def error(tried: Job) -> Any:
        errors = job.values - _decoded(tried)
        errors = errors if job.importance is None else errors * (job.importance.double().sqrt() * 2.0**-20)
        return compare(errors, torch.zeros_like(errors))._sums.error_squares

    attempts = range(int(numbers.search_to - numbers.search_from) + 1)
    return min((job._replace(shared=(extent, attempt)) for attempt in attempts), key=error)


def _decoded(job: Job) -> Any:
    _run("round_trip", job, None, decoded := torch.empty_like(job.values, dtype=torch.float64))
    return decoded


def _run(task: str, job: Job, packed: Packed | None = None, out: Any = None) -> Any:
    """Returns `out`, or for a measurement each program's tally."""
    values, scheme, format = job.values, job.scheme, job.scheme.format
    length, is_measuring = values.shape[-1], task.startswith("measure")
    block = format._block_in(length)
    count = values.numel() // length * programs_for(length, block) if length else 0
    searches = scheme.scale == "search" and task != "decode" and format.block != "tensor"
    is_long = block > (_WIDEST_SEARCHED if searches else _WIDEST)
    width = max(LANES, 1 << (block - 1).bit_length())
    if is_long:
        width = LANES if searches and task == "scales" else min(width, _TILE)
    if is_long and task not in ("scales", "decode") and format.block != "tensor":
        if packed is None:
            zero_points = allocate((count,), torch.uint8, values.device) if format.has_zero_points else None
            scales = allocate((count,), getattr(torch, f"uint{format.scale_type.bits}"), values.device)
            packed = Packed(None, scales, zero_points)
        _run("scales", job, packed)

    codes, scales, zero_points = packed or Packed(None, None)
    run, size, warps = (0, _TILE // 4, 4) if searches else _thread_shares(task, width, values.itemsize, format)
    rows = max(1, tile_size(size) // width)
    programs = programs_for(count, rows) * (programs_for(block, width) if task != "scales" else 1)
    gap = 0 if codes is None or not count else codes.stride(0) - codes.shape[1]
    out_dtype = job.dtype if out is None else str(out.dtype).removeprefix("torch.")
    tiling = Tiling(task, scheme, job.dtype, out_dtype, rows, width, is_long, bool(length % block), gap, run)
    out, (extent, attempt) = room_for_tallies(values, programs) if is_measuring else out, job.shared or (None, None)
    given = None if task == "decode" else values
    buffers = given, job.importance, codes, scales, zero_points, out, job.tensor_scale, extent
    # A kernel is compiled anew for a size that is no longer a multiple of 16, so it gets only those that it needs.
    sizes = Word(count), length if tiling.is_ragged else None, None if isinstance(format.block, int) else block
    noise = (Word(job.seed), Word(job.first_block)) if scheme._is_random else (None, None)
    warps = max(warps, width // (1024 if run else 512))
    quantizing(tiling, programs, *buffers, *noise, *sizes, None if attempt is None else Word(attempt), warps=warps)
    return out


def _thread_shares(task: str, width: int, itemsize: int, format: Format) -> tuple[int, int, int]:
    """The `run` of a `Tiling`, the values in a program, and its warps."""
    # With more than 64 bytes between neighbouring threads, a warp's loads meet in the same banks of the cache.
    run = min(width, 64 // itemsize)
    if task == "measure":  # One warp adds up its sums without shared memory.
        return run, _TILE // 2, 1
    if task == "encode" and format.element.bits != 6:  # A thread stores 16 bytes at a time.
        return (run := min(run, 128 // format.element.bits)), 128 * run, 4
    return 0, _TILE // 2 if task == "measure_carefully" else _TILE, 4


def _reach(values: Any, dtype: str, sides: tuple[int, ...]) -> Any:
    """The largest magnitude above zero (side 1), below zero (side -1), or among all finite values (side 0)."""
    peaks, size = allocate((len(sides),), torch.int64, values.device, zeroed=True), tile_size(2 * _TILE)
    _extent((dtype, sides, size), programs_for(values.numel(), size), values, values.numel(), peaks)
    return peaks.view(torch.float64)


@Kernel
def _extent(variant: tuple[str, tuple[int, ...], int], source: Buffer, count: Vector, peaks: Buffer) -> None:
    dtype, sides, size = variant
    values = from_bits(dtype, source.load(*flat_tile(size, count)).bits)
    for index, side in enumerate(sides):
        bits = reach_bits(values.bits, side) if side else where(abs(values) < np.inf, abs(values), 0.0).bits
        peaks.combine("max", index, maximum(reduced("max", bits), 0).view(values.dtype).astype(np.float64).bits)


@Kernel
def _tensor_scale(top: float, largest: Buffer, result: Buffer) -> None:
    ideal, step = largest.load() / top, float(_FLOAT32.smallest_subnormal)
    nearest = minimum(ideal, float(_FLOAT32.max)).astype(np.float32).astype(np.float64)
    # Subnormals are so coarse that rounding down would clip, or give zero.
    upward = maximum(where(nearest < ideal, nearest + step, nearest), step)
    chosen = where(ideal < float(_FLOAT32.smallest_normal), upward, nearest)
    result.store(0, where(largest.load() == 0, 1.0, chosen).astype(np.float32))

"""Jobs that were made for the CPU, from a checkpoint's slabs, done on a GPU."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from fewbits._arrays import Array, as_tensor
from fewbits._kernels.jobs import Job
from fewbits._ops.backends import triton_kernels
from fewbits._ops.device.tensors import result_like
from fewbits._ops.quantized import PackedLayout
from fewbits._stats import ErrorStats


def measure_on(device: str, jobs: Sequence[Job]) -> list[ErrorStats]:
    """The jobs have the same values, which are sent once."""
    values = as_tensor(Array(jobs[0].values, jobs[0].dtype), device)
    return [triton_kernels().measure(_with_values(job, values)) for job in jobs]


def quantize_on(device: str, job: Job, layout: PackedLayout) -> list[NDArray[Any]]:
    values = as_tensor(Array(job.values, job.dtype), device)
    parts = [result_like(values, *part, None) for part in layout.described().values()]
    triton_kernels().quantize(_with_values(job, values), layout.packed(parts))
    return [part.cpu().numpy() for part in parts]


def _with_values(job: Job, values: Any) -> Job:
    has_scale = job.scheme.format.has_tensor_scale
    return job._replace(
        values=values, tensor_scale=values.new_full((), job.tensor_scale, dtype=torch.float32) if has_scale else None
    )

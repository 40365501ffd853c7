"""The backend for CUDA and ROCm tensors. It makes the host wait only where docs/gpu.md says so."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fewbits._arrays import Array, as_tensor, is_tensor
from fewbits._formats import FloatType, Scheme
from fewbits._kernels import triton
from fewbits._kernels.arithmetic.curves import Curve
from fewbits._kernels.arithmetic.narrowing import Findings
from fewbits._kernels.jobs import Job, Packed, Panel
from fewbits._kernels.triton.recording import allocate
from fewbits._ops.backends.cpu import as_searchable
from fewbits._ops.backends.repeating import repeated
from fewbits._ops.backends.tensors import TensorMemory
from fewbits._stats import ErrorStats


class TritonBackend(TensorMemory):
    """Triton's kernels take only dense tensors, so other strides cost a copy."""

    def __init__(self, device: Any) -> None:
        super().__init__(device)
        self.kernel_device = device
        self.repeated: Any = repeated

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return allocate(shape, getattr(torch, dtype), self.device)

    def make_job(
        self, values: Any, dtype: str, scheme: Scheme, importance: Any, tensor_scale: float | None, seed: int
    ) -> Job:
        values = self._on_device(Array(values, dtype))
        if importance is not None:
            # It is usually a broadcast vector, so only its distinct values are sent.
            distinct = importance[tuple(slice(None if step else 1) for step in importance.strides)]
            importance = self.dense(torch.from_numpy(distinct.copy()).to(self.device).expand(importance.shape))
        if tensor_scale is None and scheme.format.has_tensor_scale:
            tensor_scale = triton.tensor_scale(values, dtype, scheme.format)
        return Job(values, dtype, scheme, importance, self._tensor_scale(tensor_scale, scheme), seed)

    def quantize(self, job: Job, out: Packed) -> None:
        triton.quantize(job, out)

    def dequantize(
        self, packed: Packed, scheme: Scheme, tensor_scale: Any, out: Any, dtype: str, may_overlap: bool
    ) -> None:
        with self._staged(out, packed if may_overlap else ()) as buffer:
            triton.dequantize(packed, scheme, self._tensor_scale(tensor_scale, scheme), buffer, dtype)

    def fake_quantize(self, job: Job, out: Any, may_overlap: bool) -> None:
        with self._staged(out, (job.values,) if may_overlap else ()) as buffer:
            triton.fake_quantize(job, buffer)

    def measure(self, job: Job) -> ErrorStats:
        return triton.measure(job)

    def measure_together(self, jobs: Sequence[Job]) -> list[ErrorStats]:
        values = as_tensor(Array(jobs[0].values, jobs[0].dtype), self.device)
        return [
            triton.measure(job._replace(values=values, tensor_scale=self._tensor_scale(job.tensor_scale, job.scheme)))
            for job in jobs
        ]

    def round_panel(self, panel: Panel, scheme: Scheme, tensor_scale: float, is_first: bool) -> None:
        triton.round_panel(panel, scheme, tensor_scale, is_first=is_first)

    def compare(self, reference: Array, actual: Array) -> ErrorStats:
        return triton.compare(self._on_device(reference), self._on_device(actual))

    def cast(
        self, values: Any, dtype: str, to: FloatType, overflow: str, rounding: str, seed: int, out: Any
    ) -> Findings:
        return triton.cast(self.dense(values), dtype, to, overflow, rounding, seed, out)

    def searchsorted(self, boundaries: Array, keys: Array, sorter: Array | None, right: bool, out: Any) -> bool:
        if out.numel():
            values = self._on_device(keys) if is_tensor(keys.data) else self._scalar(as_searchable(keys))
            triton.searchsorted(self._on_device(boundaries), values, self._indices_on_device(sorter), right, out)
        return True

    def reduced_loss(self, first: Any, second: Any, dtype: str, curve: Curve, divisor: int) -> Any:
        return triton.reduced_loss(self.dense(first), self.dense(second), dtype, curve, divisor)

    def elementwise_loss(self, first: Any, second: Any, dtype: str, curve: Curve, out: Any) -> None:
        triton.elementwise_loss(self.dense(first), self.dense(second), dtype, curve, out)

    def loss_gradients(
        self,
        first: Any,
        second: Any,
        dtype: str,
        curve: Curve,
        upstream: Any,
        divisor: int | None,
        outs: tuple[Any, Any],
    ) -> None:
        first, second, upstream = map(self.dense, (first, second, upstream.detach()))
        triton.loss_gradients(first, second, dtype, curve, upstream, divisor or 1, outs)

    def sample(self, law: str, parameters: Sequence[Any], seed: int, position: int, out: Any, dtype: str) -> None:
        triton.sample(law, parameters, seed, position, out, dtype)

    def _tensor_scale(self, value: Any, scheme: Scheme) -> Any:
        """Return it as the kernels take it: a 0-d float32 tensor, or None if the format has none."""
        if not scheme.format.has_tensor_scale:
            return None
        return value if is_tensor(value) else self.empty((), "float32").fill_(value)

    def _scalar(self, number: Array) -> Any:
        # Filling a tensor needs no copy from the host, which would wait.
        size = number.data.itemsize
        bits = self.empty((), f"int{8 * size}").fill_(number.data.view(f"i{size}").item())
        return bits.view(getattr(torch, number.dtype))

    @contextmanager
    def _staged(self, out: Any, inputs: Sequence[Any]) -> Iterator[Any]:
        """Yield `out` if a kernel that reads `inputs` can write to it, or else a buffer that is then copied to it."""
        if self.is_ready(out, *inputs):
            yield out
        else:
            yield (buffer := torch.empty_like(out, memory_format=torch.contiguous_format))
            out.copy_(buffer)

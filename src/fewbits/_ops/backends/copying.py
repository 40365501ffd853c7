"""The fallback for devices that have no kernels: operands are copied to the CPU, and results are copied back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from fewbits._arrays import Array, as_array, for_caller, is_tensor
from fewbits._formats import FloatType, Scheme
from fewbits._kernels.arithmetic.curves import Curve
from fewbits._kernels.arithmetic.narrowing import Findings
from fewbits._kernels.jobs import Job, Packed, Panel
from fewbits._ops.backends.cpu import CpuBackend
from fewbits._ops.backends.tensors import TensorMemory
from fewbits._stats import ErrorStats

_CPU = CpuBackend()


class CopyingBackend(TensorMemory):
    kernel_device: Any = None
    repeated: Any = None

    def make_job(
        self, values: Any, dtype: str, scheme: Scheme, importance: Any, tensor_scale: float | None, seed: int
    ) -> Job:
        return _CPU.make_job(_on_host(values), dtype, scheme, importance, tensor_scale, seed)

    def quantize(self, job: Job, out: Packed) -> None:
        with _copied_back(*out) as buffers:
            _CPU.quantize(job, Packed(*buffers))

    def dequantize(
        self, packed: Packed, scheme: Scheme, tensor_scale: Any, out: Any, dtype: str, may_overlap: bool
    ) -> None:
        with _copied_back(out) as [buffer]:
            _CPU.dequantize(Packed(*map(_on_host, packed)), scheme, tensor_scale, buffer, dtype, False)

    def fake_quantize(self, job: Job, out: Any, may_overlap: bool) -> None:
        with _copied_back(out) as [buffer]:
            _CPU.fake_quantize(job, buffer, False)

    def measure(self, job: Job) -> ErrorStats:
        return _CPU.measure(job)

    def measure_together(self, jobs: Sequence[Job]) -> list[ErrorStats]:
        return _CPU.measure_together(jobs)

    def round_panel(self, panel: Panel, scheme: Scheme, tensor_scale: float, is_first: bool) -> None:
        copy = Panel._make([part.cpu() for part in panel])
        _CPU.round_panel(copy, scheme, tensor_scale, is_first)
        panel.errors.copy_(copy.errors)
        panel.codes.copy_(copy.codes)
        panel.scales.copy_(copy.scales)

    def compare(self, reference: Array, actual: Array) -> ErrorStats:
        return _CPU.compare(_array_on_host(reference), _array_on_host(actual))

    def cast(
        self, values: Any, dtype: str, to: FloatType, overflow: str, rounding: str, seed: int, out: Any
    ) -> Findings:
        with _copied_back(out) as [buffer]:
            return _CPU.cast(_on_host(values), dtype, to, overflow, rounding, seed, buffer)

    def searchsorted(self, boundaries: Array, keys: Array, sorter: Array | None, right: bool, out: Any) -> bool:
        order = None if sorter is None else _array_on_host(sorter)
        result = _CPU.empty(out.shape, f"int{8 * out.itemsize}")
        is_valid = _CPU.searchsorted(_array_on_host(boundaries), _array_on_host(keys), order, right, result)
        if is_valid:
            out.copy_(torch.from_numpy(result))
        return is_valid

    def reduced_loss(self, first: Any, second: Any, dtype: str, curve: Curve, divisor: int) -> Any:
        loss = _CPU.reduced_loss(_on_host(first), _on_host(second), dtype, curve, divisor)
        return for_caller(loss, dtype, True).to(self.device)

    def elementwise_loss(self, first: Any, second: Any, dtype: str, curve: Curve, out: Any) -> None:
        with _copied_back(out) as [buffer]:
            _CPU.elementwise_loss(_on_host(first), _on_host(second), dtype, curve, buffer)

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
        with _copied_back(*outs) as [for_first, for_second]:
            operands = _on_host(first), _on_host(second)
            _CPU.loss_gradients(*operands, dtype, curve, upstream.cpu(), divisor, (for_first, for_second))

    def sample(self, law: str, parameters: Sequence[Any], seed: int, position: int, out: Any, dtype: str) -> None:
        with _copied_back(out) as [buffer]:
            _CPU.sample(law, parameters, seed, position, buffer, dtype)


def _on_host(buffer: Any) -> Any:
    return as_array(buffer.cpu(), "a tensor").data if is_tensor(buffer) else buffer


def _array_on_host(array: Array) -> Array:
    return array._replace(data=_on_host(array.data))


@contextmanager
def _copied_back(*outs: Any) -> Iterator[list[Any]]:
    """Yield a dense CPU buffer for each tensor, and None for None. Afterwards, copy each to its tensor."""
    # Zeros, since no kernel writes an empty tensor's one scale.
    staged = [None if out is None else torch.zeros(out.shape, dtype=out.dtype, device="cpu") for out in outs]
    yield [_on_host(each) for each in staged]
    for out, each in zip(outs, staged, strict=True):
        if out is not None:
            out.copy_(each)

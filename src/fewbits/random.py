"""Random samplers on one reproducible stream. See docs/random.md."""

from __future__ import annotations

import hashlib
import math
import operator
import os
import sys
import threading
from collections.abc import Sequence
from typing import Any

from fewbits._arrays import dtype_name, float_name, is_tensor, outline
from fewbits._ops.backends import backend_on, checked_device, common_device
from fewbits._ops.options import seed_for
from fewbits._ops.parameters import checked_parameters, checked_size

__all__ = ["Generator"]

_POSITIONS = 1 << 64
_COUNTING_LAWS = ("poisson", "negative_binomial", "generalized_negative_binomial")

#: Held only while a generator's counters move. It is global so that a fork can wait for it.
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Generator:
    """Sample k of a distribution is a function of the seed and k alone, so a draw can be split in any way.

    Parameters have NumPy's meanings, and are numbers or arrays that broadcast to `size`. Continuous distributions give
    float32 unless `dtype` or `out` says otherwise, and counts are int64. A generator pickles, and threads may share it.

    Args:
        seed: from 0 to 2**64 - 1. By default fresh entropy.
        offset: the position of the next sample.
        device: a torch device, to get tensors. With None, results are NumPy arrays unless an argument is a tensor.
    """

    def __init__(self, seed: int | None = None, *, offset: int = 0, device: Any = None) -> None:
        self._seed, self._offset, self._spawned = seed_for(seed, True, False), operator.index(offset), 0
        if not 0 <= self._offset <= _POSITIONS:
            raise ValueError(f"the offset must be from 0 to 2**64, not {offset}")
        self._device = None if device is None else checked_device(device)

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def offset(self) -> int:
        """The samples drawn so far, counted from the start of the stream."""
        return self._offset

    @property
    def device(self) -> Any:
        return self._device

    def spawn(self, n: int) -> list[Generator]:
        """`n` generators that are independent of this one, of each other, and of those spawned before."""
        if operator.index(n) < 0:
            raise ValueError(f"cannot spawn {n} generators")
        with _lock:
            first, offset = self._spawned, self._offset
            self._spawned += operator.index(n)
        lineages = (f"{self._seed} {offset} {child}".encode() for child in range(first, first + n))
        return [Generator(int.from_bytes(hashlib.sha256(each).digest()[:8]), device=self._device) for each in lineages]

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None, *, dtype: Any = None, out: Any = None) -> Any:
        """From `low` up to `high`, which is never reached in any dtype unless it equals `low`."""
        return self._draw("uniform", (low, high), size, dtype, out)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, dtype: Any = None, out: Any = None) -> Any:
        """With mean `loc` and standard deviation `scale`."""
        return self._draw("normal", (loc, scale), size, dtype, out)

    def exponential(self, scale: Any = 1.0, size: Any = None, *, dtype: Any = None, out: Any = None) -> Any:
        """With mean `scale`."""
        return self._draw("exponential", (scale,), size, dtype, out)

    def gamma(self, shape: Any, scale: Any = 1.0, size: Any = None, *, dtype: Any = None, out: Any = None) -> Any:
        """With mean `shape * scale`."""
        return self._draw("gamma", (shape, scale), size, dtype, out)

    def poisson(self, lam: Any = 1.0, size: Any = None, *, dtype: Any = None, out: Any = None) -> Any:
        """With mean `lam`, from 0 to 4e15."""
        return self._draw("poisson", (lam,), size, dtype, out)

    def negative_binomial(self, n: Any, p: Any, size: Any = None, *, dtype: Any = None, out: Any = None) -> Any:
        """Failures before the `n`th success of chance `p`. The mean is n (1 - p) / p, and `n` need not be whole."""
        return self._draw("negative_binomial", (n, p), size, dtype, out)

    def generalized_negative_binomial(
        self, mu: Any, alpha: Any, size: Any = None, *, dtype: Any = None, out: Any = None
    ) -> Any:
        """With mean `mu` and variance `mu + alpha * mu**2`. At `alpha=0` it is the Poisson distribution."""
        return self._draw("generalized_negative_binomial", (mu, alpha), size, dtype, out)

    def __repr__(self) -> str:
        device = "" if self._device is None else f", device={str(self._device)!r}"
        return f"Generator({self._seed}, offset={self._offset}{device})"

    def _draw(self, law: str, given: Sequence[Any], size: Any, dtype: Any, out: Any, names: Sequence[str] = ()) -> Any:
        device = self._device_for(given, out) or (checked_device("cpu") if type(dtype).__module__ == "torch" else None)
        backend, is_torch = backend_on(device), device is not None
        if backend.device is not None and backend.kernel_device is None:  # The CPU draws for this device.
            given = [each.cpu() if is_tensor(each) else each for each in given]
        parameters, own_shape = checked_parameters(law, given, names, backend.kernel_device)
        target = None if out is None else outline(out, "out")
        shape = checked_size(size) if size is not None else own_shape if target is None else target.data.shape
        if own_shape and not _broadcasts(own_shape, shape):
            raise ValueError(f"parameters of shape {own_shape} do not broadcast to the size {shape}")
        name = _result_dtype(law, target.dtype if dtype is None and target else dtype)
        needs_gradient = is_torch and law not in _COUNTING_LAWS and _needs_gradient(given)
        if needs_gradient and out is not None:
            raise ValueError("a parameter requires a gradient, which a result written to out cannot carry")

        arrays = [each for each in parameters if not isinstance(each, float)]
        buffer = destination = None if out is None else backend.view_output(out, "out", shape, name, is_torch)
        if destination is None or not backend.is_ready(destination, *arrays):
            buffer = backend.empty(shape, name)
        position = self._advance(math.prod(shape))
        backend.sample(law, parameters, self._seed, position, buffer, name)
        if destination is not None:
            if buffer is not destination:
                destination[...] = buffer
            return out
        samples = backend.for_caller(buffer, name, is_torch)
        if needs_gradient:
            from fewbits._ops.gradients import reparametrized

            twin = Generator(self._seed, offset=position, device=backend.kernel_device or "cpu")
            return reparametrized(law, given, samples, twin)
        return samples[()] if size is None and not shape and not is_torch else samples

    def _device_for(self, given: Sequence[Any], out: Any) -> Any:
        # As in torch, a 0-d tensor on the CPU is a number, and goes with any device.
        device = common_device([out, *(each for each in given if is_tensor(each) and (each.ndim or not each.is_cpu))])
        if device and self._device and device != self._device:
            raise ValueError(f"the generator is on {self._device}, but an argument is on {device}: move it with .to()")
        return device or self._device or common_device(given)

    def _advance(self, count: int) -> int:
        with _lock:
            position = self._offset
            if position + count > _POSITIONS:
                raise ValueError(f"{count} samples from offset {position} would pass the stream's end at 2**64")
            self._offset += count
        return position


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))


def _result_dtype(law: str, dtype: Any) -> str:
    if law not in _COUNTING_LAWS:
        return "float32" if dtype is None else float_name(dtype)
    if dtype is not None and dtype_name(dtype) != "int64":
        raise TypeError(f"{law} gives counts, so its dtype must be int64, not {dtype_name(dtype)}")
    return "int64"


def _needs_gradient(given: Sequence[Any]) -> bool:
    return any(is_tensor(each) and each.requires_grad for each in given) and sys.modules["torch"].is_grad_enabled()

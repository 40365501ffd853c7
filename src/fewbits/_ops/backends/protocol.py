"""The interface between the ops and the kernels.

A buffer is whatever a backend keeps values in: a NumPy array on the CPU, with bfloat16 as uint16, and a tensor on any
other device. Ops use only what the two have in common: `shape`, `ndim`, `reshape`, slicing and slice assignment.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from fewbits._arrays import Array
from fewbits._formats import FloatType, Scheme
from fewbits._kernels.arithmetic.curves import Curve
from fewbits._kernels.arithmetic.narrowing import Findings
from fewbits._kernels.jobs import Job, Packed, Panel
from fewbits._stats import ErrorStats

Buffer: TypeAlias = Any


class Backend(Protocol):
    """The memory and the kernels of one device. The op has checked every argument before it calls a kernel.

    Inputs may have any strides. Unless a method says otherwise, its outputs come from `empty` or pass `is_ready`.
    """

    #: The torch device that holds the buffers, or None if they are NumPy arrays.
    device: Any
    #: The torch device on which the kernels run, or None for the CPU's kernels.
    kernel_device: Any
    #: The fast path of repeating.py, if this backend has it.
    repeated: Callable[..., Any] | None

    # Memory.

    def view(self, x: Any, name: str, /) -> Array:
        """Return a caller's array with a buffer as its `data`, without a copy. `name` is what errors call it."""

    def view_output(self, out: Any, name: str, shape: Sequence[int], dtype: str, is_torch: bool, /) -> Buffer:
        """Return the buffer of a caller's `out`, which `as_output` has checked against the result's description."""

    def empty(self, shape: Sequence[int], dtype: str, /) -> Buffer: ...

    def zero(self, buffer: Buffer, /) -> None: ...

    def dense(self, buffer: Buffer, /) -> Buffer:
        """Return the buffer in C order, copying it only if it is not."""

    def is_ready(self, out: Buffer, /, *inputs: Buffer) -> bool:
        """Whether a kernel that reads `inputs` can write straight into `out`: it is dense, and overlaps none."""

    def for_caller(self, buffer: Buffer, dtype: str, is_torch: bool, /) -> Any:
        """Return the caller's kind of array, on the same memory."""

    # Quantizing. Values and importance have their blocked axis last.

    def make_job(
        self, values: Buffer, dtype: str, scheme: Scheme, importance: Any, tensor_scale: float | None, seed: int, /
    ) -> Job:
        """Move the operands to where the kernels read them, and compute the tensor scale if one is needed.

        `importance` is a NumPy array or None. On any backend, `values` may be a NumPy array too.
        """

    def quantize(self, job: Job, out: Packed, /) -> None: ...

    def dequantize(
        self, packed: Packed, scheme: Scheme, tensor_scale: Any, out: Buffer, dtype: str, may_overlap: bool, /
    ) -> None:
        """`out` may have any strides. With `may_overlap`, it may also share memory with the inputs."""

    def fake_quantize(self, job: Job, out: Buffer, may_overlap: bool, /) -> None:
        """`out` may have any strides. With `may_overlap`, it may also share memory with the inputs."""

    def measure(self, job: Job, /) -> ErrorStats: ...

    def measure_together(self, jobs: Sequence[Job], /) -> list[ErrorStats]:
        """Measure jobs that the CPU backend made from the same values. A GPU receives those values once."""

    # The other kernels.

    def round_panel(self, panel: Panel, scheme: Scheme, tensor_scale: float, is_first: bool, /) -> None:
        """Update the panel in place. On every backend it holds dense tensors, not buffers."""

    def compare(self, reference: Array, actual: Array, /) -> ErrorStats: ...

    def cast(
        self, values: Buffer, dtype: str, to: FloatType, overflow: str, rounding: str, seed: int, out: Buffer, /
    ) -> Findings:
        """Write the results' bits to `out`, which holds integers of their width."""

    def searchsorted(self, boundaries: Array, keys: Array, sorter: Array | None, right: bool, out: Buffer, /) -> bool:
        """Return False if the sorter holds an index out of range. A GPU kernel clamps it instead.

        The boundaries are not empty. On any backend, the sorter and a single key may be NumPy arrays.
        """

    def reduced_loss(self, first: Buffer, second: Buffer, dtype: str, curve: Curve, divisor: int, /) -> Buffer:
        """Return the sum of the losses over `divisor`, as a 0-d buffer."""

    def elementwise_loss(self, first: Buffer, second: Buffer, dtype: str, curve: Curve, out: Buffer, /) -> None: ...

    def loss_gradients(
        self,
        first: Buffer,
        second: Buffer,
        dtype: str,
        curve: Curve,
        upstream: Any,
        divisor: int | None,
        outs: tuple[Buffer | None, Buffer | None],
        /,
    ) -> None:
        """`upstream` is autograd's tensor: the gradient of the sum over `divisor`, or with None, of each loss."""

    def sample(self, law: str, parameters: Sequence[Any], seed: int, position: int, out: Buffer, dtype: str, /) -> None:
        """Draw the samples from `position` on. Parameters are floats, or arrays on `kernel_device`."""

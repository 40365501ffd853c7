"""The one boundary between callers' NumPy arrays or torch tensors and the plain buffers used inside.

Neither torch nor ml_dtypes is imported until a caller's array needs it: each takes most of a second or more.
"""

import ctypes
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The dtypes that can be quantized and decoded to.
FLOATS = ("float32", "bfloat16", "float16", "float64")

#: `new_tuple(cls, every_field)` builds a NamedTuple in half the time of `cls(...)`, which shows in a small call.
new_tuple = tuple.__new__


class Array(NamedTuple):
    """A view of a caller's memory. bfloat16 is held as uint16 words, so `dtype` says what the values are.

    Only in what a GPU backend's `view` returns is `data` a tensor. The methods that convert need a NumPy array.
    """

    data: NDArray[Any]
    dtype: str
    is_torch: bool = False

    @property
    def is_floating(self) -> bool:
        return self.dtype.startswith(("float", "bfloat"))

    def widened(self) -> NDArray[np.float64]:
        """A dense float64 copy."""
        return self.converted(np.float64)

    def converted(self, dtype: type[np.floating]) -> NDArray[Any]:
        """A dense copy of the values."""
        data = self.data
        if self.dtype == "bfloat16":
            data = np.asarray(data.astype(np.uint32) << 16).view(np.float32)
        with np.errstate(invalid="ignore"):  # Signalling NaNs.
            return data.astype(dtype, order="C")


#: `as_array`, `outline`, or a backend's `view`.
Viewer = Callable[[Any, str], Array]


def as_array(x: Any, name: str) -> Array:
    """Return a view of `x`, without a copy. `name` is what errors call it."""
    if type(x) is np.ndarray:
        dtype = _numpy_name(x.dtype)
        return new_tuple(Array, (x.view(_words_like(x.dtype)) if dtype == "bfloat16" else x, dtype, False))
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return _from_tensor(x, name)
    if isinstance(x, Array):
        return x
    if isinstance(x, np.ndarray | np.generic) and not hasattr(x, "mask"):
        return as_array(np.asarray(x), name)
    hint = "; fill its masked values first" if hasattr(x, "mask") and isinstance(x, np.ndarray) else ""
    raise TypeError(f"{name} must be a NumPy array or a torch tensor, not {type(x).__name__}{hint}")


def outline(x: Any, name: str) -> Array:
    """Like `as_array`, but for checks only: a tensor on any device gives its shape and dtype, and no values."""
    if not is_tensor(x):
        return as_array(x, name)
    dtype, steps = tensor_dtype(x, name), [step * x.itemsize for step in x.stride()]
    return Array(np.lib.stride_tricks.as_strided(np.empty(1, f"V{x.itemsize}"), tuple(x.shape), steps), dtype, True)


def tensor_dtype(tensor: Any, name: str) -> str:
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{name} is not a plain, dense tensor of numbers")
    return _held_as(tensor.dtype)[0]


def check_storage(tensor: Any, name: str) -> None:
    try:
        storage, count = tensor.untyped_storage(), tensor.numel()
    except RuntimeError as error:
        raise TypeError(f"{name} is not a plain, dense tensor of numbers: {error}") from None
    if count and not tensor.is_contiguous():
        count = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    if count and storage.nbytes() < (tensor.storage_offset() + count) * tensor.itemsize:
        raise ValueError(
            f"{name} has no values: its storage was freed or cut short, as FSDP does with a weight that is not gathered"
        )


def as_tensor(x: Any, device: Any) -> Any:
    """Return a tensor as it is, or a copy of an array on `device`."""
    if is_tensor(x):
        return x
    data, dtype, _ = as_array(x, "the array")
    torch, data = (
        sys.modules["torch"],
        data.astype(data.dtype.newbyteorder("=") if data.itemsize > 1 else data.dtype, order="C"),
    )
    return torch.from_numpy(data.view(f"i{data.itemsize}")).to(device).view(getattr(torch, dtype))


def as_floats(x: Any, name: str, view: Viewer = as_array) -> Array:
    array = view(x, name)
    if array.dtype not in FLOATS:
        raise TypeError(f"{name} has dtype {array.dtype}; it must be one of {', '.join(FLOATS)}")
    return array


def as_floats_or_widened(array: Array) -> Array:
    """A float of 8 bits or fewer becomes float32, which holds its every value."""
    if array.dtype in FLOATS:
        return array
    # A table is many times as quick as ml_dtypes' conversion.
    table = np.arange(256, dtype=np.uint8).view(array.data.dtype).astype(np.float32)
    return Array(table[array.data.view(np.uint8)], "float32")


def as_reals(x: Any, name: str, view: Viewer = as_array) -> Array:
    array = view(x, name)
    if array.dtype in FLOATS:
        return array
    is_real = array.is_floating or array.dtype.startswith(("int", "uint", "bool"))
    if not is_real or array.data.itemsize > 8:
        raise TypeError(f"{name} has dtype {array.dtype}; it must hold integers or floats of at most 64 bits")
    return array


def as_output(out: Any, name: str, shape: Sequence[int], dtype: str, is_torch: bool, view: Viewer = as_array) -> Array:
    """Check that `out` can take a result of this shape, dtype and kind, and return a view of it."""
    array = view(out, name)
    if array.is_torch != is_torch:
        raise TypeError(f"{name} must be a {'torch tensor' if is_torch else 'NumPy array'}, like the input")
    if array.dtype != dtype:
        raise TypeError(f"{name} has dtype {array.dtype}, but the result is {dtype}")
    data = array.data
    if data.shape != shape:
        raise ValueError(f"{name} has shape {tuple(data.shape)}, but the result has {tuple(shape)}")
    if not is_torch and (not data.flags.writeable or isinstance(out, np.generic)):
        raise ValueError(f"{name} is read-only")
    if not (out.is_contiguous() if is_torch else data.flags.c_contiguous) and _overlaps_itself(outline(out, name).data):
        raise ValueError(f"{name} is a broadcast or overlapping view, whose elements share memory")
    if is_torch:
        torch = sys.modules["torch"]
        if out.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, so it cannot be written to")
        if out.is_neg():
            raise ValueError(f"{name} is a lazily negated view, so it cannot be written to")
        # Autograd must notice if a tensor that it saved is overwritten.
        torch.autograd.graph.increment_version(out)
    return array


def share_memory(first: Any, second: Any) -> bool:
    """Whether two arrays, or two tensors on one device, have a byte in common. Interleaved views need not."""
    if is_tensor(first) and first.is_meta:
        return False
    return np.shares_memory(_at_own_address(first), _at_own_address(second))


def _at_own_address(x: Any) -> Any:
    """An array that lies where a tensor does. It must not be read: the address may be a GPU's."""
    if not is_tensor(x):
        return x
    if not x.numel():
        return np.empty(0)
    strides = [step * x.itemsize for step in x.stride()]
    return np.ndarray(x.shape, f"V{x.itemsize}", _Memory.from_address(x.data_ptr()), 0, strides)


def dense(data: NDArray[Any]) -> NDArray[Any]:
    """Return the array in C order and native byte order, copying it only if it is not."""
    if data.flags.c_contiguous and data.dtype.isnative:
        return data
    return data.astype(data.dtype.newbyteorder("="), order="C")


def is_ready(target: NDArray[Any], *inputs: NDArray[Any]) -> bool:
    """Whether a kernel that reads `inputs` can write straight into `target`."""
    is_dense = target.flags.c_contiguous and target.dtype.isnative
    return is_dense and not any(np.may_share_memory(target, array) for array in inputs)


def memory_order(data: NDArray[Any]) -> list[int]:
    """The axes, from the one that varies slowest in memory to the fastest."""
    return sorted(range(data.ndim), key=lambda axis: -abs(data.strides[axis]))


def empty(shape: Sequence[int], dtype: str) -> NDArray[Any]:
    return np.empty(shape, np.uint16 if dtype == "bfloat16" else dtype)


def for_caller(data: NDArray[Any], dtype: str, is_torch: bool) -> Any:
    """Return the caller's kind of array, NumPy or torch, on the same memory."""
    result = sys.modules["torch"].from_numpy(data) if is_torch else data
    return result.view(caller_dtype(dtype, is_torch)) if dtype == "bfloat16" else result


def caller_dtype(dtype: str, is_torch: bool) -> Any:
    return getattr(sys.modules["torch"], dtype) if is_torch else numpy_dtype(dtype)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or "_" in name:
        import ml_dtypes

        name = getattr(ml_dtypes, name)
    return np.dtype(name)


def item_bytes(dtype: str) -> float:
    """Return the bytes of one value, judged by the dtype's name alone, which may come from a file."""
    bits = re.search(r"\d{1,3}", dtype)
    return int(bits[0]) / 8 if bits else 1


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype."""
    if type(dtype).__module__ == "torch" or (isinstance(dtype, str) and dtype in FLOATS):
        return str(dtype).removeprefix("torch.")
    return _numpy_name(np.dtype(dtype))


def float_name(dtype: Any) -> str:
    """The name of a dtype that must be one of `FLOATS`."""
    name = dtype_name(dtype)
    if name not in FLOATS:
        raise TypeError(f"dtype must be one of {', '.join(FLOATS)}, not {name}")
    return name


def is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def plain_address(tensor: Any, anywhere: bool = False) -> int:
    """Where a contiguous tensor's values lie, on the CPU or `anywhere`; otherwise 0. Quicker than making a view."""
    try:
        if not (tensor.is_cpu or anywhere) or not tensor.is_contiguous() or tensor.is_neg() or tensor.is_nested:
            return 0
        address: int = tensor.data_ptr()
        start = tensor.storage_offset()
        start = start and start * tensor.itemsize
        return address if address != start and tensor.untyped_storage().nbytes() >= start + tensor.nbytes else 0
    except RuntimeError:  # It is sparse, or has no memory of its own.
        return 0


def is_compiling() -> bool:
    """Whether `torch.compile` is tracing the caller."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def is_module(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.nn.Module)


class _Memory(ctypes.c_char * (sys.maxsize >> 1)):  # type: ignore[misc]
    """The bytes from some address on. As an array's base, it keeps their owner alive."""

    __slots__ = ("storage",)


def _from_tensor(tensor: Any, name: str) -> Array:
    """`tensor.numpy()` would mark the storage as never to be resized, which FSDP does to free a weight."""
    (dtype, kind), strides = _held_as(tensor.dtype), None
    if not (address := plain_address(tensor)) or kind is None:
        tensor_dtype(tensor, name)
        check_storage(tensor, name)
        if not tensor.is_cpu:
            raise ValueError(
                f"{name} is on {tensor.device}, but this call is on the CPU: move all operands to one device with .to()"
            )
        if kind is None:
            raise TypeError(f"{name} is not a plain, dense tensor of numbers: it has dtype {dtype}")
        if not tensor.numel():
            return Array(np.empty(tensor.shape, kind), dtype, True)
        if tensor.is_neg():
            return _from_tensor(tensor.resolve_neg(), name)
        address, strides = _own_address(tensor, name), [step * kind.itemsize for step in tensor.stride()]
    memory = _Memory.from_address(address)
    memory.storage = tensor.untyped_storage()
    return new_tuple(Array, (np.ndarray(tensor.shape, kind, memory, 0, strides), dtype, True))


def _own_address(tensor: Any, name: str) -> int:
    with suppress(RuntimeError):
        if tensor.untyped_storage().data_ptr():
            return int(tensor.data_ptr())
    raise TypeError(f"{name} is not a plain, dense tensor of numbers: it has no memory of its own")


def _overlaps_itself(data: NDArray[Any]) -> bool:
    # Two elements at one address first differ along some axis. Moving both so that one is first there keeps them so.
    corners = (data[(0,) * axis] for axis in range(data.ndim if data.size else 0))
    return any(np.shares_memory(corner[:1], corner[1:]) for corner in corners)


@cache
def _held_as(dtype: Any) -> tuple[str, np.dtype[Any] | None]:
    """A torch dtype's name, and the NumPy dtype of its views, if there is one."""
    name = dtype_name(dtype)
    try:
        return name, np.dtype(np.uint16) if name == "bfloat16" else numpy_dtype(name)
    except (TypeError, AttributeError):
        return name, None


@cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name


@cache
def _words_like(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.uint16) if dtype.isnative else np.dtype(np.uint16).newbyteorder()

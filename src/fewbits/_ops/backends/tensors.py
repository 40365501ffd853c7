"""The memory half of every backend whose buffers are tensors. Nothing here reads a value on the host."""

from collections.abc import Sequence
from typing import Any

import torch

from fewbits._arrays import Array, as_array, as_output, as_tensor, check_storage, is_tensor, new_tuple, tensor_dtype


class TensorMemory:
    def __init__(self, device: Any) -> None:
        self.device = device

    def view(self, x: Any, name: str) -> Array:
        if not isinstance(x, torch.Tensor):
            return as_array(x, name)
        dtype = tensor_dtype(x, name)
        check_storage(x, name)
        return new_tuple(Array, (x.detach() if x.requires_grad else x, dtype, True))

    def view_output(self, out: Any, name: str, shape: Sequence[int], dtype: str, is_torch: bool) -> Any:
        return as_output(out, name, shape, dtype, is_torch, self.view).data

    def empty(self, shape: Sequence[int], dtype: str) -> Any:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def zero(self, buffer: Any) -> None:
        buffer.zero_()

    def dense(self, buffer: Any) -> Any:
        tensor = buffer if isinstance(buffer, torch.Tensor) else as_tensor(buffer, self.device)
        return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()

    def is_ready(self, out: Any, *inputs: Any) -> bool:
        return out.is_contiguous() and not any(is_tensor(each) and _overlap(each, out) for each in inputs)

    def for_caller(self, buffer: Any, dtype: str, is_torch: bool) -> Any:
        return buffer

    def _on_device(self, array: Array) -> Any:
        """Return the array as a dense tensor that a kernel can read. float8 becomes float32."""
        tensor: Any = array.data if is_tensor(array.data) else as_tensor(array, self.device)
        return self.dense(tensor.float() if array.dtype.startswith("float8") else tensor)

    def _indices_on_device(self, sorter: Array | None) -> Any:
        return None if sorter is None else self._on_device(sorter).long()


def _overlap(first: Any, second: Any) -> bool:
    first, second = first.untyped_storage(), second.untyped_storage()
    return bool(
        first.data_ptr() < second.data_ptr() + second.nbytes() and second.data_ptr() < first.data_ptr() + first.nbytes()
    )

"""The backend for tensors on Apple's GPUs. `searchsorted` has a Metal kernel, and all else runs on CPU copies."""

from typing import Any

from fewbits._arrays import Array, is_tensor
from fewbits._kernels import metal
from fewbits._ops.backends.copying import CopyingBackend


class MetalBackend(CopyingBackend):
    def searchsorted(self, boundaries: Array, keys: Array, sorter: Array | None, right: bool, out: Any) -> bool:
        if not (is_tensor(keys.data) and metal.can_search(boundaries.data, keys.data)):
            return super().searchsorted(boundaries, keys, sorter, right, out)
        if out.numel():
            operands = self._on_device(boundaries), self._on_device(keys), self._indices_on_device(sorter)
            metal.searchsorted(*operands, right, out)
        return True

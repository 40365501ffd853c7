"""Arrays that the caller already holds."""

from collections.abc import Mapping
from typing import Any

from fewbits._arrays import as_array
from fewbits._checkpoints.tensor import Tensor
from fewbits._ops.decoding import decoded


def tensor_in(source: Mapping[str, Any], name: object) -> Tensor:
    if not isinstance(name, str):
        raise TypeError(f"tensor names must be strings, not {name!r}")
    # The value is not kept, since the mapping may load its values on demand.
    value, scale = decoded(source[name])
    if isinstance(value, list):
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not a list")
    if not hasattr(value, "shape"):  # A state dict may hold anything.
        return Tensor(name, (), "object", lambda: as_array(source[name], name))
    array = as_array(value, name)
    return Tensor(name, array.data.shape, array.dtype, lambda: as_array(decoded(source[name])[0], name), scale)

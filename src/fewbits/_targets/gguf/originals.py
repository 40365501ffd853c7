"""The tensors of a GGUF source as its files hold them, for an export that takes some over unchanged."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.gguf.header import Place, read_header, type_bytes
from fewbits._checkpoints.files.gguf.read import PLAIN_TYPES, scale_name
from fewbits._checkpoints.files.mapping import stored_tensor
from fewbits._checkpoints.tensor import Tensor
from fewbits._targets.contents import Stretch


class Originals:
    """Any other kind of source has none."""

    def __init__(self, source: Checkpoint) -> None:
        self._source = source
        self._places: dict[str, Place] = {}
        if source.gguf is not None:
            self._places = read_header(source.files[0].absolute(), source.label).places

    def type_of(self, name: str) -> str | None:
        return self._places[name].type_name if name in self._places else None

    def is_copied(self, tensor: Tensor) -> bool:
        """Whether this is still the source's quantized tensor, decoded, with no codes that could be written."""
        stored = self.type_of(tensor.name)
        if stored is None or stored in PLAIN_TYPES:
            return False
        return tensor.read_codes is None and tensor.dtype == "float32"

    def bytes_of(self, name: str) -> Stretch:
        path, offset, shape, type_name = self._places[name]
        return Stretch(path, offset, type_bytes(shape, type_name))

    def scales_of(self, name: str) -> dict[str, NDArray[Any]]:
        """The scales of a weight and of its inputs, which the reader does not list as tensors."""
        scales = {}
        for scale in (scale_name(name), f"{name.removesuffix('weight')}input_scale"):
            place = self._places.get(scale)
            if place is not None and place.type_name in PLAIN_TYPES and scale not in self._source:
                tensor = stored_tensor(scale, place.path, place.offset, place.shape, PLAIN_TYPES[place.type_name])
                scales[scale] = tensor.read().converted(np.float32)
        return scales

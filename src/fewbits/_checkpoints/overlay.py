"""Tensors kept in a folder, which replace a checkpoint's own. Calibration puts its results here."""

import hashlib
import json
from pathlib import Path

import numpy as np

from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.numpy_files import read_npz
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.quantizing import tensor_of_codes
from fewbits._checkpoints.tensor import Encoding, Tensor
from fewbits._formats import Scheme
from fewbits._ops import Quantized
from fewbits._ops.quantized import matrix_from

_PARTS = ("codes", "scales", "zero_points")


class Overlay:
    """Each tensor is one .npz file."""

    def __init__(self, kept: KeptFiles) -> None:
        self.kept = kept

    def put(self, name: str, result: Quantized, encoding: Encoding) -> None:
        described = json.dumps([str(encoding.scheme), encoding.tensor_scale, encoding.exponent]).encode()
        parts = dict(zip(_PARTS, result._parts, strict=False))
        with self.kept.writing(file_name_for(name)) as file:
            np.savez(file, encoding=np.frombuffer(described, np.uint8), **parts)

    def put_values(self, name: str, values: Array) -> None:
        """Keep a tensor that changed but is not quantized, such as a rescaled norm, in the original's dtype."""
        with self.kept.writing(file_name_for(name)) as file:
            np.savez(file, values=values.data)

    def in_place_of(self, tensor: Tensor) -> Tensor:
        return _in_place_of(tensor, self.kept.folder)

    def over(self, checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint.view(_overlaid, self.kept.folder)


def file_name_for(name: str) -> str:
    """A tensor's name need not be a valid file name."""
    return f"{hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:32]}.npz"


def _overlaid(checkpoint: Checkpoint, folder: Path) -> list[Tensor]:
    return [_in_place_of(tensor, folder) for tensor in checkpoint.tensors]


def _in_place_of(tensor: Tensor, folder: Path) -> Tensor:
    path = folder / file_name_for(tensor.name)
    return _read(tensor, path) if path.exists() else tensor


def _read(original: Tensor, path: Path) -> Tensor:
    stored = {part.name: part for part in read_npz(path)}
    if (values := stored.get("values")) is not None:
        return Tensor(
            original.name, original.shape, original.dtype, lambda: Array(values.read().data.copy(), original.dtype)
        )
    scheme, tensor_scale, exponent = json.loads(stored["encoding"].read().data.tobytes())
    encoding = Encoding(Scheme(scheme), tensor_scale, exponent)

    def read_codes(start: int, stop: int) -> Quantized:
        # Copied, since a zip archive does not align its members.
        parts = [stored[part].rows(start, stop).data.copy() for part in _PARTS if part in stored]
        return matrix_from(parts, (stop - start, original.shape[1]), encoding.scheme._by_rows, tensor_scale)

    return tensor_of_codes(original.name, original.shape, encoding, read_codes)

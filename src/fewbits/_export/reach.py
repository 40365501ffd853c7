"""Which weights are too large or too small for a format's float16 scales, so that a plan can choose another."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._checkpoints.matrices import as_matrices, matrices_of
from fewbits._formats import Scheme
from fewbits._targets.encodings import HEADROOM, float16_scales_follow
from fewbits._targets.target import Target

#: Gives the largest magnitude of each of a checkpoint's tensors.
Scan = Callable[[Checkpoint], Mapping[str, float]]

#: No format finds a matrix too small that has a value as large as this.
_LARGE_ENOUGH = 1e-3


class Reach:
    def __init__(self, source: Checkpoint, target: Target, names: Collection[str], scan: Scan) -> None:
        """Scan the named weights, unless the target can store wider scales."""
        #: For each weight, the largest magnitude of each of its experts that matters, or of itself.
        self._peaks = {} if target.widens_scales else _peaks(source, target, names, scan)

    def holds(self, name: str, scheme: Scheme) -> bool:
        """Whether the scheme suits this weight, and still would after calibration."""
        peaks = self._peaks.get(name, ())
        return all(float16_scales_follow(scheme.format, peak * room) for peak in peaks for room in (1, HEADROOM))


def _peaks(source: Checkpoint, target: Target, names: Collection[str], scan: Scan) -> dict[str, list[float]]:
    if source.gguf is not None:
        matrices = read_gguf(source.files[0], source.label, as_matrices=True)
        largest = scan(matrices.view(_only, frozenset(names)))
        return {name: [largest[name], *_small_experts(matrices[name], source[name].shape)] for name in names}
    parts = {name: matrices_of(source[name], target.architecture) for name in names}
    wanted = frozenset(part for own in parts.values() for part in own)
    largest = scan(as_matrices(source, target.architecture).view(_only, wanted))
    return {name: [largest[part] for part in own] for name, own in parts.items()}


def _small_experts(matrix: Tensor, stack_shape: tuple[int, ...]) -> Iterator[float]:
    """The largest magnitudes of those experts that may be too small. For most, their first row rules that out."""

    def largest_in(start: int, stop: int) -> float:
        return float(np.abs(matrix.rows(start, stop).widened()).max())

    if len(stack_shape) < 3:
        return
    rows = stack_shape[-2]
    for start in range(0, matrix.shape[0], rows):
        if largest_in(start, start + 1) < _LARGE_ENOUGH:
            yield largest_in(start, start + rows)


def _only(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    return [tensor for tensor in checkpoint.tensors if tensor.name in names]

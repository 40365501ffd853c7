"""An export before any value is rounded: its tensors, their schemes, and its files with their sizes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.quantizing import quantized
from fewbits._checkpoints.runtime_rounding import ActivationSchemes
from fewbits._checkpoints.selection import in_natural_order
from fewbits._checkpoints.tensor import Encoding, Tensor
from fewbits._formats import FloatType, Scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._targets.contents import Slot
from fewbits._targets.provenance import Figures


class Assignment(NamedTuple):
    """What happens to each tensor, by its name in the source. A tensor that is not listed stays as it is stored."""

    schemes: Mapping[str, Scheme]
    #: The weights that are only rounded to another float.
    dtypes: Mapping[str, FloatType]
    #: What the runtime rounds while it runs: the inputs of projections, and the KV cache.
    activations: ActivationSchemes
    #: The largest magnitude of those matrices that are known to be unusual. They may need wider scales.
    largest: Mapping[str, float]


class Loading(NamedTuple):
    """Whether the runtime's own loader was seen to find every tensor, with a sentence on which, or on why not."""

    is_checked: bool
    detail: str


class Serving(NamedTuple):
    """The command that serves an export once its path is added, and the GPU for that. Or None, and why not."""

    command: str | None
    detail: str
    cautions: tuple[str, ...] = ()


class Started(NamedTuple):
    """Files that lack only their tensors' rows: where those go, and what the user should know about the files."""

    slots: dict[str, Slot]
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class Layout(ABC):
    """Making one reads no tensor whole. Its methods write and check the files, in the order in which they stand here.

    Where a method takes `weights`, that is the result of `quantized`.
    """

    #: The tensors as the runtime wants them, not yet quantized. The other fields go by these names.
    tensors: Checkpoint
    schemes: Mapping[str, Scheme]
    activations: ActivationSchemes = field(default_factory=dict)
    #: The weights whose format has a tensor scale that the runtime would not apply.
    without_tensor_scale: frozenset[str] = frozenset()
    #: The name and exact size of each file. A runtime is given the first.
    files: Mapping[str, int] = field(default_factory=dict)
    notes: tuple[str, ...]
    serving: Serving

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())

    def quantized(self, encodings: Mapping[str, Encoding], calibrated: Checkpoint | None = None) -> Checkpoint:
        """Return `tensors`, or their `calibrated` form, in the order of the files and quantized as they are read."""
        source = self.tensors if calibrated is None else calibrated
        in_order = in_natural_order(source.tensors)
        return Checkpoint(source.label, [quantized(tensor, encodings.get(tensor.name)) for tensor in in_order])

    def with_files(self, exponents: Mapping[str, int]) -> Self:
        """Fill in `files`. Their sizes depend on which scales there are, and not on the values of those."""
        return replace(self, files=self.file_sizes(self.outlined(exponents)))

    def outlined(self, exponents: Mapping[str, int]) -> Checkpoint:
        """Return weights that have the right schemes and sizes, but are not to be read."""
        encodings = {}
        for name, scheme in self.schemes.items():
            tensor_scale = 1.0 if scheme.format.has_tensor_scale else None
            encodings[name] = Encoding(scheme, tensor_scale, exponents.get(name, 0))
        return self.quantized(encodings)

    def quantized_bytes(self, tensor: Tensor) -> int:
        """Return the size of the codes and scales of one of the `weights`, once, and without what describes them."""
        assert tensor.encoding is not None
        scheme = tensor.encoding.scheme
        nbytes = stored_bytes(tensor.shape, 1, scheme)
        if tensor.encoding.exponent:
            # Its float16 scales are stored as float32.
            nbytes += 2 * math.prod(tensor.shape) // scheme.format._block_in(tensor.shape[1])
        return nbytes

    @abstractmethod
    def tensor_bytes(self, tensor: Tensor) -> int:
        """Return the size of one of the `weights` in its file."""

    @abstractmethod
    def file_sizes(self, weights: Checkpoint) -> dict[str, int]:
        """Return `files` for these weights. They differ only if a weight's magnitude called for wider scales."""

    @abstractmethod
    def dry_run_load(self, weights: Checkpoint) -> None:
        """Refuse tensors of these names and shapes before the long work, if the runtime's loader would."""

    @abstractmethod
    def start_files(self, weights: Checkpoint, folder: Path) -> Started:
        """Write all but the tensors' rows, and whatever `complete` adds."""

    @abstractmethod
    def read_back(self, folder: Path) -> Checkpoint:
        """Open what was written, decoded, under the names of `tensors`."""

    @abstractmethod
    def check_loading(self, folder: Path) -> Loading:
        """Raise VerificationError if the runtime's loader takes the source, but not the export."""

    @abstractmethod
    def complete(self, weights: Checkpoint, folder: Path, recipe: str, figures: Figures, loading: Loading) -> None:
        """Add what the export says of itself, and then the part without which no runtime loads it."""

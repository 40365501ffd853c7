"""What an export asks of the runtime that it writes for. Each container implements this beside its reader."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Protocol

from fewbits._architectures import Architecture
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.runtime_rounding import RuntimeRounding
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import ActivationScheme, FloatType, Scheme
from fewbits._targets.contents import Slot
from fewbits._targets.provenance import Figures

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix

#: In `Holds.blocks`: a block of any whole number of values.
ANY_LENGTH = 0


class Holds(NamedTuple):
    """The blocks in which a target holds one format, and what the length of a row must be a multiple of."""

    blocks: tuple[int | str, ...]
    row_multiple: int = 1


class Loading(NamedTuple):
    """Whether the runtime's own loader was seen to find every tensor, with a sentence on which, or on why not."""

    is_checked: bool
    detail: str


class Serving(NamedTuple):
    """The command that serves an export once its path is added, and the GPU for that. Or None, and why not."""

    command: str | None
    detail: str
    cautions: tuple[str, ...] = ()


class Output(NamedTuple):
    """What the user asked of the files, apart from their tensors."""

    #: The name of the file or folder.
    name: str
    #: The size of the largest file, if one was given.
    shard_bytes: int | None = None
    #: The type or preset that was named, and the importance file that was used.
    label: str | None = None
    imatrix: "Imatrix | None" = None


class Writer(Protocol):
    """One export in the making. Creating it refuses a model that the target cannot hold."""

    notes: list[str]
    #: For the last call of `arrange`: what the runtime will round, by the names that it gave, and how to serve that.
    rounding: RuntimeRounding
    serving: Serving

    def writes(self, name: str) -> bool:
        """Whether the runtime wants this tensor of the source."""

    def arrange(
        self, schemes: Mapping[str, Scheme], dtypes: Mapping[str, FloatType], rounding: RuntimeRounding
    ) -> tuple[Checkpoint, dict[str, Scheme]]:
        """The tensors that the runtime wants, as a view, and the schemes under their names there.

        `dtypes` has those to convert. All that follows is for the last call of this.
        """

    def holds_tensor_scale(self, name: str) -> bool:
        """Whether the runtime would apply one to this arranged weight."""

    def nbytes(self, tensor: Tensor) -> int:
        """The size of one of those tensors in the file."""

    def file_sizes(self, checkpoint: Checkpoint) -> dict[str, int]:
        """The name and exact size of each file that would be written. A runtime is given the first."""

    def preset_size(self, preset: str, names: Collection[str]) -> int:
        """The size of the export if the named tensors of the source had the types of one of the target's presets."""

    def dry_run_load(self, checkpoint: Checkpoint) -> None:
        """Refuse, before the long work, tensors of these names and shapes if the runtime's loader would."""

    def lay_out(self, checkpoint: Checkpoint, folder: Path) -> dict[str, Slot]:
        """Write all but the tensors' rows, and whatever `complete` adds."""

    def read(self, folder: Path) -> Checkpoint:
        """What was written, decoded, under the names that `arrange` gave."""

    def check_loading(self, folder: Path) -> Loading:
        """Raises VerificationError if the runtime's loader takes the source, but not the export."""

    def complete(self, folder: Path, recipe: str, figures: Figures) -> None:
        """Add what the export says of itself, and then the part without which no runtime loads it."""


class Target(Protocol):
    """What one runtime can hold of one model family. It sees names and shapes only, so that plans can ask it."""

    name: ClassVar[str]
    #: What loads it, in words.
    runtimes: ClassVar[str]
    is_folder: ClassVar[bool]
    formats: ClassVar[Mapping[str, Holds]]
    #: The schemes that `fewbits quantize --bits` chooses from.
    menu: ClassVar[tuple[str, ...]]
    #: Names that stand for a size, and names that only convert the weights to another float.
    presets: ClassVar[tuple[str, ...]]
    conversions: ClassVar[Mapping[str, FloatType]]
    #: Whether it can store float32 scales for a format that has float16 ones.
    widens_scales: ClassVar[bool]
    #: Whether it can tell the runtime to round activations and the KV cache.
    holds_rounding: ClassVar[bool]
    #: By format: a factor on its loss, so that `--size` is less ready to choose one that runs slowly.
    speed_penalty: ClassVar[Mapping[str, float]]
    architecture: Architecture

    def __init__(self, architecture: Architecture, *, rounds_inputs: bool = False) -> None: ...

    @staticmethod
    def copies_codes_of(checkpoint: Checkpoint) -> bool:
        """Whether this source's quantized tensors can go into an export as they are."""

    def fallback_for(self, name: str, shape: Sequence[int], wanted: Scheme | FloatType) -> Scheme | FloatType | None:
        """What this weight gets when `wanted` is named for the whole model. None keeps it as it is."""

    def size_menu(self, name: str, shape: Sequence[int]) -> tuple[str, ...]:
        """The schemes that `--size` chooses from for this weight, if there is no `why_unsupported` to them."""

    def mixes(self, source: Checkpoint, name: str) -> bool:
        """Whether the runtime loads this weight quantized, beside weights in other formats."""

    def why_unsupported(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        """Why this weight cannot be stored in this scheme. It names no tensor, so that many can share it."""

    def loads_wrongly(self, name: str, scheme: Scheme, inputs: ActivationScheme | None = None) -> bool:
        """Whether some runtime would refuse this weight or load it wrongly, though another reads it. Plans avoid it."""

    def fused_group(self, name: str) -> str:
        """Weights with the same key are one matrix to the runtime: they need one format and one tensor scale."""

    def format_group(self, name: str) -> str:
        """Weights with the same key get one format in a plan. Each is one or more fused groups."""

    def writer(self, source: Checkpoint, output: Output) -> Writer: ...


def why_scheme_unsupported(target: type[Target] | Target, scheme: Scheme) -> str | None:
    format = scheme.format
    if format.name not in target.formats:
        return f"{target.name} cannot hold {format.name}; it takes {', '.join(target.formats)}"
    blocks = target.formats[format.name].blocks
    if format.block not in blocks and not (ANY_LENGTH in blocks and isinstance(format.block, int)):
        valid = " or ".join("a number" if block == ANY_LENGTH else str(block) for block in blocks)
        return f"{target.name} cannot hold {format.name} with block={format.block}; the block must be {valid}"
    return None


def why_rows_unsupported(target: Target, length: int, scheme: Scheme) -> str | None:
    for multiple in (target.formats[scheme.format.name].row_multiple, scheme._by_rows.format.block):
        if isinstance(multiple, int) and length % multiple:
            return f"{target.name} needs rows of a multiple of {multiple} values for {scheme}, not of {length}"
    return None

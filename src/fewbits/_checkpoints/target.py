"""What an export asks of the runtime that it writes for. Each container implements this beside its reader."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from fewbits._architectures import Architecture
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.contents import Slot
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme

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


class Writer(Protocol):
    """One export in the making. Creating it refuses a model that the target cannot hold."""

    notes: list[str]

    def arrange(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> tuple[Checkpoint, dict[str, Scheme]]:
        """The tensors that the runtime wants, as a view, and the schemes under their names there."""

    def nbytes(self, tensor: Tensor) -> int:
        """The size of one of those tensors in the file."""

    def rehearse(self, checkpoint: Checkpoint) -> None:
        """Refuse, before the long work, tensors of these names and shapes if the runtime's loader would."""

    def lay_out(self, checkpoint: Checkpoint, path: Path) -> dict[str, Slot]:
        """Write all but the tensors' rows, and whatever `complete` adds."""

    def read(self, path: Path) -> Checkpoint:
        """What was written, decoded, under the names that `arrange` gave."""

    def check_loading(self, path: Path) -> Loading:
        """Raises VerificationError if the runtime's loader takes the source, but not the export."""

    def complete(self, path: Path) -> None:
        """Add the part without which no runtime loads the export."""


class Target(Protocol):
    """What one runtime can hold of one model family. It sees names and shapes only, so that plans can ask it."""

    name: ClassVar[str]
    is_folder: ClassVar[bool]
    formats: ClassVar[Mapping[str, Holds]]
    #: The schemes that `fewbits quantize --bits` chooses from.
    menu: ClassVar[tuple[str, ...]]
    #: Whether it can store float32 scales for a format that has float16 ones.
    widens_scales: ClassVar[bool]
    architecture: Architecture

    def __init__(self, architecture: Architecture) -> None: ...

    def objection(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        """Why this weight cannot be stored in this scheme. It names no tensor, so that many can share it."""

    def misreads(self, name: str, scheme: Scheme) -> bool:
        """Whether some runtime would load this weight wrongly, though another reads it. Plans avoid these."""

    def fused_group(self, name: str) -> str:
        """Weights with the same key are one matrix to the runtime: they need one format and one tensor scale."""

    def format_group(self, name: str) -> str:
        """Weights with the same key get one format in a plan. Each is one or more fused groups."""

    def writer(self, source: Checkpoint, shard_bytes: int) -> Writer: ...


def objection_to_scheme(target: type[Target] | Target, scheme: Scheme) -> str | None:
    format = scheme.format
    if format.name not in target.formats:
        return f"{target.name} cannot hold {format.name}; it takes {', '.join(target.formats)}"
    blocks = target.formats[format.name].blocks
    if format.block not in blocks and not (ANY_LENGTH in blocks and isinstance(format.block, int)):
        valid = " or ".join("a number" if block == ANY_LENGTH else str(block) for block in blocks)
        return f"{target.name} cannot hold {format.name} with block={format.block}; the block must be {valid}"
    return None


def objection_to_rows(target: Target, length: int, scheme: Scheme) -> str | None:
    for multiple in (target.formats[scheme.format.name].row_multiple, scheme.format.block):
        if isinstance(multiple, int) and length % multiple:
            return f"{target.name} needs rows of a multiple of {multiple} values for {scheme}, not of {length}"
    return None

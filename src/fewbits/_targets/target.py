"""What a planner and an export ask of the runtime that they write for. Each folder here implements it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

from fewbits._architectures import Architecture
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._formats import ActivationScheme, FloatType, Scheme, as_scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._targets.presets import Preset

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix
    from fewbits._targets.model import Outline, TargetModel

#: In `Holds.blocks`: a block of any whole number of values.
ANY_LENGTH = 0


class Holds(NamedTuple):
    """The blocks in which a target holds one format, and what the length of a row must be a multiple of."""

    blocks: tuple[int | str, ...]
    row_multiple: int = 1


class Options(NamedTuple):
    """The schemes among which a budget may choose for one weight."""

    #: The weight's bytes in each.
    sizes: dict[Scheme, int]
    #: Weights with the same key must get the same scheme.
    group: str
    #: If there are none: why not.
    reason: str | None


class Output(NamedTuple):
    """What the user asked of the files, apart from their tensors."""

    #: The name of the file or folder.
    name: str
    #: The size of the largest file, if one was given.
    shard_size: int | None = None
    #: The type or preset that was named, and the importance file that was used.
    label: str | None = None
    imatrix: Imatrix | None = None


@dataclass(frozen=True)
class Target(ABC):
    """What one runtime can hold of one model family. It sees names and shapes only, and has no state."""

    name: ClassVar[str]
    #: What loads it, in words.
    runtimes: ClassVar[str]
    is_folder: ClassVar[bool]
    #: An output whose name ends so is meant for this target.
    suffix: ClassVar[str] = ""
    formats: ClassVar[Mapping[str, Holds]]
    #: The names that its users know for a whole model, in lower case. They go before a format of the same name.
    presets: ClassVar[Mapping[str, Preset]] = {}
    #: Names that only convert the weights to another float.
    conversions: ClassVar[Mapping[str, FloatType]] = {}
    #: Formats that stand for another when they are named for a whole model, without options.
    aliases: ClassVar[Mapping[str, str]] = {}
    #: Whether the embedding and the head are quantized too when one scheme is named for a whole model.
    quantizes_embedding_and_head: ClassVar[bool] = False
    #: By format: a factor on its loss, so that a budget is less ready to choose one that runs slowly.
    speed_penalty: ClassVar[Mapping[str, float]] = {}
    #: Formats that are useless without text or an imatrix.
    needs_importance: ClassVar[frozenset[str]] = frozenset()
    #: Further schemes to choose from, for which the runtime rounds a weight's inputs less coarsely.
    with_finer_inputs: ClassVar[tuple[str, ...]] = ()
    #: Whether the source may be a GGUF. Its tensors that have the wanted type already are then copied.
    takes_gguf: ClassVar[bool] = False
    #: Whether it can store float32 scales for a format that has float16 ones.
    widens_scales: ClassVar[bool] = False
    #: Whether it can tell the runtime to round activations and the KV cache.
    holds_activations: ClassVar[bool] = False
    #: If not: how its users choose the type of the cache.
    kv_cache_hint: ClassVar[str] = ""
    #: Whether the runtime applies a tensor scale to any weight that has one.
    applies_every_tensor_scale: ClassVar[bool] = True
    #: If not: the format to suggest in place of one that needs a tensor scale.
    format_without_tensor_scale: ClassVar[str] = ""
    #: Whether a weight that is stored [in, out] is written [out, in].
    untransposes: ClassVar[bool] = False
    #: Whether an export is checked by loading it in transformers, or in llama.cpp, if that is installed.
    is_checked_in_transformers: ClassVar[bool] = False
    is_checked_in_llama_cpp: ClassVar[bool] = False
    #: Whether its loader may lack a family altogether, which only a dry run shows.
    loader_lacks_families: ClassVar[bool] = False
    #: Whether a size can also count the memory that the runtime needs for a context.
    counts_context: ClassVar[bool] = False

    architecture: Architecture
    #: Whether the runtime is going to round the inputs of projections.
    rounds_inputs: bool = False

    @classmethod
    def for_source(cls, source: Checkpoint, architecture: Architecture) -> Self:
        """Return the target for this model. Only the config and the tensors' names, shapes and dtypes are read."""
        return cls(architecture)

    def options(self, name: str, shape: Sequence[int], offered: Iterable[Scheme] | None = None) -> Options:
        """Return those of the `offered` schemes that suit this weight. By default, the usual ones are offered."""
        if offered is None:
            offered = map(as_scheme, self.usual_schemes(name, shape))
        reasons = {scheme: self.why_unsupported(name, shape, scheme) for scheme in offered}
        supported = [scheme for scheme, reason in reasons.items() if reason is None]
        safe = [scheme for scheme in supported if not self.loads_wrongly(name, scheme)]
        sizes = {scheme: self.bytes_in(name, shape, scheme) for scheme in safe or supported}
        reason = None if sizes else next(iter(reasons.values()), None)
        return Options(sizes, self.format_group(name), reason)

    def row_length(self, name: str, shape: Sequence[int]) -> int:
        """Return the length of the rows along which a weight's blocks run in this target."""
        return shape[-1]

    def bytes_in(self, name: str, shape: Sequence[int], scheme: Scheme) -> int:
        """Return the size of a weight's codes and scales."""
        input_axis = len(shape) - 2 if self.architecture.is_transposed(name) else len(shape) - 1
        return stored_bytes(tuple(shape), input_axis, scheme)

    @classmethod
    def why_scheme_unsupported(cls, scheme: Scheme) -> str | None:
        """Say why no weight can be stored in this scheme, if that is so."""
        format = scheme.format
        if format.name not in cls.formats:
            return f"{cls.name} cannot hold {format.name}; it takes {', '.join(cls.formats)}"
        blocks = cls.formats[format.name].blocks
        if format.block in blocks or (ANY_LENGTH in blocks and isinstance(format.block, int)):
            return None
        valid = " or ".join("a number" if block == ANY_LENGTH else str(block) for block in blocks)
        return f"{cls.name} cannot hold {format.name} with block={format.block}; the block must be {valid}"

    @classmethod
    def why_rows_unsupported(cls, length: int, scheme: Scheme) -> str | None:
        for multiple in (cls.formats[scheme.format.name].row_multiple, scheme._by_rows.format.block):
            if isinstance(multiple, int) and length % multiple:
                format = Scheme(scheme.format)
                return f"{cls.name} needs rows of a multiple of {multiple} values for {format}, not of {length}"
        return None

    @staticmethod
    def check_config(outline: Checkpoint) -> None:
        """Refuse what config.json alone shows, before a hub model's weights are downloaded."""
        return

    @staticmethod
    def why_not_advised(source: Checkpoint) -> str | None:
        """Say so if only the runtime's loader could tell whether an export of this source runs."""
        return None

    @staticmethod
    @abstractmethod
    def is_own_kind(source: Checkpoint) -> bool:
        """Tell whether the source is already the kind of file or folder that the runtime reads."""

    def as_written(self, scheme: Scheme) -> Scheme:
        """Return the scheme with whatever the runtime demands of its scales."""
        return scheme

    def fallback_for(self, model: Outline, name: str, named: Scheme | FloatType) -> Scheme | FloatType | None:
        """Return what this weight gets when this is named for the whole model. None keeps it as it is."""
        return named

    def fallback_note(self, named: Scheme, given: Scheme, projections: str) -> str:
        """Say why some `projections`, counted in words, got another scheme from `fallback_for`."""
        cause = f"{named.format.block} does not divide all the rows"
        return f"{named} fell back to {given.format.name} in {projections}: {cause}."

    def mixes(self, source: Checkpoint, name: str) -> bool:
        """Tell whether the runtime loads this weight quantized, beside weights in other formats."""
        return True

    @abstractmethod
    def usual_schemes(self, name: str, shape: Sequence[int]) -> tuple[str, ...]:
        """List the schemes that are worth choosing from for this weight."""

    @abstractmethod
    def why_unsupported(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        """Say why this weight cannot be stored in this scheme. The reason names no tensor, so many can share it."""

    @abstractmethod
    def loads_wrongly(self, name: str, scheme: Scheme, inputs: ActivationScheme | None = None) -> bool:
        """Tell whether some runtime would refuse or misread this weight, though another reads it. Plans avoid that."""

    @abstractmethod
    def fused_group(self, name: str) -> str:
        """Weights with the same key are one matrix to the runtime: they need one format and one tensor scale."""

    @abstractmethod
    def format_group(self, name: str) -> str:
        """Weights with the same key get one scheme under a budget. Each such group is one or more fused groups."""

    @abstractmethod
    def model(self, source: Checkpoint, output: Output) -> TargetModel:
        """Prepare all that does not depend on the schemes. Call `opening.model_for`, which readies the source."""

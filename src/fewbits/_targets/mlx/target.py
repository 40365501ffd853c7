"""What mlx-lm can hold."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import ClassVar, Self

from fewbits._architectures import Architecture, Role, is_position_table, without_expert
from fewbits._architectures.mlx.families import mlx_family
from fewbits._architectures.mlx.placement import is_cut_by_head, is_in_tower, placement_of
from fewbits._architectures.mlx.record import MlxFamily
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.matrices import matrices_of
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import AFFINE_BLOCKS, FLOAT16, ActivationScheme, FloatType, Scheme, as_scheme
from fewbits._targets.mlx.config import check_settings
from fewbits._targets.mlx.entries import module_entries
from fewbits._targets.mlx.model import MlxModel
from fewbits._targets.model import Outline, TargetModel
from fewbits._targets.spelling import spelling_in_export
from fewbits._targets.target import Holds, Output, Target

_WIDTHS = (2, 3, 4, 5, 6, 8)
_SMALLEST_GROUP = min(AFFINE_BLOCKS)
_MODEL_DTYPES = ("bfloat16", "float16", "float32")


def _searching(widths: Sequence[int], group: int) -> tuple[str, ...]:
    return tuple(f"mlx{bits}:scale=search,block={group}" for bits in widths)


USUAL_SCHEMES = (*_searching(_WIDTHS, 64), *_searching(_WIDTHS, 128), *_searching((3, 4), 32))
#: For rows that only the smallest group divides.
NARROW_SCHEMES = _searching(_WIDTHS, 32)


@dataclass(frozen=True)
class MlxTarget(Target):
    name = "mlx"
    runtimes = "mlx-lm"
    is_folder = True
    formats: ClassVar[Mapping[str, Holds]] = {
        **{f"mlx{bits}": Holds(AFFINE_BLOCKS) for bits in _WIDTHS},
        "mxfp4": Holds((32,)),
        "nvfp4": Holds((16,), _SMALLEST_GROUP),
        "mxfp8_e4m3": Holds((32,)),
    }
    quantizes_embedding_and_head = True
    applies_every_tensor_scale = False
    format_without_tensor_scale = "mlx4"
    kv_cache_hint = "mlx-lm quantizes its cache when it is run with --kv-bits"
    untransposes = True
    loader_lacks_families = True

    family: MlxFamily = field(default_factory=lambda: mlx_family({}))
    #: The dtype in which mlx-lm will run the model. Scales of any other would make it compute in float32.
    dtype: str = "bfloat16"

    @classmethod
    def for_source(cls, source: Checkpoint, architecture: Architecture) -> Self:
        values = Counter[str]()
        for tensor in source.tensors:
            values[tensor.dtype] += math.prod(tensor.shape)
        return cls(architecture, family=mlx_family(source.config), dtype=max(_MODEL_DTYPES, key=values.__getitem__))

    @staticmethod
    def check_config(outline: Checkpoint) -> None:
        check_settings(outline)

    @staticmethod
    def why_not_advised(source: Checkpoint) -> str | None:
        family = mlx_family(source.config)
        if family.is_tested or family.refusal:
            return None
        model_type = source.config.get("model_type")
        return f"{model_type} was not tested in mlx-lm. Where that is installed, 'quantize -f mlx4' tries it there."

    @staticmethod
    def is_own_kind(source: Checkpoint) -> bool:
        return source.is_mlx

    def as_written(self, scheme: Scheme) -> Scheme:
        """A float32 model has bfloat16 scales too, which are widened as they are written."""
        return _with_float16_scales(scheme) if scheme.format.has_biases and self.dtype == "float16" else scheme

    def row_length(self, name: str, shape: Sequence[int]) -> int:
        is_transposed = len(shape) > 1 and self.architecture.is_transposed(name)
        return shape[-2] if is_transposed else shape[-1]

    def bytes_in(self, name: str, shape: Sequence[int], scheme: Scheme) -> int:
        length = self.row_length(name, shape)
        return math.prod(shape) // length * _row_bytes(length, scheme, self.dtype)

    def fallback_for(self, model: Outline, name: str, named: Scheme | FloatType) -> Scheme | FloatType | None:
        tensor = model.source[name]
        if isinstance(named, FloatType) or not tensor.shape:
            return None
        if named.format.element.bits < 8 and self._needs_8_bits(tensor):
            named = as_scheme("mlx8:scale=search")
        if not named.format.has_biases:
            return named
        length = self.row_length(name, tensor.shape)
        fitting = [group for group in AFFINE_BLOCKS if group <= int(named.format.block) and length % group == 0]
        return _in_groups_of(named, max(fitting, default=_SMALLEST_GROUP))

    def fallback_note(self, named: Scheme, given: Scheme, projections: str) -> str:
        if given.format.name != named.format.name:
            return (
                f"As mlx-lm's converter does for {self.architecture.name}, {projections} got "
                f"{spelling_in_export(given)}. --tensor-type, --bits or --size choose otherwise."
            )
        cause = f"{named.format.block} does not divide all the rows"
        return f"{spelling_in_export(named)} fell back to groups of {given.format.block} in {projections}: {cause}."

    def usual_schemes(self, name: str, shape: Sequence[int]) -> tuple[str, ...]:
        affine = NARROW_SCHEMES if self.row_length(name, shape) % 64 else USUAL_SCHEMES
        # MXFP4 is exact for the experts that were released in it.
        return (*affine, "mxfp4:scale=search") if self.architecture.role(name) is Role.EXPERT else affine

    def why_unsupported(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        if reason := self.why_scheme_unsupported(scheme) or self._why_never_quantized(name, shape):
            return reason
        if scheme.format.scale_type == FLOAT16 and self.dtype != "float16":
            return f"mlx has scales in the model's dtype, which is {self.dtype}: leave out scale_type"
        return self.why_rows_unsupported(self.row_length(name, shape), scheme)

    def loads_wrongly(self, name: str, scheme: Scheme, inputs: ActivationScheme | None = None) -> bool:
        """A report measures nvfp4 with its tensor scale, so a plan takes any other format first."""
        return scheme.format.has_tensor_scale

    def fused_group(self, name: str) -> str:
        """A layer's experts are one stack for each projection. Nothing else is fused."""
        return without_expert(name)

    def format_group(self, name: str) -> str:
        return without_expert(name)

    def model(self, source: Checkpoint, output: Output) -> TargetModel:
        return MlxModel(source, self, output, self.family, self.dtype)

    def _needs_8_bits(self, tensor: Tensor) -> bool:
        pattern = self.family.at_8_bits
        if pattern is None:
            return False
        matrix = matrices_of(tensor, self.architecture)[0]
        return re.search(pattern, placement_of(matrix, tensor.shape[-2:], self.family).pieces[0].name) is not None

    def _why_never_quantized(self, name: str, shape: Sequence[int]) -> str | None:
        architecture = self.architecture
        role = architecture.role(name)
        if is_in_tower(name, architecture):
            return "mlx-lm runs no vision or audio tower"
        if role is Role.EXPERT and len(shape) == 3:
            is_known = self.family.is_tested or architecture.experts.loading == "merged"
            return None if is_known else "it is not known here how mlx-lm loads this family's stacked experts"
        if len(shape) != 2 or not name.endswith(".weight") or role in (Role.NORM, Role.OTHER):
            return "it is not the weight of a linear layer"
        if role is Role.ROUTER or is_position_table(name):
            return "mlx keeps routers and tables of positions as they are stored"
        if is_cut_by_head(name):
            return "mlx-lm cuts it by head as it loads it, and would round it again"
        if architecture.is_transposed(name) and not self.family.is_tested:
            return "it is not known here how mlx-lm loads this family's transposed weights"
        return None


@lru_cache(maxsize=512)
def _with_float16_scales(scheme: Scheme) -> Scheme:
    return Scheme(replace(scheme.format, scale_type=FLOAT16), scale=scheme.scale)


@lru_cache(maxsize=512)
def _in_groups_of(scheme: Scheme, group: int) -> Scheme:
    return Scheme(scheme.format, scale=scheme.scale, block=group)


@lru_cache(maxsize=4096)
def _row_bytes(length: int, scheme: Scheme, dtype: str) -> int:
    return sum(entry.size for entry in module_entries("weight", (1, length), scheme, dtype))

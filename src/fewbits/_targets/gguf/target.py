"""What llama.cpp can hold."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from fewbits._architectures import Role, is_position_table, without_expert
from fewbits._architectures.gguf_tensor_scales import scales_role
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._formats import FLOAT_TYPES, FORMATS, RECORDS, ActivationScheme, FloatType, Scheme
from fewbits._formats.records import SUPER_BLOCK
from fewbits._targets.gguf import presets as llama_quantize
from fewbits._targets.model import Outline, TargetModel
from fewbits._targets.presets import SizePreset
from fewbits._targets.target import Holds, Output, Target

#: llama-quantize has no such names, and so no type for the rows that these do not divide.
_WITHOUT_FALLBACK = ("mxfp4", "nvfp4")
_BELOW_FOUR_BITS = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "q2_k", "iq3_xxs", "q3_k", "iq3_s")


class GgufTarget(Target):
    name = "gguf"
    runtimes = "llama.cpp"
    is_folder = False
    suffix = ".gguf"
    formats: ClassVar[Mapping[str, Holds]] = {
        "mxfp4": Holds((32,)),
        "nvfp4": Holds((16,), 64),
        "iq4_nl": Holds((32,)),
        "int4": Holds((32,)),
        "int8": Holds((32,)),
        **{name: Holds((FORMATS[name].block,)) for name in RECORDS},
    }
    presets: ClassVar[Mapping[str, SizePreset]] = {
        name: SizePreset(llama_quantize.pure_type(name))
        for name in (*llama_quantize.MIXES, *llama_quantize.SHORT_NAMES)
    }
    aliases = llama_quantize.INTEGER_TYPES
    quantizes_embedding_and_head = True
    conversions: ClassVar[Mapping[str, FloatType]] = {"f16": FLOAT_TYPES["float16"], "bf16": FLOAT_TYPES["bfloat16"]}
    #: On a CPU, llama.cpp runs Q4_K faster than IQ4_XS. By error alone, Q4_K would hardly ever be chosen. The lattices
    #: look their values up too, and would otherwise take IQ4_XS's place.
    speed_penalty: ClassVar[Mapping[str, float]] = {name: 1.3 for name in RECORDS if name.startswith("iq")}
    #: llama-quantize refuses IQ3_XXS too. But unlike these, it then still does better than Q2_K, which both allow.
    needs_importance = frozenset({"iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s"})
    #: It is as large as Q5_K, and a little less exact. But on a CPU its inputs get a scale for every 32, not 256.
    with_finer_inputs = ("q5_0",)
    takes_gguf = True
    applies_every_tensor_scale = False
    format_without_tensor_scale = "iq4_nl"
    kv_cache_hint = "llama.cpp chooses its cache's type as it starts, with --cache-type-k and --cache-type-v"
    untransposes = True
    is_checked_in_llama_cpp = True
    counts_context = True

    @staticmethod
    def check_config(outline: Checkpoint) -> None:
        # The gguf package is slow to import.
        from fewbits._targets.gguf.sources import check_convertible

        check_convertible(outline)

    @staticmethod
    def is_own_kind(source: Checkpoint) -> bool:
        return source.gguf is not None

    def row_length(self, name: str, shape: Sequence[int]) -> int:
        is_transposed = len(shape) > 1 and self.architecture.is_transposed(name)
        return shape[-2] if is_transposed else shape[-1]

    def fallback_for(self, model: Outline, name: str, named: Scheme | FloatType) -> Scheme | FloatType | None:
        shape = model.source[name].shape
        if self._why_never_quantized(name, shape):
            return None
        if isinstance(named, FloatType):
            return named
        wanted = named.format.name
        row_length = self.row_length(name, shape)
        role = self.architecture.role(name)
        if role is Role.EMBEDDING and self._has_own_head(model):
            type_name = llama_quantize.embedding_type(wanted, row_length)
        elif role in (Role.EMBEDDING, Role.HEAD):
            family = (model.source.gguf or {}).get("general.architecture")
            type_name = llama_quantize.head_type(wanted, row_length, family)
        elif wanted in _WITHOUT_FALLBACK:
            return named
        else:
            type_name = llama_quantize.fallback_for(wanted, row_length)
        if type_name == wanted:
            return named
        return self.conversions.get(type_name) or Scheme(type_name, scale="search")

    def usual_schemes(self, name: str, shape: Sequence[int]) -> tuple[str, ...]:
        """Each runs on the CPU, CUDA and Metal, which NVFP4 does not."""
        # MXFP4 is the smallest type for narrow rows, and exact for the experts that were released in it.
        if self.row_length(name, shape) % SUPER_BLOCK:
            return "mxfp4:scale=search", "iq4_nl:scale=search", "q4_1", "q5_0", "q5_1", "q8_0"
        if self.architecture.role(name) is Role.EXPERT:
            return *_BELOW_FOUR_BITS, "iq4_xs", "mxfp4:scale=search", "q4_k", "q5_k", "q6_k", "q8_0"
        return *_BELOW_FOUR_BITS, "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0"

    def why_unsupported(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        if reason := self.why_scheme_unsupported(scheme) or self._why_never_quantized(name, shape):
            return reason
        if scheme.format.has_tensor_scale and not self.architecture.role(name).is_projection:
            return f"gguf has no tensor scale for embeddings or the head, which {scheme.format.name} needs"
        return self.why_rows_unsupported(self.row_length(name, shape), scheme)

    def loads_wrongly(self, name: str, scheme: Scheme, inputs: ActivationScheme | None = None) -> bool:
        if not scheme.format.has_tensor_scale:
            return False
        family = self.architecture.gguf
        return family is None or not scales_role(family.architecture, self.architecture.role(name))

    def fused_group(self, name: str) -> str:
        """llama.cpp fuses nothing, and gives even each expert its own tensor scale."""
        return name

    def format_group(self, name: str) -> str:
        """A layer's experts are stacked."""
        return without_expert(name)

    def model(self, source: Checkpoint, output: Output) -> TargetModel:
        # The gguf package is slow to import, and a plan from a report may not need it.
        from fewbits._targets.gguf.model import GgufModel

        return GgufModel(source, self, output)

    def _has_own_head(self, model: Outline) -> bool:
        """A stored copy of a tied head is not written. Per-layer embeddings then have the head's type too."""
        return any(self.architecture.role(name) is Role.HEAD and model.writes(name) for name in model.source)

    def _why_never_quantized(self, name: str, shape: Sequence[int]) -> str | None:
        role = self.architecture.role(name)
        is_weight = name.endswith(".weight") or (role is Role.EXPERT and len(shape) == 3)
        if not is_weight or math.prod(shape[:-1]) < 2:
            return "it is not the weight of a linear layer"
        if role is Role.VISION:
            return "a GGUF of a language model has no vision tower"
        if role in (Role.ROUTER, Role.NORM, Role.OTHER) or is_position_table(name):
            return "llama.cpp reads it only unquantized"
        return None

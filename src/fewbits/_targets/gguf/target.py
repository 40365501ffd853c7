"""What llama.cpp can hold."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from fewbits._architectures import Architecture, Role
from fewbits._architectures.gguf_tensor_scales import scales_role
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._formats import FLOAT_TYPES, FORMATS, RECORDS, ActivationScheme, FloatType, Scheme
from fewbits._targets.gguf.presets import FALLBACKS, PRESETS
from fewbits._targets.target import Holds, Output, Writer, why_rows_unsupported, why_scheme_unsupported

_SMALL_BLOCK = 32


class GgufTarget:
    name: ClassVar[str] = "gguf"
    runtimes: ClassVar[str] = "llama.cpp"
    is_folder: ClassVar[bool] = False
    formats: ClassVar[Mapping[str, Holds]] = {
        "mxfp4": Holds((32,)),
        "nvfp4": Holds((16,), 64),
        "iq4_nl": Holds((32,)),
        "int4": Holds((32,)),
        "int8": Holds((32,)),
        **{name: Holds((FORMATS[name].block,)) for name in RECORDS},
    }
    #: Not NVFP4: Metal does not run it, and many families cannot have its tensor scale.
    menu: ClassVar[tuple[str, ...]] = ("mxfp4:scale=search", "iq4_nl:scale=search", "int8")
    presets: ClassVar[tuple[str, ...]] = PRESETS
    conversions: ClassVar[Mapping[str, FloatType]] = {"f16": FLOAT_TYPES["float16"], "bf16": FLOAT_TYPES["bfloat16"]}
    widens_scales: ClassVar[bool] = False
    holds_rounding: ClassVar[bool] = False
    #: On a CPU, llama.cpp runs Q4_K faster than IQ4_XS. By error alone, Q4_K would hardly ever be chosen.
    speed_penalty: ClassVar[Mapping[str, float]] = {"iq4_xs": 1.3}

    def __init__(self, architecture: Architecture, *, rounds_inputs: bool = False) -> None:
        self.architecture = architecture

    @staticmethod
    def copies_codes_of(checkpoint: Checkpoint) -> bool:
        return checkpoint.gguf is not None

    def why_unsupported(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        if reason := why_scheme_unsupported(self, scheme) or self._why_never_quantized(name, shape):
            return reason
        if scheme.format.has_tensor_scale and not self.architecture.role(name).is_projection:
            return f"gguf has no tensor scale for embeddings or the head, which {scheme.format.name} needs"
        return why_rows_unsupported(self, self._row_length(name, shape), scheme)

    def fallback_for(self, name: str, shape: Sequence[int], wanted: Scheme | FloatType) -> Scheme | FloatType | None:
        """As in llama-quantize."""
        if isinstance(wanted, Scheme) and not wanted.format._is_ggml:
            return wanted
        if self._why_never_quantized(name, shape):
            return None
        if isinstance(wanted, FloatType):
            return wanted
        format, length = wanted.format.name, self._row_length(name, shape)
        if self.architecture.role(name) in (Role.EMBEDDING, Role.HEAD) and format != "q8_0":
            format = "q6_k"
        if length % _SMALL_BLOCK:
            return FLOAT_TYPES["float16"]
        return Scheme(FALLBACKS[format] if length % int(FORMATS[format].block) else format, scale="search")

    def size_menu(self, name: str, shape: Sequence[int]) -> tuple[str, ...]:
        """Each runs on the CPU, CUDA and Metal. MXFP4 is exact for releases in it, and the least for narrow rows."""
        if self._row_length(name, shape) % 256:
            return "mxfp4:scale=search", "iq4_nl:scale=search", "q4_1", "q5_0", "q5_1", "q8_0"
        experts = ("mxfp4:scale=search",) * (self.architecture.role(name) is Role.EXPERT)
        return "q2_k", "q3_k", "iq4_xs", *experts, "q4_k", "q5_k", "q6_k", "q8_0"

    def mixes(self, source: Checkpoint, name: str) -> bool:
        return True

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
        if self.architecture.experts.stack_of(name) is None:
            return name
        *layer, _, part, _ = name.split(".")
        return ".".join([*layer, part])

    def writer(self, source: Checkpoint, output: Output) -> Writer:
        # The gguf package is slow to import, and a plan does not need it.
        from fewbits._targets.gguf.write import GgufWriter

        return GgufWriter(source, self.architecture, output)

    def _why_never_quantized(self, name: str, shape: Sequence[int]) -> str | None:
        role = self.architecture.role(name)
        is_weight = name.endswith(".weight") or (role is Role.EXPERT and len(shape) == 3)
        if not is_weight or math.prod(shape[:-1]) < 2:
            return "it is not the weight of a linear layer"
        if role is Role.VISION:
            return "a GGUF of a language model has no vision tower"
        if role in (Role.ROUTER, Role.NORM, Role.OTHER) or name.endswith("wpe.weight"):
            return "llama.cpp reads it only unquantized"
        return None

    def _row_length(self, name: str, shape: Sequence[int]) -> int:
        return shape[-2 if len(shape) > 1 and self.architecture.is_transposed(name) else -1]

"""What compressed-tensors can hold, as transformers and vLLM load it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import ClassVar

from fewbits._architectures import Role
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.experts import is_stack
from fewbits._formats import TILE, TILED, ActivationScheme, Integer, Scheme
from fewbits._targets.compressed_tensors import vllm
from fewbits._targets.compressed_tensors.config import has_tied_head
from fewbits._targets.compressed_tensors.merging import is_merged_expert, merges_wrongly
from fewbits._targets.compressed_tensors.model import CompressedTensorsModel
from fewbits._targets.compressed_tensors.presets import PRESETS
from fewbits._targets.model import TargetModel
from fewbits._targets.target import ANY_LENGTH, Holds, Output, Target

USUAL_SCHEMES = (
    "mxfp4:scale=search",
    "nvfp4:scale=search",
    *(f"int4:scale=search,block={length}" for length in (128, 64, 32)),
    "int8:block=row",
    # For experts, which vLLM does not take by row.
    "int8:block=32",
)


class CompressedTensorsTarget(Target):
    name = "compressed-tensors"
    runtimes = "vLLM and transformers"
    is_folder = True
    formats: ClassVar[Mapping[str, Holds]] = {
        "mxfp4": Holds((32,)),
        "nvfp4": Holds((16,)),
        "mxfp8_e4m3": Holds((32,)),
        "int4": Holds((ANY_LENGTH, "row"), 8),
        "uint4": Holds((ANY_LENGTH,), 8),
        "int8": Holds((ANY_LENGTH, "row"), 4),
        "fp8_e4m3": Holds(("row", "tensor", TILED)),
    }
    presets = PRESETS
    widens_scales = True
    holds_activations = True
    is_checked_in_transformers = True

    def as_written(self, scheme: Scheme) -> Scheme:
        return _with_scales_that_fit_bfloat16(scheme)

    @staticmethod
    def is_own_kind(source: Checkpoint) -> bool:
        return source.gguf is None and not source.is_mlx

    def row_length(self, name: str, shape: Sequence[int]) -> int:
        """A stack's experts are written one by one, [out, in]. Any other weight is written as it is stored."""
        is_transposed_stack = len(shape) == 3 and self.architecture.experts.is_transposed
        return shape[1] if is_transposed_stack else shape[-1]

    def usual_schemes(self, name: str, shape: Sequence[int]) -> tuple[str, ...]:
        return USUAL_SCHEMES

    def mixes(self, source: Checkpoint, name: str) -> bool:
        role = self.architecture.role(name)
        if role is Role.HEAD:
            return bool(self.architecture.in_vllm.packs_head) and not has_tied_head(source, self.architecture)
        return role is not Role.EMBEDDING

    def why_unsupported(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        if reason := self.why_scheme_unsupported(scheme):
            return reason
        role = self.architecture.role(name)
        if role is Role.EXPERT and len(shape) == 3:
            return self._why_stack_unsupported(name, shape, scheme)
        if len(shape) != 2 or not name.endswith(".weight"):
            return "it is not the weight of a linear layer"
        if role is Role.EMBEDDING and scheme.format.name not in ("int4", "int8"):
            return "it is not the weight of a linear layer, and an embedding takes only int4 or int8"
        if reason := vllm.reason_to_keep(self.architecture, name, shape[0], scheme):
            return reason
        if self.architecture.is_transposed(name) and scheme._by_rows != scheme:
            return f"a weight that is stored transposed takes no block={scheme.format.block}"
        # Blocks run along the stored rows, which for a transposed weight are its outputs.
        return self.why_rows_unsupported(shape[1], scheme)

    def loads_wrongly(self, name: str, scheme: Scheme, inputs: ActivationScheme | None = None) -> bool:
        if is_merged_expert(self.architecture, name) and merges_wrongly(scheme.format, inputs):
            return True
        return vllm.why_unsupported(self.architecture.role(name), scheme, rounds_inputs=inputs is not None) is not None

    def fused_group(self, name: str) -> str:
        return self.architecture.fused_group(name)

    def format_group(self, name: str) -> str:
        if not self.architecture.loads_packed:
            return "(all)"
        # transformers decodes all merged experts in one way, and vLLM those of a layer.
        return "(experts)" if is_merged_expert(self.architecture, name) else vllm.module_of(self.architecture, name)

    def model(self, source: Checkpoint, output: Output) -> TargetModel:
        return CompressedTensorsModel(source, self, output)

    def _why_stack_unsupported(self, name: str, shape: Sequence[int], scheme: Scheme) -> str | None:
        experts = self.architecture.experts
        if experts.loading is None:
            return "it is not known here how transformers loads this family's stacked experts"
        rules = self.architecture.in_vllm
        is_for_vllm_only = experts.loading == "stacks"
        if not is_stack(shape, name, experts) or (is_for_vllm_only and not rules.reads_split_stacks):
            return "transformers loads this family's stacked experts only unquantized"
        if is_for_vllm_only or (is_merged_expert(self.architecture, name) and merges_wrongly(scheme.format)):
            if cause := vllm.why_unsupported(Role.EXPERT, scheme, rounds_inputs=self.rounds_inputs):
                return f"transformers does not read them in {Scheme(scheme.format)}, and nor does vLLM: {cause}"
            if rules.unknown and re.search(rules.unknown, name):
                return f"transformers does not read them in {Scheme(scheme.format)}, and vLLM does not know their names"
        outputs, inputs = shape[:0:-1] if experts.is_transposed else shape[1:]
        if scheme.format.block == TILED and outputs % (TILE * len(experts.parts_in(name))):
            return vllm.NOT_WHOLE_TILES
        return self.why_rows_unsupported(inputs, scheme)


@lru_cache(maxsize=512)
def _with_scales_that_fit_bfloat16(scheme: Scheme) -> Scheme:
    """Runtimes cast the scales of integers to the model's dtype, which must not change them."""
    if not isinstance(scheme.format.element, Integer):
        return scheme
    return Scheme(replace(scheme.format, scales_fit_bfloat16=True), scale=scheme.scale, rounding=scheme.rounding)

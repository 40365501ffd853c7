"""Arranging a model's tensors and config so that transformers and vLLM load them."""

from collections.abc import Mapping
from typing import NamedTuple

from fewbits._architectures import Role
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.experts import is_stack, split, stacked, stacks_of_parts
from fewbits._checkpoints.quantizing import converted
from fewbits._checkpoints.runtime_rounding import ActivationSchemes, is_cache, with_room_for_scales
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme
from fewbits._targets.compressed_tensors import vllm
from fewbits._targets.compressed_tensors.config import export_config
from fewbits._targets.compressed_tensors.layout import CompressedTensorsLayout
from fewbits._targets.compressed_tensors.merging import unquantized_parts, why_misread
from fewbits._targets.encodings import widening_exponent
from fewbits._targets.folder_model import FolderModel
from fewbits._targets.layout import Assignment
from fewbits._targets.model_card import ForRuntime
from fewbits._targets.target import Output, Target


class _ByMatrix(NamedTuple):
    """An assignment under the names of a checkpoint whose experts are split."""

    schemes: dict[str, Scheme]
    activations: ActivationSchemes
    #: On experts that could not have what was asked.
    notes: list[str]


class CompressedTensorsModel(FolderModel):
    def __init__(self, source: Checkpoint, target: Target, output: Output) -> None:
        super().__init__(source, target, output, ForRuntime("compressed-tensors"))
        self.matrices = split(source, self.architecture.experts, self._stacks(source))

    def matrices_of(self, name: str) -> list[str]:
        tensor = self.source[name]
        if not self._is_stack(tensor):
            return [name]
        experts = self.architecture.experts
        return [part for expert in range(tensor.shape[0]) for part in experts.part_names(name, expert)]

    def layout(self, assignment: Assignment) -> CompressedTensorsLayout:
        architecture = self.architecture
        tensors = self._with_quantized_experts_split(converted(self.source, assignment.dtypes), assignment.schemes)
        schemes, activations, expert_notes = self._by_matrix(tensors, assignment)
        tensors = self._with_kept_experts_arranged(tensors, schemes, activations)

        def check_vllm_loads(failure: str, way_out: str) -> None:
            if cause := vllm.why_model_unsupported(tensors, architecture, schemes, activations):
                raise ValueError(
                    f"no runtime would load this export: transformers {failure}, and as for vLLM, {cause}. "
                    f"Change that, or {way_out}"
                )

        misread = why_misread(tensors, architecture, schemes, activations)
        if misread and "model_type" in tensors.config:
            check_vllm_loads(f"misreads {misread}", "keep the experts with --exclude '*.experts.*'")
        config, config_notes = export_config(tensors, architecture, schemes, activations)
        cache_failure = self._cache_failure(config["quantization_config"])
        if cache_failure:
            check_vllm_loads(cache_failure, "go without --kv-cache")

        notes = [*config_notes, *expert_notes, *self.card.notes]
        if not tensors.config:
            notes.append("The source has no config.json: add the model's fields to the export's.")
        layout = CompressedTensorsLayout(
            model=self,
            tensors=with_room_for_scales(tensors, activations),
            schemes={name: self.target.as_written(scheme) for name, scheme in schemes.items()},
            activations=activations,
            notes=tuple(notes),
            serving=vllm.serving(tensors, architecture, schemes, activations, has_tokenizer=self.has_tokenizer),
            config=config,
            transformers_failure=f"would misread {misread}, so the config stops it" if misread else cache_failure,
        )
        unusual = assignment.largest.keys() & schemes.keys()
        return layout.with_files({name: widening_exponent(schemes[name], assignment.largest[name]) for name in unusual})

    def _with_quantized_experts_split(self, tensors: Checkpoint, schemes: Mapping[str, Scheme]) -> Checkpoint:
        experts = self.architecture.experts
        stacks = [stack for stack in self._stacks(tensors) if stack in schemes or experts.loading == "modules"]
        return split(tensors, experts, stacks)

    def _by_matrix(self, tensors: Checkpoint, assignment: Assignment) -> _ByMatrix:
        schemes = {}
        activations = {site: scheme for site, scheme in assignment.activations.items() if is_cache(site)}
        notes: dict[str, None] = {}
        for name in tensors:
            assigned = name if name in assignment.schemes else self.architecture.experts.stack_of(name)
            if assigned is None or assigned not in assignment.schemes:
                continue
            scheme = assignment.schemes[assigned]
            if inputs := assignment.activations.get(assigned):
                asked = scheme, inputs
                if self.architecture.role(name) is Role.EXPERT:
                    scheme, inputs = vllm.for_experts(scheme, inputs)
                if (scheme, inputs) != asked:
                    notes[f"As vLLM needs, the experts are in {scheme}, with activations in {inputs.name}."] = None
                activations[name] = inputs
            schemes[name] = scheme
        return _ByMatrix(schemes, activations, list(notes))

    def _with_kept_experts_arranged(
        self, tensors: Checkpoint, schemes: Mapping[str, Scheme], activations: ActivationSchemes
    ) -> Checkpoint:
        """transformers is surest of stacks. But where vLLM would skip those without an error, they go one by one."""
        architecture = self.architecture
        experts = architecture.experts
        kept = stacks_of_parts(unquantized_parts(tensors, architecture, schemes), experts)
        if partly := sorted(kept & stacks_of_parts(schemes, experts)):
            raise ValueError(
                f"runtimes merge a layer's experts into {partly[0]}, so all of them must be quantized, or none; "
                "change --include, --exclude or the plan"
            )
        if architecture.in_vllm.reads_stacks or vllm.why_loader_fails(tensors, architecture, schemes, activations):
            return stacked(tensors, experts, kept) if experts.loading == "merged" else tensors
        if experts.loading == "merged" or why_misread(tensors, architecture, schemes, activations):
            return split(tensors, experts, self._stacks(tensors))
        return tensors

    def _cache_failure(self, quantization_config: Mapping[str, object]) -> str | None:
        builds_cache = "kv_cache_scheme" in quantization_config and not quantization_config["dequantize"]
        if builds_cache and not self.architecture.loads_rounded_cache:
            return f"fails on {self.architecture.name} in a mix with --kv-cache"
        return None

    def _stacks(self, tensors: Checkpoint) -> list[str]:
        return [tensor.name for tensor in tensors.tensors if self._is_stack(tensor)]

    def _is_stack(self, tensor: Tensor) -> bool:
        return is_stack(tensor.shape, tensor.name, self.architecture.experts)

"""Finding a model's record, or making a generic one from its tensors' names and shapes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fewbits._architectures.architecture import Architecture, Experts, InVllm, draft_layers_in
from fewbits._architectures.families import CONV1D, FAMILIES, NUMBERED_PARTS

Shapes = Mapping[str, Sequence[int]]

#: transformers reads their experts only in unquantized stacks. vLLM also reads them quantized, one by one.
_SPLIT_FOR_VLLM = ("gemma4", "gemma4_text", "qwen3_vl_moe")
#: They are released with experts one by one, and vLLM reads unquantized stacks too.
_STACKS_IN_VLLM = ("glm4_moe", "olmoe")
#: vLLM is tested to read their heads quantized.
_HEAD_PACKED_IN_VLLM = ("glm4_moe", "olmoe")
#: Families without a record whose exports are tested in vLLM's loader.
_TESTED_IN_VLLM = ("gemma3n_text", "gemma4", "gemma4_text", "glm4_moe", "olmoe", "qwen3_vl_moe")


def architecture_of(model_type: object, shapes: Shapes) -> Architecture:
    """`model_type` is that of config.json, or None. A generic record has no `model_types`."""
    record = next((family for family in FAMILIES if model_type in family.model_types), None)
    architecture = record or _generic(model_type, shapes)
    if draft_layers := draft_layers_in(shapes):
        return replace(architecture, draft_layers=draft_layers)
    return architecture


def _generic(model_type: object, shapes: Shapes) -> Architecture:
    has_conv1d = any(_is_stored_inputs_first(name, shape) for name, shape in shapes.items())
    experts = _experts(shapes)
    is_stacked = not any(".experts.0." in name for name in shapes)
    reads_stacks = is_stacked or model_type in _STACKS_IN_VLLM
    if model_type in _SPLIT_FOR_VLLM:
        experts = experts._replace(loading="stacks")
    if model_type == "qwen3_vl_moe":
        # It is released with transposed stacks, and vLLM takes that for granted. transformers saves them turned.
        experts = experts._replace(is_turned_on_load=True)
        reads_stacks = experts.is_transposed
    return Architecture(
        model_type if isinstance(model_type, str) else "an unknown family",
        transposed=CONV1D if has_conv1d else None,
        experts=experts,
        in_vllm=InVllm(
            is_tested=model_type in _TESTED_IN_VLLM,
            packs_head=True if model_type in _HEAD_PACKED_IN_VLLM else None,
            reads_stacks=reads_stacks,
            reads_split_stacks=model_type in _SPLIT_FOR_VLLM,
        ),
        # `generate` calls the encoder directly, which skips the hook that unpacks the weights.
        loads_packed=not has_conv1d and not _is_encoder_decoder(shapes),
    )


def _is_stored_inputs_first(name: str, shape: Sequence[int]) -> bool:
    """Other families use GPT-2's names for [out, in]. A layer that widens or narrows shows which it is."""
    match = re.search(CONV1D, name) if len(shape) == 2 else None
    if match is None:
        return False
    rows, columns = shape
    return rows > columns if "mlp.c_proj" in name else match[1] in ("c_attn", "c_fc") and columns > rows


def _experts(shapes: Shapes) -> Experts:
    stacks = {name.rpartition(".experts.")[2]: tuple(shape) for name, shape in shapes.items() if len(shape) == 3}
    gate_up, down = stacks.get("gate_up_proj"), stacks.get("down_proj")
    if gate_up and down:
        return Experts(is_transposed=gate_up[1:] == (down[2], 2 * down[1]))
    return Experts(NUMBERED_PARTS) if any(name.endswith(".experts.0.w1.weight") for name in shapes) else Experts()


def _is_encoder_decoder(shapes: Shapes) -> bool:
    return all(any(re.match(rf"(model\.)?{half}\.", name) for name in shapes) for half in ("encoder", "decoder"))

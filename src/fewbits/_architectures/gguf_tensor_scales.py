"""Where llama.cpp 0.5 applies the tensor scale of an NVFP4 weight.

Its loader takes `NAME.scale` in any architecture, but only some of their graphs use it. In the others the model then
gives noise. So this lists where it is known to be used.
"""

import re
from collections.abc import Collection

from fewbits._architectures.architecture import Role

_ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_SHARED_EXPERT = ("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp")
_QWEN_35 = (*_ATTENTION, "attn_gate", "ssm_alpha", "ssm_beta", "ssm_out", "nextn.eh_proj", "nextn.shared_head_head")

_SCALED = {
    "llama": (*_ATTENTION, *_MLP, *_EXPERTS),
    "mistral3": (*_ATTENTION, *_MLP, *_EXPERTS),
    "qwen2": _ATTENTION,
    "qwen3": (*_ATTENTION, *_MLP),
    "qwen3moe": (*_ATTENTION, *_EXPERTS),
    "qwen35": (*_QWEN_35, *_MLP),
    "qwen35moe": (*_QWEN_35, *_EXPERTS, *_SHARED_EXPERT),
    "gemma3": _ATTENTION,
    "gemma4": (*_ATTENTION, *_MLP),
    "phi3": _ATTENTION,
    "granite": _ATTENTION,
    "granitemoe": _ATTENTION,
    "gpt-oss": _ATTENTION,
    "gpt2": _ATTENTION,
}
_OF_ROLE = {Role.ATTENTION: _ATTENTION, Role.MLP: _MLP, Role.EXPERT: _EXPERTS}
_IN_LAYER = re.compile(r"blk\.\d+\.(.+)\.weight")


def applies_tensor_scale(architecture: str, weight: str, tensors: Collection[str]) -> bool:
    """All the names are llama.cpp's. `tensors` are those of the model."""
    match = _IN_LAYER.fullmatch(weight)
    if match is None or match[1] not in _SCALED.get(architecture, ()):
        return False
    # An MLP would scale its bias too, and aborts instead.
    return not (match[1] in _MLP and f"{weight.removesuffix('weight')}bias" in tensors)


def scales_role(architecture: str, role: Role) -> bool:
    """Whether it applies one to the weights of this role, for a plan that has only transformers' names."""
    return role in _OF_ROLE and set(_OF_ROLE[role]) <= set(_SCALED.get(architecture, ()))

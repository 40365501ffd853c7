"""What a tensor does in its model, judged by its name."""

import re

_ROLES = {
    "an embedding": r"embed(?!_out)|token_embd|(^|\.)(wte|wpe|shared|relative_attention_bias)\.weight$",
    "the head": r"lm_head|embed_out|^(output|head|score|classifier)\.weight$|^cls\.",
    "a router": r"(^|\.)(gate|router(\.\w+)?|shared_expert_gate|ffn_gate_inp)\.weight$",
}
#: Runtimes multiply by these as one matrix.
_FUSED = {
    "qkv": r"[qkv]_proj|w[qkv]|attn_[qkv]|query|key|value",
    "gate_up": r"(gate|up)_proj|w[13]|ffn_(gate|up)",
}


def reason_to_keep(name: str) -> str | None:
    """Why a tensor is not quantized unless it is asked for by its exact name."""
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), None)


def fused_group(name: str) -> str:
    """A name that fused projections share. Any other tensor has its own."""
    for group, pattern in _FUSED.items():
        if match := re.fullmatch(rf"(.*\.)?(?:{pattern})(\.weight)?", name):
            return f"{match[1] or ''}({group})"
    return name


def is_expert(name: str) -> bool:
    return re.search(r"(^|\.)experts\.\d+\.", name) is not None

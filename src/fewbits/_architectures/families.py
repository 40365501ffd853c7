"""The records. Each has a row in tests/families.py, which checks it against transformers."""

from fewbits._architectures.architecture import USUAL_FUSED, Architecture, Experts, InGguf, Role

CONV1D = r"(?:^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$"
NUMBERED_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}

_WITH_TOWER = {
    r"^language_model\.lm_head": "lm_head",
    r"^language_model(\.model)?": "model.language_model",
    r"^(vision_tower|multi_modal_projector)(\.vision_model)?": r"model.\1",
}
_SPARSE_MOE = {r"\.block_sparse_moe\.": ".mlp."}

FAMILIES = (
    Architecture("Llama", ("llama",), gguf=InGguf("llama", permutes_rotary=True, is_written=True)),
    Architecture(
        "Mistral", ("mistral",), gguf=InGguf("llama", permutes_rotary=True, is_written=True, default_window=4096)
    ),
    Architecture("Qwen2", ("qwen2",), gguf=InGguf("qwen2")),
    Architecture("Qwen3", ("qwen3",), gguf=InGguf("qwen3")),
    Architecture("Qwen3-MoE", ("qwen3_moe",), experts=Experts(loading="merged")),
    Architecture("Mixtral", ("mixtral",), renames=_SPARSE_MOE, experts=Experts(NUMBERED_PARTS, loading="merged")),
    Architecture("Gemma 3", ("gemma3", "gemma3_text"), renames=_WITH_TOWER),
    Architecture("Mistral3", ("mistral3",), renames=_WITH_TOWER),
    Architecture("Phi-3", ("phi3",)),
    Architecture(
        "PhiMoE",
        ("phimoe",),
        renames=_SPARSE_MOE | {r"\.gate\.weight$": ".router.weight"},
        experts=Experts(NUMBERED_PARTS, loading="merged"),
    ),
    Architecture("Granite", ("granite",), gguf=InGguf("granite", permutes_rotary=True)),
    # Granite 4 is "granitemoehybrid" even where it has neither experts nor Mamba layers.
    Architecture(
        "GraniteMoe",
        ("granitemoe", "granitemoeshared", "granitemoehybrid"),
        roles={Role.EXPERT: r"block_sparse_moe\.(input|output)_linear"},
        renames={r"\.router\.layer\.": ".router."},
        experts=Experts(loading="stacks"),
    ),
    Architecture("gpt-oss", ("gpt_oss",), experts=Experts(is_transposed=True, loading="stacks")),
    Architecture("Llama 4", ("llama4", "llama4_text"), experts=Experts(is_transposed=True, loading="modules")),
    Architecture(
        "DeepSeek-V3",
        ("deepseek_v3",),
        roles={Role.HEAD: r"shared_head\.head"},
        fused=(*USUAL_FUSED, ("q_a_proj", "kv_a_proj_with_mqa")),
        experts=Experts(loading="merged"),
    ),
    Architecture("GPT-NeoX", ("gpt_neox",), renames={r"^embed_out": "lm_head"}),
    Architecture(
        "GPT-2", ("gpt2", "openai-gpt", "imagegpt", "decision_transformer"), transposed=CONV1D, loads_packed=False
    ),
)

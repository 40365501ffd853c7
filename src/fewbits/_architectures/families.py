"""The records. Each has a row in tests/support/families.py, which checks it against transformers."""

from dataclasses import replace

from fewbits._architectures import gguf_layouts as gguf
from fewbits._architectures.architecture import Architecture, Experts, InVllm, Role

CONV1D = r"(?:^|\.)(c_attn|q_attn|c_fc|c_proj)\.weight$"
NUMBERED_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}

_WITH_TOWER = {
    r"^language_model\.lm_head": "lm_head",
    r"^language_model(\.model)?": "model.language_model",
    r"^(vision_tower|multi_modal_projector)(\.vision_model)?": r"model.\1",
}
_SPARSE_MOE = {r"\.block_sparse_moe\.": ".mlp."}
_NAMED_AS_RELEASED = InVllm(unknown=r"\.mlp\.", reads_stacks=False)
_QWEN = InVllm(packs_embedding=True)
_GRANITE_STACKS = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
}
_GRANITE_MOE = Architecture(
    "GraniteMoe",
    ("granitemoe",),
    roles={Role.EXPERT: r"block_sparse_moe\.(input|output)_linear"},
    renames={r"\.router\.layer\.": ".router."},
    experts=Experts(loading="stacks", older_names=_GRANITE_STACKS),
    gguf=gguf.GRANITE_MOE,
)

FAMILIES = (
    Architecture("Llama", ("llama",), gguf=gguf.LLAMA),
    Architecture("Mistral", ("mistral",), gguf=gguf.MISTRAL),
    Architecture("Qwen2", ("qwen2",), in_vllm=_QWEN, gguf=gguf.QWEN2),
    Architecture("Qwen3", ("qwen3",), in_vllm=_QWEN, gguf=gguf.QWEN3),
    Architecture("Qwen3-MoE", ("qwen3_moe",), experts=Experts(loading="merged"), in_vllm=_QWEN, gguf=gguf.QWEN3_MOE),
    Architecture(
        "Mixtral",
        ("mixtral",),
        renames=_SPARSE_MOE,
        experts=Experts(NUMBERED_PARTS, loading="merged"),
        in_vllm=_NAMED_AS_RELEASED,
        gguf=gguf.MIXTRAL,
    ),
    Architecture("Gemma 3", ("gemma3", "gemma3_text"), renames=_WITH_TOWER, gguf=gguf.GEMMA3),
    Architecture("Mistral3", ("mistral3",), renames=_WITH_TOWER),
    Architecture("Phi-3", ("phi3",), gguf=gguf.PHI3),
    Architecture(
        "PhiMoE",
        ("phimoe",),
        renames=_SPARSE_MOE | {r"\.gate\.weight$": ".router.weight"},
        experts=Experts(NUMBERED_PARTS, loading="merged"),
        in_vllm=_NAMED_AS_RELEASED._replace(packs_head=False),
    ),
    Architecture("Granite", ("granite",), gguf=gguf.GRANITE),
    _GRANITE_MOE,
    replace(_GRANITE_MOE, model_types=("granitemoeshared",), gguf=gguf.GRANITE_SHARED),
    # Granite 4 is "granitemoehybrid" even where it has neither experts nor Mamba layers.
    replace(_GRANITE_MOE, model_types=("granitemoehybrid",), gguf=gguf.GRANITE_4),
    Architecture(
        "gpt-oss",
        ("gpt_oss",),
        experts=Experts(is_transposed=True, loading="stacks", is_interleaved=True),
        in_vllm=InVllm(renames={".self_attn.": ".attn."}, packs_head=False),
        gguf=gguf.GPT_OSS,
    ),
    Architecture(
        "Llama 4",
        ("llama4", "llama4_text"),
        experts=Experts(is_transposed=True, loading="modules"),
        in_vllm=InVllm(reordered=r"\.[qk]_proj\."),
    ),
    Architecture(
        "DeepSeek-V3",
        ("deepseek_v3",),
        experts=Experts(loading="merged"),
        in_vllm=InVllm(reads_stacks=False),
    ),
    Architecture("GPT-NeoX", ("gpt_neox",), renames={r"^embed_out": "lm_head"}),
    Architecture("GPT-2", ("gpt2",), transposed=CONV1D, loads_packed=False, gguf=gguf.GPT2),
    Architecture("GPT", ("openai-gpt", "imagegpt", "decision_transformer"), transposed=CONV1D, loads_packed=False),
)

#: Any model in a GGUF file, under llama.cpp's names. `Role.OTHER` has what llama.cpp reads only unquantized: position
#: tables, convolutions, and small tensors that some families multiply elementwise.
GGUF_FILE = Architecture(
    "a GGUF",
    roles={
        Role.NORM: r"_norm\.weight",
        Role.ROUTER: r"ffn_gate_inp\.weight",
        Role.OTHER: r"position_embd|^token_types|conv1d|shortconv\.conv|altup|laurel|per_layer_model_proj|attn_rel_b"
        r"|time_mix_(first|[wvag]\d|decay_w\d|lerp_fused)\.|indexer\.[qk]_proj|(^|[._])hc_|_ape\b|tid2eid"
        r"|pos_embd|rel_pos|patch_(embd|merger)|sam\.(neck|net_)|codebook|code_embd",
        Role.EMBEDDING: r"token_embd\.weight$",
        Role.HEAD: r"^output\.weight$",
    },
)

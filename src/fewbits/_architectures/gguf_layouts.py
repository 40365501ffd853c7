"""Each family's `InGguf`. tests/targets/gguf/test_gguf_families.py runs them all in llama.cpp."""

from fewbits._architectures.in_gguf import InGguf

_QKV, _MLP = ("attn_q", "attn_k", "attn_v"), ("ffn_gate", "ffn_up", "ffn_down")
_SILU = {"hidden_act": ("silu", "swish")}
_ATTENTION_BIASES = {"attention_bias": r"self_attn\.[qkvo]_proj\.bias$"}
#: All are GELU's approximation by tanh.
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh", "gelu_accurate")
_EXPERT_COUNT = {"num_local_experts": "num_experts"}

LLAMA = InGguf(
    "llama",
    biases={"attention_bias": (*_QKV, "attn_output"), "mlp_bias": _MLP},
    permutes_rotary=True,
    fixed=_SILU,
    ropes=("linear", "llama3", "yarn"),
)
MISTRAL = LLAMA._replace(
    biases={},
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
    reads_layer_types=True,
)
MIXTRAL = MISTRAL._replace(
    defaults={
        **MISTRAL.defaults,
        **{"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6},
        **{"num_local_experts": 8, "num_experts_per_tok": 2},
    },
    overrides=_EXPERT_COUNT,
    reads_layer_types=False,
)

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
QWEN2 = InGguf(
    "qwen2",
    biases={None: _QKV},
    defaults=_QWEN | {"num_key_value_heads": 32, "max_window_layers": 28},
    fixed=_SILU,
    has_free_head_size=False,
    reads_layer_types=True,
)
QWEN3 = InGguf(
    "qwen3",
    layer=(*LLAMA.layer, "attn_q_norm", "attn_k_norm"),
    lacking_biases=_ATTENTION_BIASES,
    defaults={**QWEN2.defaults, "head_dim": 128},
    fixed=_SILU,
    reads_layer_types=True,
)
QWEN3_MOE = QWEN3._replace(
    architecture="qwen3moe",
    defaults={
        **_QWEN,
        **{"num_key_value_heads": 4, "moe_intermediate_size": 768, "norm_topk_prob": False},
        **{"num_local_experts": 128, "num_experts_per_tok": 8},
    },
    aliases=_EXPERT_COUNT,
    fixed={**QWEN3.fixed, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([],)},
    reads_layer_types=False,
)

GEMMA3 = InGguf(
    "gemma3",
    layer=(*QWEN3.layer, "post_attention_norm", "post_ffw_norm"),
    lacking_biases=_ATTENTION_BIASES,
    norm_offset=1,
    defaults={
        **{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4},
        **{"sliding_window": 4096, "tie_word_embeddings": True},
    },
    model_type_with_tower="gemma3",
    fixed={"hidden_activation": _GELU, "use_bidirectional_attention": (False,)},
    keys={"final_logit_softcapping": "final_logit_softcapping"},
    window_period=6,
    reads_layer_types=True,
)

PHI3 = InGguf(
    "phi3",
    layer=("attn_norm", "attn_qkv", "attn_output", "ffn_norm"),
    mlp=("ffn_up", "ffn_down"),
    defaults={
        **{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        **{"rms_norm_eps": 1e-5, "sliding_window": None},
    },
    fixed=_SILU,
    ropes=("longrope",),
    has_free_head_size=False,
)

_MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GRANITE = LLAMA._replace(architecture="granite", defaults=dict.fromkeys(_MULTIPLIERS.values(), 1), keys=_MULTIPLIERS)
GRANITE_MOE = GRANITE._replace(
    architecture="granitemoe",
    plain_architecture="granite",
    names={
        "shared_mlp.input_linear.weight": ("ffn_gate{shared}.weight", "ffn_up{shared}.weight"),
        "shared_mlp.output_linear.weight": ("ffn_down{shared}.weight",),
        "block_sparse_moe.router.weight": ("ffn_gate_inp.weight",),
    },
    biases={"attention_bias": LLAMA.biases["attention_bias"]},
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
)
GRANITE_SHARED = GRANITE_MOE._replace(defaults={**GRANITE_MOE.defaults, "shared_intermediate_size": 0})
GRANITE_4 = GRANITE_MOE._replace(
    defaults={**GRANITE_MOE.defaults, "shared_intermediate_size": 1024, "position_embedding_type": None}
)

GPT_OSS = InGguf(
    "gpt-oss",
    names={
        "experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
        "experts.down_proj_bias": ("ffn_down_exps.bias",),
        "self_attn.sinks": ("attn_sinks.weight",),
    },
    layer=("attn_norm", *_QKV, "attn_output", "attn_sinks", "post_attention_norm"),
    biases={None: (*_QKV, "attn_output", "ffn_gate_inp", *(f"{name}_exps" for name in _MLP))},
    ties_head=False,
    defaults={
        **{"head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "sliding_window": 128},
        **{"max_position_embeddings": 131072, "rope_theta": 15e4, "num_local_experts": 128, "num_experts_per_tok": 4},
        "rope_parameters": {
            **{"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
            "original_max_position_embeddings": 4096,
        },
    },
    overrides=_EXPERT_COUNT,
    fixed={"attention_bias": (True,), "swiglu_limit": (7,), "swiglu_alpha": (1.702,)},
    window_period=2,
    needs_window=True,
    reads_layer_types=True,
)

GPT2 = InGguf(
    "gpt2",
    prefix="transformer.",
    layer=PHI3.layer,
    mlp=PHI3.mlp,
    biases={None: (*PHI3.layer, *PHI3.mlp, "output_norm")},
    defaults={
        **{"vocab_size": 50257, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12},
        **{"max_position_embeddings": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    },
    aliases={
        **{"hidden_size": "n_embd", "num_hidden_layers": "n_layer", "num_attention_heads": "n_head"},
        "max_position_embeddings": "n_positions",
    },
    fixed={
        "activation_function": ("gelu_new", *_GELU),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    keys={"attention.layer_norm_epsilon": "layer_norm_epsilon"},
    ropes=None,
    has_free_head_size=False,
)

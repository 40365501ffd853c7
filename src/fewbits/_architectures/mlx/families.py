"""The records. Each has a row in tests/support/mlx_families.py, which judges it by mlx-lm's logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fewbits._architectures.mlx.record import GELU, MlxFamily, Names, Prefix, Rope

_UNSCALED = ("default",)
_PLAIN_ROPE = Rope(kinds=_UNSCALED)
_NUMBERED_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_IN_LANGUAGE_MODEL = Prefix("model.", "language_model.model.")
_HEAD_IN_LANGUAGE_MODEL = Prefix("lm_head.", "language_model.lm_head.")

_LLAMA = MlxFamily(
    defaults={
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "vocab_size": 32000,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    },
    assumes={"rope_theta": 1e4, "rope_scaling": None},
)
_MISTRAL_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN2 = MlxFamily(
    defaults={"use_sliding_window": False}, assumes={"rope_theta": 1e6, "rope_scaling": None}, window="ignored"
)
_QWEN3 = MlxFamily(defaults={"use_sliding_window": False, "head_dim": 128}, window="ignored")
_QWEN3_MOE = MlxFamily(
    rope=_PLAIN_ROPE,
    defaults={"use_sliding_window": False, "norm_topk_prob": False, "decoder_sparse_step": 1, "mlp_only_layers": []},
    aliases={"num_experts": "num_local_experts"},
    derived=("head_dim",),
    window="ignored",
)
_QWEN3_NEXT_NAMES = Names(
    shifted_norms=r"(\.(input_layernorm|post_attention_layernorm|[qk]_norm)|model\.norm)\.weight$"
)
_QWEN3_5 = MlxFamily(
    model_type="qwen3_5",
    names=_QWEN3_NEXT_NAMES._replace(decoder=_IN_LANGUAGE_MODEL, head=_HEAD_IN_LANGUAGE_MODEL),
    rope=Rope(share=0.25, keys=None),
    defaults={"head_dim": 256},
    derived=("full_attention_interval",),
    assumes={"full_attention_interval": 4},
)
_MIXTRAL_NAMES = Names(as_released={".mlp.": ".block_sparse_moe."}, expert_parts=_NUMBERED_PARTS)
_GRANITE_MOE_NAMES = Names(as_released={".router.weight": ".router.layer.weight"}, is_released_in_stacks=True)
_GRANITE_8_BITS = r"(\.o_proj|mlp\.down_proj|lm_head)\.weight$"
_GRANITE_4 = MlxFamily(
    names=_GRANITE_MOE_NAMES,
    rope=_PLAIN_ROPE,
    derived=("layer_types", "position_embedding_type", "time_step_limit"),
    assumes={"position_embedding_type": "rope", "time_step_limit": [0.001, 100.0]},
)
_DENSE_GRANITE_4 = replace(
    _GRANITE_4,
    names=Names(
        renames={".shared_mlp.output_linear.": ".mlp.down_proj."},
        cuts={".shared_mlp.input_linear.weight": (".mlp.gate_proj.weight", ".mlp.up_proj.weight")},
    ),
    derived=(*_GRANITE_4.derived, "intermediate_size"),
)
_LFM2 = MlxFamily(ties_head=True, rope=Rope(1e6, _UNSCALED))
_COHERE = MlxFamily(ties_head=True, rope=Rope(5e5, _UNSCALED), assumes={"rope_theta": 8e6})

#: By the `model_type` of the language model.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": replace(
        _LLAMA, defaults={**_LLAMA.defaults, **_MISTRAL_DEFAULTS, "sliding_window": 4096}, window="by layer"
    ),
    "ministral3": MlxFamily(rope=Rope(1e6, keys=None), window="ignored"),
    "smollm3": MlxFamily(rope=Rope(2e6), assumes=_LLAMA.assumes, window="by layer"),
    "mixtral": MlxFamily(
        names=_MIXTRAL_NAMES, rope=Rope(1e6, _UNSCALED), assumes={"rope_theta": 1e6}, window="ignored"
    ),
    "qwen2": _QWEN2,
    "qwen2_moe": replace(_QWEN2, ties_head=False, rope=_PLAIN_ROPE, fixed={"norm_topk_prob": False}),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_next": MlxFamily(
        names=_QWEN3_NEXT_NAMES,
        rope=Rope(share=0.25),
        defaults={"norm_topk_prob": True},
        derived=("full_attention_interval",),
        assumes={"norm_topk_prob": False, "full_attention_interval": 4, "rope_scaling": None},
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(_QWEN3_5, model_type="qwen3_5_moe", fixed={"norm_topk_prob": True}),
    "gemma": MlxFamily(ties_head=True, rope=_PLAIN_ROPE, activations=GELU, assumes={"rope_theta": 1e4}),
    "gemma2": MlxFamily(
        ties_head=True,
        rope=_PLAIN_ROPE,
        activations=GELU,
        defaults={"query_pre_attn_scalar": 256, "sliding_window": 4096},
        assumes={"rope_theta": 1e4, "query_pre_attn_scalar": 144},
        not_null=("attn_logit_softcapping", "final_logit_softcapping"),
        window="ignored",
    ),
    "gemma3_text": MlxFamily(
        rope=Rope(1e6, in_windows="own theta"),
        activations=GELU,
        defaults={
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "sliding_window": 4096,
        },
        derived=("sliding_window_pattern",),
        assumes={
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "rope_scaling": None,
            "sliding_window": 512,
            "sliding_window_pattern": 6,
        },
        fixed={"final_logit_softcapping": None, "attn_logit_softcapping": None},
    ),
    # Both read the same `rope_parameters`, with the same defaults.
    "gemma4_text": MlxFamily(
        names=Names(experts="experts.switch_glu", is_released_in_stacks=True, drops_unused_keys=True),
        rope=None,
        activations=GELU,
        defaults={
            "vocab_size": 262144,
            "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False,
            "final_logit_softcapping": None,
            "sliding_window_pattern": 6,
        },
        derived=("global_head_dim", "num_global_key_value_heads"),
        assumes={"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30},
    ),
    "phi": MlxFamily(
        ties_head=False,
        rope=Rope(kinds=_UNSCALED, share=0.5),
        activations=GELU,
        assumes={"rope_theta": 1e4, "partial_rotary_factor": 0.4},
    ),
    "phi3": MlxFamily(
        rope=Rope(kinds=("default", "longrope"), share=1.0, usually_ignored="short_factor"),
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096},
        assumes={"rope_theta": 1e4, "partial_rotary_factor": 1, "rope_scaling": None},
        window="ignored",
    ),
    "phimoe": MlxFamily(
        names=_MIXTRAL_NAMES._replace(as_released={**_MIXTRAL_NAMES.as_released, ".router.": ".gate."}),
        ties_head=False,
        rope=Rope(1e6, ("default", "longrope"), usually_ignored="short_factor"),
        defaults={"rms_norm_eps": 1e-5},
        assumes={"rope_theta": 1e4, "rms_norm_eps": 1e-6},
        window="ignored",
    ),
    "granite": MlxFamily(at_8_bits=_GRANITE_8_BITS, assumes={"rope_scaling": None}),
    "granitemoe": MlxFamily(names=_GRANITE_MOE_NAMES, at_8_bits=_GRANITE_8_BITS, assumes={"rope_scaling": None}),
    "granitemoehybrid": _GRANITE_4,
    "gpt_oss": MlxFamily(
        names=Names(
            renames={".down_proj_bias": ".down_proj.bias"},
            cuts={".gate_up_proj_bias": (".gate_proj.bias", ".up_proj.bias")},
            is_interleaved=True,
            experts="experts",
            is_released_in_stacks=True,
        ),
        ties_head=False,
        rope=Rope(
            1.5e5,
            ("default", "linear", "llama3", "yarn"),
            scaling={"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
            usually_ignored="truncate",
        ),
        assumes={"rope_theta": 1.5e5, "rope_scaling": None},
        fixed={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    ),
    "deepseek_v3": MlxFamily(
        ties_head=False,
        defaults={"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8},
        derived=("norm_topk_prob",),
        assumes={
            "rope_theta": 1e4,
            "rope_scaling": None,
            "routed_scaling_factor": 1,
            "n_group": 1,
            "topk_group": 1,
            "num_experts_per_tok": 1,
        },
        fixed={"rope_interleave": True, "scoring_func": "sigmoid"},
    ),
    "glm4": MlxFamily(ties_head=False, rope=Rope(kinds=_UNSCALED, share=0.5), fixed={"rope_traditional": True}),
    "glm4_moe": MlxFamily(
        ties_head=False, rope=Rope(kinds=_UNSCALED, share=0.5), derived=("head_dim", "norm_topk_prob")
    ),
    "olmo2": MlxFamily(assumes=_LLAMA.assumes),
    "olmo3": MlxFamily(rope=Rope(5e5, in_windows="same theta"), assumes={"rope_scaling": None}),
    "olmoe": MlxFamily(assumes=_LLAMA.assumes, fixed={"clip_qkv": None}),
    "cohere": _COHERE,
    "cohere2": replace(
        _COHERE,
        rope=_PLAIN_ROPE,
        derived=("head_dim", "sliding_window_pattern"),
        assumes={"rope_theta": 5e4, "sliding_window_pattern": 4},
    ),
    "starcoder2": MlxFamily(rope=_PLAIN_ROPE, activations=GELU, assumes={"rope_theta": 1e5}, window="ignored"),
    "lfm2": replace(_LFM2, aliases={"block_dim": "hidden_size", "block_ff_dim": "intermediate_size"}),
    "lfm2_moe": replace(
        _LFM2,
        names=Names(
            renames={f".feed_forward.{own}.": f".feed_forward.{usual}." for own, usual in _NUMBERED_PARTS.items()},
            expert_parts=_NUMBERED_PARTS,
        ),
    ),
    "nemotron_h": MlxFamily(
        names=Names(Prefix("backbone.", "backbone."), expert_parts={"up_proj": "fc1", "down_proj": "fc2"}),
        ties_head=False,
        rope=None,
        defaults={"norm_topk_prob": True, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1},
        derived=("norm_topk_prob",),
        fixed={"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"},
    ),
    "gpt_neox": MlxFamily(
        names=Names(
            Prefix("gpt_neox.", "model."), Prefix("embed_out.", "model.embed_out."), renames={".layers.": ".h."}
        ),
        ties_head=False,
        rope=Rope(kinds=_UNSCALED, share=0.25, keys=("rotary_emb_base", "rotary_pct")),
        activations=GELU,
        derived=("hidden_size",),
    ),
    "gpt2": MlxFamily(
        names=Names(Prefix("transformer.", "model.")),
        ties_head=True,
        rope=None,
        activations=GELU,
        aliases={"n_ctx": "n_positions"},
        derived=("n_inner",),
        fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    ),
}


class WithTower(NamedTuple):
    """A model that also sees or hears. mlx-lm builds only its language model."""

    #: The language models that mlx-lm builds rightly in it, by their `model_type`. The first is the usual one.
    language_models: Mapping[str, MlxFamily]
    #: How the names of the language model's tensors, and of its head's, start in the releases.
    decoder: str = "model.language_model."
    head: str = "lm_head."
    has_outer_vocabulary: bool = False


def _among(*model_types: str) -> dict[str, MlxFamily]:
    return {model_type: FAMILIES[model_type] for model_type in model_types}


_UNTESTED = MlxFamily(is_tested=False, rope=None)
_IN_OLDER_STYLE = ("language_model.model.", "language_model.lm_head.")
_QWEN2_VL = replace(_QWEN2, rope=Rope(1e6))
_QWEN3_VL_MOE = replace(
    _QWEN3_MOE,
    names=Names(is_released_in_stacks=True),
    ties_head=False,
    rope=Rope(5e5, _UNSCALED),
    defaults={**_QWEN3_MOE.defaults, "norm_topk_prob": True},
    fixed={"norm_topk_prob": True},
)
_LLAMA4 = MlxFamily(
    names=Names(experts="experts", is_released_in_stacks=True),
    ties_head=False,
    rope=Rope(5e5),
    derived=("no_rope_layers",),
    fixed={"num_experts_per_tok": 1},
    not_null=("attention_chunk_size",),
)
_GEMMA4_UNIFIED = replace(
    FAMILIES["gemma4_text"],
    defaults={**FAMILIES["gemma4_text"].defaults, "hidden_size_per_layer_input": 0, "sliding_window": 1024},
    fixed={"hidden_size_per_layer_input": 0},
)

WITH_TOWERS = {
    "gemma3": WithTower(_among("gemma3_text"), *_IN_OLDER_STYLE, has_outer_vocabulary=True),
    "gemma4": WithTower(_among("gemma4_text"), has_outer_vocabulary=True),
    "gemma4_unified": WithTower({"gemma4_unified_text": _GEMMA4_UNIFIED}, has_outer_vocabulary=True),
    "llama4": WithTower({"llama4_text": _LLAMA4}, *_IN_OLDER_STYLE),
    "llava": WithTower(_among("llama", "mistral"), *_IN_OLDER_STYLE),
    "mistral3": WithTower(_among("mistral", "ministral3") | {"mistral4": _UNTESTED}, *_IN_OLDER_STYLE),
    "qwen2_5_vl": WithTower({"qwen2_5_vl_text": _QWEN2_VL, "qwen2_5_vl": _QWEN2_VL}, "model."),
    "qwen3_vl": WithTower({"qwen3_vl_text": replace(_QWEN3, rope=Rope(5e5))}),
    "qwen3_vl_moe": WithTower({"qwen3_vl_moe_text": _QWEN3_VL_MOE}),
    "qwen3_5": WithTower(_among("qwen3_5_text")),
    "qwen3_5_moe": WithTower(_among("qwen3_5_moe_text")),
}

#: Their `sanitize` scales, normalizes, shifts or reorders some weights.
_WITH_ALTERED_VALUES = (
    "baichuan_m1",
    "bailing_moe",
    "bailing_moe_linear",
    "falcon_h1",
    "muse_spark",
    "prism_hadamard_qwen35",
    "step3p5",
)


def mlx_family(config: Mapping[str, Any]) -> MlxFamily:
    """Find the record for a config.json. Any family has one, and its `is_tested` says whether it is known to load."""
    model_type = str(config.get("model_type"))
    if model_type in WITH_TOWERS:
        return _inside(WITH_TOWERS[model_type], config)
    if model_type in _WITH_ALTERED_VALUES:
        refusal = "it changes the values of some weights as it loads them, which would spoil their codes"
        return replace(_UNTESTED, refusal=refusal, has_altered_values=True)
    if model_type == "llama4_text":
        return replace(_UNTESTED, refusal="its llama4_text has neither experts nor chunked attention")
    if model_type == "granitemoehybrid" and config.get("num_local_experts") == 0:
        return _DENSE_GRANITE_4
    return FAMILIES.get(model_type, _UNTESTED)


def text_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the part of a config that describes the language model."""
    nested = config.get("text_config")
    return nested if isinstance(nested, Mapping) else config


def model_type_in_transformers(config: Mapping[str, Any]) -> Any:
    """mlx-lm has one `model_type` for Qwen3.5 with a tower and without, where transformers has two."""
    stated = config.get("model_type")
    if stated is None or "text_config" in config:
        return stated
    return next((name for name, family in FAMILIES.items() if family.model_type == stated), stated)


def _inside(outer: WithTower, config: Mapping[str, Any]) -> MlxFamily:
    nested = text_settings(config)
    usual = next(iter(outer.language_models))
    model_type = usual if nested is config else str(nested.get("model_type", usual))
    family = outer.language_models.get(model_type)
    if family is None:
        return replace(_UNTESTED, refusal=f"it would run the language model, {model_type}, as {usual}")
    names = family.names._replace(
        decoder=_IN_LANGUAGE_MODEL._replace(released=outer.decoder),
        head=_HEAD_IN_LANGUAGE_MODEL._replace(released=outer.head),
    )
    return replace(family, model_type=None, names=names, has_outer_vocabulary=outer.has_outer_vocabulary)

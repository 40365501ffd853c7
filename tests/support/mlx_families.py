"""A tiny random model of each family that mlx-lm and transformers both know, and what each of the two makes of it.

Every setting that mlx-lm has a default for gets another value here, so that a lost key shows in the logits.
"""

import copy
import json
import shutil
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from fewbits._checkpoints import open_source
from fewbits._checkpoints.decoders.mlx.pairing import named_like
from fewbits._report import gaps
from fewbits._targets.mlx import loading, trial_load
from tests.support import TINY_LLAMA, families
from tests.support.families import DEEPSEEK, EXPERTS, GEMMA4_EXPERTS, GLM4, GRANITE, QWEN_EXPERTS, SHARED_CACHE, TOWER
from tests.support.language_models import SIZES

TOKENS = np.random.default_rng(0).integers(1, 500, (1, 24))

PLAIN = {"rope_type": "default", "rope_theta": 300.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 3.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "beta_fast": 8.0}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.5, "high_freq_factor": 3.0}
del LLAMA3["beta_fast"]
FACTORS = [1.0, 1.5, 2.0, 3.0]
LONGROPE = PLAIN | {"rope_type": "longrope", "short_factor": FACTORS, "long_factor": FACTORS}
PHIMOE_ROPE = LONGROPE | {"short_mscale": 1.5, "long_mscale": 1.5, "original_max_position_embeddings": 64}
PHIMOE_ROPE |= dict.fromkeys(["short_factor", "long_factor"], FACTORS * 2)
HALF = PLAIN | {"partial_rotary_factor": 0.5}
MROPE = PLAIN | {"mrope_section": [4, 2, 2]}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
BY_LAYER = {"full_attention": LINEAR, "sliding_attention": PLAIN | {"rope_theta": 50.0}}

GEMMA3 = WINDOWS | {"head_dim": 16, "query_pre_attn_scalar": 9, "rope_parameters": BY_LAYER}
GEMMA4_ROPE = BY_LAYER | {"full_attention": HALF | {"rope_type": "proportional"}}
GEMMA4 = SHARED_CACHE | {"global_head_dim": 32, "rope_parameters": GEMMA4_ROPE, "pad_token_id": 0}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}
GEMMA4_UNIFIED = {key: value for key, value in GEMMA4.items() if "per_layer_input" not in key}
GEMMA4_PATCHES = {"patch_size": 2, "mm_embed_dim": 32, "mm_posemb_size": 8, "output_proj_dims": 32}
GATED_DELTA = {
    **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "rope_parameters": HALF},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
}
QWEN3_5 = GATED_DELTA | {"rope_parameters": HALF | {"mrope_section": [2, 1, 1]}}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
QWEN_TOWER = families.QWEN3_VL_TOWER
QWEN3_VL_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0]}
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8}
LFM2 = {"layer_types": ["conv", "full_attention"], "norm_eps": 0.01}
NEMOTRON_H = {
    **{"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-", "head_dim": 16, "layer_norm_epsilon": 0.01},
    **{"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 8},
    **{"n_routed_experts": 4, "moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 64},
}
MINISTRAL3_ROPE = YARN | {"original_max_position_embeddings": 8, "factor": 32.0, "llama_4_scaling_beta": 0.3}
MINISTRAL3 = {"head_dim": 16, "rope_parameters": MINISTRAL3_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}}
MISTRAL = {"sliding_window": None, "head_dim": 16}
LLAMA4 = {
    **{"num_hidden_layers": 4, "head_dim": 16, "intermediate_size_mlp": 192, "interleave_moe_layer_step": 2},
    **{"num_local_experts": 4, "attention_chunk_size": 8, "floor_scale": 4, "rope_parameters": LLAMA3},
    # mlx-lm's norm of queries and keys has an epsilon of its own.
    "rms_norm_eps": 1e-6,
}
LLAMA4_TOWER = TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}


class Family(NamedTuple):
    model_type: str
    settings: dict
    auto: str = "AutoModelForCausalLM"
    is_stacked: bool = False
    #: Of the logits' own size. Where mlx-lm has the other GELU, it is larger.
    tolerance: float = 1e-4


def text(**settings):
    return SIZES | {"rope_parameters": PLAIN, "rms_norm_eps": 0.01} | settings


def decoder(model_type, **settings):
    return Family(model_type, text(**settings))


def with_tower(model_type, language_model, tower, **settings):
    parts = {"text_config": text(**language_model), "vision_config": tower}
    return Family(model_type, parts | settings, "AutoModelForImageTextToText")


def with_other_gelu(family):
    return family._replace(tolerance=2e-3)


def stacked(family):
    return family._replace(is_stacked=True)


FAMILIES = {
    "llama": decoder("llama", attention_bias=True, mlp_bias=True, rope_parameters=LLAMA3),
    "mistral": decoder("mistral", **MISTRAL),
    "ministral3": decoder("ministral3", **MINISTRAL3),
    "smollm3": decoder("smollm3", no_rope_layer_interval=2, **WINDOWS, use_sliding_window=True),
    "mixtral": decoder("mixtral", **EXPERTS),
    "mixtral-stacked": stacked(decoder("mixtral", **EXPERTS)),
    "qwen2": decoder("qwen2", tie_word_embeddings=True, rope_parameters=YARN),
    "qwen2_moe-stacked": stacked(decoder("qwen2_moe", **SHARED_EXPERT)),
    "qwen3": decoder("qwen3", head_dim=32, rope_parameters=YARN),
    "qwen3_moe": decoder("qwen3_moe", **QWEN_EXPERTS, norm_topk_prob=True),
    "qwen3_next": decoder("qwen3_next", **GATED_DELTA, **SHARED_EXPERT),
    "qwen3_5_text": decoder("qwen3_5_text", **QWEN3_5, tie_word_embeddings=True),
    "qwen3_5_moe_text": decoder("qwen3_5_moe_text", **QWEN3_5, **SHARED_EXPERT),
    "qwen3_5": with_tower("qwen3_5", QWEN3_5, QWEN_TOWER, tie_word_embeddings=True),
    "qwen3_5_moe-stacked": stacked(with_tower("qwen3_5_moe", QWEN3_5 | SHARED_EXPERT, QWEN_TOWER)),
    "qwen2_5_vl": with_tower("qwen2_5_vl", {"rope_parameters": MROPE}, QWEN_TOWER),
    "qwen3_vl": with_tower("qwen3_vl", {"head_dim": 16, "rope_parameters": MROPE}, QWEN3_VL_TOWER),
    "qwen3_vl_moe": with_tower("qwen3_vl_moe", QWEN_EXPERTS | {"rope_parameters": MROPE}, QWEN3_VL_TOWER),
    "gemma": with_other_gelu(decoder("gemma", head_dim=16)),
    "gemma2": decoder("gemma2", head_dim=16, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
    "gemma3_text": decoder("gemma3_text", **GEMMA3),
    "gemma3": with_tower("gemma3", GEMMA3, TOWER, mm_tokens_per_image=4, image_token_index=511),
    "gemma4_text": decoder("gemma4_text", **GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1),
    "gemma4": with_tower("gemma4", GEMMA4 | GEMMA4_EXPERTS | {"final_logit_softcapping": 3.0}, GEMMA4_TOWER),
    "gemma4_unified": with_tower("gemma4_unified", GEMMA4_UNIFIED, GEMMA4_PATCHES),
    "mistral3": with_tower("mistral3", MISTRAL | {"model_type": "mistral"}, TOWER | {"head_dim": 16}),
    "mistral3-ministral3": with_tower("mistral3", MINISTRAL3 | {"model_type": "ministral3"}, TOWER | {"head_dim": 16}),
    "llava": with_tower("llava", {"model_type": "llama", "rope_parameters": LINEAR}, TOWER, image_token_index=511),
    "llama4": with_tower("llama4", LLAMA4, LLAMA4_TOWER),
    "phi": decoder("phi", rope_parameters=PLAIN | {"partial_rotary_factor": 0.75}, layer_norm_eps=0.01),
    "phi3": decoder("phi3", rope_parameters=HALF | LONGROPE, original_max_position_embeddings=64),
    "phimoe": decoder("phimoe", **EXPERTS, attention_bias=True, lm_head_bias=True, rope_parameters=PHIMOE_ROPE),
    "granite": decoder("granite", **GRANITE, rope_parameters=LINEAR),
    "granitemoe": decoder("granitemoe", **GRANITE, **EXPERTS),
    "granite-4": decoder(
        "granitemoehybrid",
        **GRANITE,
        **families.GRANITE_4 | {"shared_intermediate_size": 192},
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
    ),
    "granite-4-mamba": decoder("granitemoehybrid", **GRANITE, **EXPERTS, **MAMBA, shared_intermediate_size=64),
    "gpt_oss": decoder("gpt_oss", head_dim=16, **WINDOWS, **EXPERTS, rope_parameters=YARN),
    "deepseek_v3": decoder(
        "deepseek_v3",
        **DEEPSEEK | {"qk_nope_head_dim": 32, "n_group": 2},
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    ),
    "glm4": decoder("glm4", head_dim=16, rope_parameters=PLAIN | {"partial_rotary_factor": 0.75}),
    "glm4_moe": decoder("glm4_moe", **GLM4, use_qk_norm=True, routed_scaling_factor=2.0),
    "olmo2": decoder("olmo2"),
    "olmo3": decoder("olmo3", **WINDOWS, rope_parameters={"full_attention": YARN, "sliding_attention": PLAIN}),
    "olmoe": decoder("olmoe", **QWEN_EXPERTS),
    "cohere": decoder("cohere", use_qk_norm=True, logit_scale=0.5, layer_norm_eps=0.01),
    "cohere2": decoder("cohere2", **WINDOWS, logit_scale=0.5, layer_norm_eps=0.01),
    "starcoder2": with_other_gelu(decoder("starcoder2", norm_epsilon=0.01)),
    "lfm2": decoder("lfm2", **LFM2, block_multiple_of=32),
    "lfm2_moe": decoder("lfm2_moe", **LFM2, **QWEN_EXPERTS, num_dense_layers=1),
    "nemotron_h": Family("nemotron_h", SIZES | NEMOTRON_H),
    "gpt_neox": with_other_gelu(decoder("gpt_neox", intermediate_size=256, rope_parameters=HALF, layer_norm_eps=0.01)),
    "gpt2": Family("gpt2", SIZES | {"layer_norm_epsilon": 0.01}),
}


def save_family(folder, family, dtype=torch.float32, **settings):
    """`family` is a name or a `Family`. Norms, biases and routers are random too."""
    family = FAMILIES.get(family) if isinstance(family, str) else family
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.model_type, **copy.deepcopy(family.settings | settings))
    model = getattr(transformers, family.auto).from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or name.endswith(("bias", "norm.weight")) or not tensor.any():
            tensor += 0.1 * torch.randn_like(tensor)
        if name.endswith("e_score_correction_bias"):
            # mlx-lm rules a group of experts out with a score of 0, which a negative one would lose to.
            tensor += 1
    model.to(dtype).save_pretrained(folder, save_original_format=not family.is_stacked)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY_LLAMA / file, folder)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def logits_in_mlx(folder):
    """In float32, whatever the folder's dtype, so that only a wrong file makes a difference."""
    import mlx.core as mx
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array(TOKENS)).astype(mx.float32))


def logits_in_transformers(source, folder, auto="AutoModelForCausalLM"):
    """Of the source as its own config describes it, with the tensors that fewbits reads from the MLX `folder`."""
    original = open_source(source)
    decoded = named_like(open_source(folder), original)
    assert decoded.keys() <= original.keys()
    weights = {
        name: torch.from_numpy(each.read().converted(np.float32)) for name, each in {**original, **decoded}.items()
    }
    plain = folder.with_name(f"{folder.name}-decoded")
    plain.mkdir()
    shutil.copy(source / "config.json", plain)
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    model = getattr(transformers, auto).from_pretrained(plain, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model(input_ids=torch.from_numpy(TOKENS), use_cache=False).logits.numpy()


def assert_runs_as_decoded(source, folder, family=FAMILIES["llama"]):
    expected = logits_in_transformers(source, folder, family.auto)
    error = np.linalg.norm(logits_in_mlx(folder) - expected) / np.linalg.norm(expected)
    assert error < family.tolerance


def assert_is_faithful(report, least_sqnr):
    """Every tensor was paired and is near its original, and no setting differs."""
    assert not gaps.uncompared_weights(report)
    assert not gaps.skipped_for(report, gaps.ONLY_ACTUAL, gaps.UNKNOWN_METHOD)
    assert not gaps.differences_with(report, gaps.DIFFERS, gaps.NOT_COMPARED)
    assert not [(row["name"], row["sqnr"]) for row in report.rows if not row["exact"] and row["sqnr"] < least_sqnr]


def convert(source, folder, **options):
    """With mlx-lm's own converter."""
    import mlx_lm

    mlx_lm.convert(str(source), str(folder), **{"quantize": True} | options)
    return folder


def load_in_this_process(monkeypatch):
    """A child process takes seconds to import mlx-lm."""
    monkeypatch.setattr(loading, "try_in_child", trial_load.try_folder)

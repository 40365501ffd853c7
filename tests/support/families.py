"""A tiny random model of each family, as transformers builds and saves it."""

import re
import shutil
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import TINY_LLAMA
from tests.support.language_models import SIZES

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
#: Its rows of 272 are not whole blocks.
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 272,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
LLAMA4 = SIZES | {"head_dim": 16, "intermediate_size_mlp": 192, "num_local_experts": 4, "num_experts_per_tok": 2}
DEEPSEEK = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 96},
    **{"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    **{"first_k_dense_replace": 1, "num_key_value_heads": 4},
}
GRANITE = {"residual_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1}
GRANITE_4 = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 128, "mamba_n_heads": 4}
SHARED_CACHE = {
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    **{"head_dim": 16, "sliding_window": 16, "vocab_size_per_layer_input": 512, "hidden_size_per_layer_input": 32},
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96}
QWEN3_VL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
QWEN3_VL_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
GLM4 = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 96},
    **{"first_k_dense_replace": 1, "head_dim": 16},
}
BART = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "init_std": 0.1}


class Family(NamedTuple):
    model_type: str
    settings: dict
    auto: str = "AutoModelForCausalLM"
    #: Saved with each layer's experts in one stack, as transformers holds them.
    is_stacked: bool = False
    keeps_experts: bool = False


def decoder(model_type, **settings):
    return Family(model_type, SIZES | settings)


def with_tower(model_type, text, tower, **settings):
    return Family(model_type, {"text_config": text, "vision_config": tower, **settings}, "AutoModelForImageTextToText")


WITH_RECORDS = {
    "llama": decoder("llama", attention_bias=True, mlp_bias=True),
    "mistral": decoder("mistral", sliding_window=16),
    "qwen2": decoder("qwen2", tie_word_embeddings=True),
    "qwen3": decoder("qwen3", head_dim=32),
    "qwen3_moe": decoder("qwen3_moe", **QWEN_EXPERTS),
    "qwen3_moe-stacked": decoder("qwen3_moe", **QWEN_EXPERTS)._replace(is_stacked=True),
    "mixtral": decoder("mixtral", **EXPERTS),
    "mixtral-stacked": decoder("mixtral", **EXPERTS)._replace(is_stacked=True),
    "gemma3_text": decoder("gemma3_text", head_dim=16, sliding_window=16, sliding_window_pattern=2),
    "gemma3": with_tower("gemma3", SIZES | {"head_dim": 16}, TOWER, mm_tokens_per_image=4, image_token_index=511),
    "mistral3": with_tower(
        "mistral3", SIZES | {"model_type": "mistral", "head_dim": 16}, TOWER | {"head_dim": 16}, image_token_index=511
    ),
    "phi3": decoder("phi3"),
    "phimoe": decoder("phimoe", **EXPERTS),
    "granite": decoder("granite", **GRANITE),
    "granite-4": decoder("granitemoehybrid", **GRANITE, **GRANITE_4, layer_types=["attention"] * 2),
    "granitemoe": decoder("granitemoe", **GRANITE, **EXPERTS)._replace(keeps_experts=True),
    "gpt_oss": decoder("gpt_oss", head_dim=16, sliding_window=16, **EXPERTS)._replace(keeps_experts=True),
    "llama4_text": Family("llama4_text", LLAMA4),
    "llama4": with_tower(
        "llama4", LLAMA4, TOWER | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
    ),
    "deepseek_v3": decoder("deepseek_v3", **DEEPSEEK),
    "gpt_neox": decoder("gpt_neox"),
    "gpt2": decoder("gpt2"),
}
WITHOUT_RECORDS = {
    "gemma2": decoder("gemma2", head_dim=16),
    "opt": decoder("opt", ffn_dim=128, word_embed_proj_dim=32, init_std=0.1),
    "falcon": decoder("falcon"),
    "bloom": decoder("bloom"),
    "olmoe": decoder("olmoe", **QWEN_EXPERTS),
    "qwen2_moe-stacked": decoder("qwen2_moe", **QWEN_EXPERTS, shared_expert_intermediate_size=64)._replace(
        is_stacked=True
    ),
    "llava": with_tower("llava", SIZES | {"model_type": "llama"}, TOWER, image_token_index=511),
    "bert": decoder("bert")._replace(auto="AutoModelForMaskedLM"),
    "t5": decoder("t5", d_kv=16, d_ff=128, num_decoder_layers=2, decoder_start_token_id=0)._replace(
        auto="AutoModelForSeq2SeqLM"
    ),
    "bart": decoder("bart", **BART)._replace(auto="AutoModelForSeq2SeqLM"),
}
#: Each has tests of its own, for what sets it apart.
PECULIAR = {
    "gemma3n_text": decoder("gemma3n_text", **SHARED_CACHE, laurel_rank=32, activation_sparsity_pattern=[0.0] * 4),
    "gemma4_text": decoder("gemma4_text", **SHARED_CACHE, global_head_dim=32, attention_k_eq_v=True),
    "gemma4_text-experts": decoder("gemma4_text", **SHARED_CACHE, **GEMMA4_EXPERTS, global_head_dim=32),
    "gemma4": with_tower(
        "gemma4",
        SIZES | SHARED_CACHE | GEMMA4_EXPERTS | {"global_head_dim": 32, "attention_k_eq_v": True, "pad_token_id": 0},
        TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "qwen3_vl_moe": with_tower(
        "qwen3_vl_moe",
        SIZES | QWEN_EXPERTS | {"head_dim": 16, "rope_parameters": QWEN3_VL_ROPE},
        QWEN3_VL_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "glm4_moe": decoder("glm4_moe", **GLM4),
}
FAMILIES = WITH_RECORDS | WITHOUT_RECORDS
EVERY_FAMILY = FAMILIES | PECULIAR


def save_family(folder, name, dtype=torch.float32, **settings):
    """Norms and biases are random too, so that a lost or misplaced one shows in the logits."""
    family = EVERY_FAMILY[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.model_type, **family.settings | settings)
    model = getattr(transformers, family.auto).from_config(config)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 1 or key.endswith("bias"):
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, save_original_format=not family.is_stacked)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TINY_LLAMA / file, folder)
    return folder


def edit_weights(folder, change):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def transpose_stacks(weights):
    """Qwen3-VL is released with stacks of [experts, in, out], which transformers reads but does not save."""
    weights.update({name: each.mT.contiguous() for name, each in weights.items() if ".experts." in name})


def add_unused_keys_and_values(weights):
    """Gemma 3n is released with these in the layers that read another's cache too."""
    for name in [name for name in weights if re.search(r"self_attn\.([kv]_proj|k_norm)", name)]:
        weights[name.replace("layers.0", "layers.2").replace("layers.1", "layers.3")] = weights[name].clone()


def add_draft_layer(weights):
    """A third layer that predicts one token further, laid out as GLM-4.5's and DeepSeek-V3's."""
    draft = {name.replace("layers.1.", "layers.2."): each for name, each in weights.items() if "layers.1." in name}
    others = {
        "eh_proj": torch.randn(64, 128) / 10,
        "embed_tokens": weights["model.embed_tokens.weight"],
        "shared_head.head": weights["lm_head.weight"],
        **dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], weights["model.norm.weight"]),
    }
    draft |= {f"model.layers.2.{name}.weight": each for name, each in others.items()}
    weights.update({name: each.clone() for name, each in draft.items()})


def load_family(folder, name, **options):
    """A plain `from_pretrained`, which must find every tensor."""
    auto = getattr(transformers, EVERY_FAMILY[name].auto)
    model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.requires_grad_(False)


def logits_of(model):
    tokens = torch.randint(1, 500, (4, 32), generator=torch.Generator().manual_seed(0))
    inputs = {"decoder_input_ids": tokens.flip(1)} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, use_cache=False, **inputs).logits.float()

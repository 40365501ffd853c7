"""GGUF keys with about the sizes of released models, but few layers, and a file of them that has no tensors."""

import gguf

from tests.support.gguf_files import save_gguf


def sized(layers, width, mlp, heads, kv_heads, head, vocabulary):
    keys = {"block_count": layers, "embedding_length": width, "feed_forward_length": mlp, "vocab_size": vocabulary}
    keys |= {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    return keys | {"attention.key_length": head, "attention.value_length": head}


def experts(count, used, width=None, shared=None):
    keys = {"expert_count": count, "expert_used_count": used}
    keys |= {"expert_feed_forward_length": width, "expert_shared_feed_forward_length": shared}
    return {name: value for name, value in keys.items() if value}


def states(inner, state, groups, heads):
    keys = {"ssm.conv_kernel": 4, "ssm.inner_size": inner, "ssm.state_size": state}
    return keys | {"ssm.group_count": groups, "ssm.time_step_rank": heads}


def window(tokens):
    return {"attention.sliding_window": tokens}


SECTIONS = {"rope.dimension_sections": [11, 11, 10, 0]}
DENSE_FIRST = {"leading_dense_block_count": 1, "expert_shared_count": 1}
LATENT = {"attention.q_lora_rank": 1536, "attention.kv_lora_rank": 512, "rope.dimension_count": 64}
DEEPSEEK = experts(256, 8, 2048) | DENSE_FIRST | LATENT
ABSORBED = {"attention.value_length": 512, "attention.key_length_mla": 192, "attention.value_length_mla": 128}
GEMMA4 = {"attention.sliding_window_pattern": [True, True, False] * 4, "rope.dimension_count_swa": 256}
GEMMA4 |= {"attention.key_length_swa": 256, "attention.value_length_swa": 256, "embedding_length_per_layer_input": 0}
SHARING = {"attention.shared_kv_layers": 6, "embedding_length_per_layer_input": 256}
DRAFT = {"nextn_predict_layers": 1}
SHORT = {"shortconv.l_cache": 3}
GRANITE = {"logit_scale": 8.0, "residual_scale": 0.22, "embedding_scale": 12.0, "attention.scale": 0.01}

#: By the architecture's name, and after a space what tells two of it apart.
RELEASED = {
    "llama": sized(4, 4096, 14336, 32, 8, 128, 128256),
    "llama 70B": sized(4, 8192, 28672, 64, 8, 128, 32000) | window(4096),
    "llama experts": sized(4, 4096, 14336, 32, 8, 128, 32000) | experts(8, 2),
    "mistral3": sized(4, 5120, 32768, 32, 8, 128, 131072),
    "smollm3": sized(4, 2048, 11008, 16, 4, 128, 128256),
    "qwen2": sized(4, 3584, 18944, 28, 4, 128, 152064),
    "qwen2moe": sized(4, 2048, 5632, 16, 16, 128, 151936) | experts(60, 4, 1408, 5632),
    "qwen3": sized(4, 1024, 3072, 16, 8, 128, 151936),
    "qwen3moe": sized(4, 2048, 6144, 32, 4, 128, 151936) | experts(128, 8, 768),
    "qwen3vl": sized(4, 4096, 12288, 32, 8, 128, 151936) | SECTIONS | {"n_deepstack_layers": 3},
    "qwen3vlmoe": sized(4, 2048, 6144, 32, 4, 128, 151936)
    | experts(128, 8, 768)
    | SECTIONS
    | {"n_deepstack_layers": 3},
    "phi3": sized(4, 3072, 8192, 32, 32, 96, 32064) | window(2047),
    "gpt2": sized(4, 768, 3072, 12, 12, 64, 50257),
    "granite": sized(4, 4096, 12800, 32, 8, 128, 49155) | GRANITE,
    "granitemoe": sized(4, 1024, 512, 16, 8, 64, 49155) | experts(32, 8) | GRANITE,
    "glm4": sized(4, 4096, 13696, 32, 2, 128, 151552),
    "glm4moe": sized(5, 4096, 10944, 96, 8, 128, 151552) | experts(128, 8, 1408) | DENSE_FIRST | DRAFT,
    "deepseek2": sized(4, 7168, 18432, 128, 1, 576, 129280) | DEEPSEEK | ABSORBED,
    "deepseek2 expanded": sized(4, 7168, 18432, 128, 128, 192, 129280) | DEEPSEEK | {"attention.value_length": 128},
    "gemma3": sized(8, 2560, 10240, 8, 4, 256, 262144) | window(1024),
    "gemma3 period": sized(8, 640, 2048, 4, 1, 256, 262144) | window(512) | {"attention.sliding_window_pattern": 3},
    "gemma4": sized(12, 5376, 21504, 32, [16, 16, 4] * 4, 512, 262144) | window(1024) | GEMMA4,
    "gemma4 shared": sized(12, 2560, 10240, 8, 2, 512, 262144) | window(512) | GEMMA4 | SHARING,
    "gemma4 experts": sized(12, 2816, 2112, 16, 8, 512, 262144) | window(1024) | GEMMA4 | experts(128, 8, 704),
    "gpt-oss": sized(4, 2880, 2880, 64, 8, 64, 201088) | window(128) | experts(32, 4, 2880),
    "qwen35": sized(9, 5120, 17408, 24, 4, 256, 248320) | states(6144, 128, 16, 48) | SECTIONS | DRAFT,
    "qwen35moe": sized(8, 2048, 512, 16, 2, 256, 248320)
    | states(4096, 128, 16, 32)
    | SECTIONS
    | experts(256, 8, 512, 512),
    "qwen3next": sized(8, 2048, 5120, 16, 2, 256, 151936) | states(4096, 128, 16, 32) | experts(512, 10, 512, 512),
    "granitehybrid": sized(4, 1536, 512, 12, [0, 0, 4, 0], 128, 100352)
    | states(3072, 128, 1, 48)
    | experts(64, 6, None, 1024)
    | GRANITE,
    "nemotron_h": sized(4, 4480, [0, 15680, 0, 0], 40, [0, 0, 8, 0], 128, 131072) | states(10240, 128, 8, 128),
    "nemotron_h_moe": sized(4, 2688, [0, 1856, 0, 0], 32, [0, 0, 2, 0], 128, 131072)
    | states(4096, 128, 8, 64)
    | experts(128, 6, 1856, 3712),
    "mamba2": sized(4, 4096, 0, 0, 0, 0, 32768) | states(8192, 128, 8, 128),
    "lfm2": sized(4, 2048, 8192, 32, [0, 0, 8, 0], 64, 65536) | SHORT,
    "lfm2 sliding": sized(4, 2048, 8192, 32, [0, 0, 8, 0], 64, 65536) | SHORT | window(512),
    "lfm2moe": sized(4, 2048, 7168, 32, [0, 0, 8, 0], 64, 65536)
    | SHORT
    | experts(32, 4, 1792)
    | {"leading_dense_block_count": 1, "expert_gating_func": 2},
}


def metadata_of(name, **changes):
    architecture = name.partition(" ")[0]
    usual = {"context_length": 131072, "attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5}
    keys = {f"{architecture}.{key}": value for key, value in (usual | RELEASED[name] | changes).items()}
    return {"general.architecture": architecture, "tokenizer.ggml.model": "no_vocab", **keys}


def save_keys(path, metadata):
    keys = {
        name: (value, gguf.GGUFValueType.UINT32) if type(value) is int else value for name, value in metadata.items()
    }
    return save_gguf(path, {}, keys, keys.pop("general.architecture"))

"""Each of llama-quantize's names gives every tensor the type that the real program gives it."""

import re
import subprocess

import gguf
import numpy as np
import pytest

from fewbits import export
from fewbits._targets.gguf.presets import (
    ALIASES,
    MIXES,
    SINGLE_TYPES,
    embedding_type,
    head_type,
    pure_type,
    tensor_types,
)
from tests.support import LLAMA_CPP, gaussian
from tests.support.gguf_files import save_gguf

THEIR_NAMES = [name for name in (*MIXES, *SINGLE_TYPES) if name not in ("mxfp4", "nvfp4")]
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")
DENSE = (*ATTENTION, "ffn_gate", "ffn_up", "ffn_down")
SPARSE = (*ATTENTION, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
LATENT = ("attn_q_a", "attn_q_b", "attn_kv_a_mqa", "attn_kv_b", "attn_output")
TIED = ("token_embd",)
UNTIED = ("token_embd", "output")
PER_LAYER = ("per_layer_token_embd", "per_layer_model_proj", "altup_proj")
GROUPED = {"attention.head_count_kv": 2}
GEMMA_3N = {"architecture": "gemma3n", "keys": GROUPED | {"attention.sliding_window": 8}, "layers": 21}


def experts(count):
    return {"expert_count": count, "expert_used_count": 2}


#: llama.cpp does not open a GLM-5 Next without these.
GLM_5 = {"expert_weights_scale": 1.0, "hyper_connection.epsilon": 1e-6, "hyper_connection.count": 4} | dict.fromkeys(
    (
        *("attention.key_length_mla", "attention.value_length_mla", "attention.q_lora_rank", "attention.kv_lora_rank"),
        *("attention.indexer.head_count", "attention.indexer.key_length", "attention.indexer.top_k"),
        *("attention.indexer.kpool", "hyper_connection.sinkhorn_iterations", "ssm.conv_kernel", "kda.head_dim"),
        *("expert_feed_forward_length", "expert_shared_count"),
    ),
    32,
)
MODELS = {
    "grouped heads": {"keys": GROUPED},
    "tied": {"ends": TIED},
    "narrow rows": {"keys": GROUPED, "width": 288},
    "narrow rows, tied": {"ends": TIED, "width": 288},
    "rows that no block divides": {"width": 48, "layers": 2},
    "8 experts": {"keys": experts(8), "stems": SPARSE},
    "shared experts": {"keys": experts(4), "stems": (*SPARSE, "ffn_up_shexp", "ffn_down_shexp")},
    "latent attention": {"stems": (*LATENT, "ffn_up", "ffn_down")},
    "hybrid": {"keys": {"attention.head_count_kv": [0, 2] * 8 + [0]}, "odd_stems": ("ssm_in", "ssm_out", "ssm_conv1d")},
    "70B": {"keys": GROUPED, "layers": 80, "stems": ("attn_v",)},
    "65B": {"layers": 80, "stems": ("attn_v",)},
    "Falcon": {"architecture": "falcon", "stems": ("attn_qkv", "attn_output", "ffn_up", "ffn_down")},
    "GLM-5 Next": {
        "architecture": "glm5-next",
        "keys": GLM_5,
        "layers": 2,
        "stems": (*LATENT, "attn_k_b", "ssm_f_a", "ssm_beta", "ssm_out", "indexer.attn_k", "hc_attn_fn"),
    },
    "per-layer embeddings": GEMMA_3N | {"ends": (*TIED, *PER_LAYER), "stems": (*DENSE, "inp_gate", "laurel_l")},
    "per-layer embeddings, untied": GEMMA_3N | {"ends": (*UNTIED, *PER_LAYER)},
}


def save_model(
    path, architecture="llama", keys=None, layers=17, width=256, ends=UNTIED, stems=DENSE, odd_stems=None, tokens=2
):
    """Return its shapes and metadata. llama-quantize reads a model's settings, but checks no shape against them."""
    shapes = {f"{end}.weight": (tokens, width) for end in ends} | {"output_norm.weight": (width,)}
    for layer in range(layers):
        for stem in odd_stems if odd_stems and layer % 2 else stems:
            shapes[f"blk.{layer}.{stem}.weight"] = (2, 2, width) if stem.endswith("_exps") else (2, width)
    settings = {"block_count": layers, "context_length": 64, "embedding_length": 256, "attention.head_count": 8}
    settings |= {"attention.layer_norm_rms_epsilon": 1e-5, "attention.layer_norm_epsilon": 1e-5} | (keys or {})
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    typed = {
        key: (value, gguf.GGUFValueType.UINT32) if type(value) is int else value for key, value in metadata.items()
    }
    tensors = {name: gaussian(*shape).astype(np.float32) for name, shape in shapes.items()}
    save_gguf(path, tensors, typed, architecture)
    return shapes, metadata | {"general.architecture": architecture}


def llama_quantize(*arguments):
    command = [LLAMA_CPP / "bin" / "llama-quantize", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stderr


def their_types(path, name, *options):
    log = llama_quantize("--dry-run", *options, path, name)
    changed = re.findall(r"^\[ *\d+/ *\d+\] (\S+) .* MiB \((\w+)\)$", log, re.MULTILINE)
    assert changed, log[-2000:]
    return {tensor: type_name.lower() for tensor, type_name in changed}


@pytest.mark.quick_cases("grouped heads", "narrow rows, tied", "8 experts")
@pytest.mark.parametrize("model", MODELS)
def test_every_tensor_has_llama_quantizes_type(tmp_path, model):
    path = tmp_path / "model.gguf"
    shapes, metadata = save_model(path, **MODELS[model])
    for name in THEIR_NAMES:
        assert tensor_types(name, shapes, metadata) == their_types(path, name), name


@pytest.mark.quick_cases("tied")
@pytest.mark.parametrize("model", ["grouped heads", "tied"])
def test_an_imatrix_changes_the_types_of_five_names(tmp_path, model):
    path = tmp_path / "model.gguf"
    shapes, metadata = save_model(path, **MODELS[model])
    sums = {"blk.0.attn_q.weight.in_sum2": np.ones((1, 256), "f4"), "blk.0.attn_q.weight.counts": np.ones((1, 1), "f4")}
    counts = dict.fromkeys(("imatrix.chunk_count", "imatrix.chunk_size"), (1, gguf.GGUFValueType.UINT32))
    imatrix = save_gguf(tmp_path / "imatrix.gguf", sums, counts | {"imatrix.datasets": ["text"]})
    changed = set()
    for name in THEIR_NAMES:
        types = tensor_types(name, shapes, metadata, has_imatrix=True)
        assert types == their_types(path, name, "--imatrix", imatrix), name
        if types != tensor_types(name, shapes, metadata):
            changed.add(name)
    assert changed == {"iq3_xxs", "iq4_xs", "iq4_nl", "q4_0", "q5_0"}


def test_aliases_and_pure_types(tmp_path):
    path = tmp_path / "model.gguf"
    shapes, metadata = save_model(path)
    for alias in ALIASES:
        theirs = {"int4": "q4_0", "int8": "q8_0"}.get(alias, alias)
        assert tensor_types(alias, shapes, metadata) == their_types(path, theirs), alias
    for name in THEIR_NAMES:
        # Their IQ2_S is made of IQ2_XS. To our `--pure`, a type's name means that type.
        expected = {name} if name == "iq2_s" else set(their_types(path, name, "--pure").values())
        assert {pure_type(name)} == expected, name


@pytest.mark.parametrize("width", [256, 288])
def test_the_embedding_and_the_head_of_a_single_type(tmp_path, width):
    path = tmp_path / "model.gguf"
    save_model(path, width=width, layers=1)
    for name in SINGLE_TYPES:
        theirs = their_types(path, name if name in THEIR_NAMES else "mxfp4_moe")
        assert embedding_type(name, width) == theirs["token_embd.weight"], name
        assert head_type(name, width) == theirs["output.weight"], name


def bytes_of_tensors(path):
    return sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)


def test_a_preset_reaches_llama_quantizes_size_with_per_layer_embeddings(tmp_path):
    source = tmp_path / "model.gguf"
    save_model(source, **MODELS["per-layer embeddings"], tokens=1024)
    theirs = tmp_path / "theirs.gguf"
    llama_quantize(source, theirs, "q4_k_m", 1)
    ours = export(source, "Q4_K_M", tmp_path / "ours.gguf").path
    # Our header is about a kilobyte longer: it says how the file was made.
    assert 0.98 * bytes_of_tensors(theirs) < bytes_of_tensors(ours) <= bytes_of_tensors(theirs)

"""Tiny random models of families that only llama.cpp's converter can turn into a GGUF, and those GGUFs.

All are made at once, and kept beside the build of llama.cpp for other workers and later runs. Do not change them.
"""

import functools
import hashlib
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers
from filelock import FileLock
from tokenizers import normalizers, pre_tokenizers

from tests.support import LLAMA_CPP, ROOT, run_python
from tests.support import tokenizer_folders as folders
from tests.support.families import edit_weights
from tests.support.language_models import edit_json
from tests.support.tokenizer_folders import save_tokenizer, special

RUN_CONVERTER = ROOT / "tests" / "programs" / "run_converter.py"
WIDTH = 256
VOCABULARY = 512
#: The converter knows a way to split text only by a released vocabulary, so it is told this one.
SPLITTING = "qwen2"

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "pad_token_id": None,
}
#: Linear attention in the first layer, and the usual kind in the second.
GATED_DELTA = {
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN3_5_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
QWEN3_5 = SIZES | GATED_DELTA | {"rope_parameters": QWEN3_5_ROPE, "mtp_num_hidden_layers": 1}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": WIDTH,
}
ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": WIDTH,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 64,
    "global_head_dim": 128,
    "sliding_window": 32,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 64,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False}
GLM4 = {"first_k_dense_replace": 1, "head_dim": 64, "use_qk_norm": True, "num_nextn_predict_layers": 0}
LATENT_ATTENTION = {
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": WIDTH,
    "kv_lora_rank": WIDTH,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
    "scoring_func": "sigmoid",
}
#: It has experts, since the converter takes every Nemotron-H that transformers 5 can read for one with experts.
NEMOTRON_H = {
    "num_hidden_layers": 4,
    "hybrid_override_pattern": "ME*E",
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 64,
    "n_groups": 2,
    "ssm_state_size": 32,
    "moe_shared_expert_intermediate_size": WIDTH,
}


def add_chatml_tokenizer(folder, *more):
    added = special("<|endoftext|>", "<|im_start|>", "<|im_end|>", *more)
    names = {"eos_token": "<|im_end|>", "ends": ["<|im_end|>", "<|endoftext|>"]}
    save_tokenizer(folder, folders.trained_bytes(SPLITTING), added, chat_template=folders.CHATML, **names)


def add_glm_tokenizer(folder):
    """The converter looks for these tokens."""
    add_chatml_tokenizer(folder, "[gMASK]", "<|user|>", "<|observation|>")


def add_gemma4_tokenizer(folder):
    """The converter does not pad this vocabulary to the embedding's rows."""
    tokenizer = folders.from_pieces(folders.sentencepiece_model(add_dummy_prefix=False), "none")
    turns = ["<start_of_turn>", "<end_of_turn>"]
    unused = [f"<unused{number}>" for number in range(VOCABULARY - tokenizer.get_vocab_size() - len(turns))]
    names = {"before": "<s>", "bos_token": "<s>", "unk_token": "<unk>", "ends": ["</s>", "<end_of_turn>"]}
    save_tokenizer(folder, tokenizer, special(*turns, *unused), chat_template=folders.GEMMA, **names)


def add_word_pieces(folder):
    """And the files by which sentence-transformers asks for the mean of the tokens' embeddings."""
    characters = [chr(code) for code in range(33, 127) if not chr(code).isupper()]
    words = sorted({word for word in folders.PROMPT.lower().split() if word.isalpha() and len(word) > 1})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{each}" for each in characters), *words]
    ids = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    names = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    save_tokenizer(folder, tokenizer, before="[CLS]", after="[SEP]", bos_token="[CLS]", eos_token="[SEP]", **names)

    paths = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"pooling_mode_mean_tokens": True}))


def add_qwen_draft_layer(weights):
    """transformers does not build it. It has the form of the last layer."""
    last = {name: weight for name, weight in weights.items() if ".layers.1." in name}
    draft = {f"mtp.layers.0.{name.partition('.layers.1.')[2]}": weight.flip(0) for name, weight in last.items()}
    norm = next(weight for name, weight in last.items() if name.endswith("input_layernorm.weight"))
    draft |= {f"mtp.{name}.weight": norm.clone() for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    draft["mtp.fc.weight"] = (torch.randn(WIDTH, 2 * WIDTH) / WIDTH**0.5).to(norm.dtype)
    weights.update(draft)


class Family(NamedTuple):
    model_type: str
    settings: dict
    add_tokenizer: Callable = add_chatml_tokenizer
    #: The converter refuses these Qwens without one.
    has_draft_layer: bool = False
    auto: str = "AutoModelForCausalLM"
    float_type: str = "bf16"


FAMILIES = {
    "qwen3.5": Family("qwen3_5_text", QWEN3_5, has_draft_layer=True),
    "qwen3.5-experts": Family("qwen3_5_moe_text", QWEN3_5 | QWEN_EXPERTS, has_draft_layer=True),
    "qwen3-next": Family("qwen3_next", SIZES | GATED_DELTA | QWEN_EXPERTS, has_draft_layer=True),
    "gemma4": Family("gemma4_text", SIZES | GEMMA4, add_gemma4_tokenizer),
    "lfm2": Family("lfm2", SIZES | LFM2),
    "glm4-moe": Family("glm4_moe", SIZES | ROUTED_EXPERTS | GLM4, add_glm_tokenizer),
    "deepseek-v3": Family("deepseek_v3", SIZES | ROUTED_EXPERTS | LATENT_ATTENTION),
    "nemotron-h": Family("nemotron_h", SIZES | ROUTED_EXPERTS | NEMOTRON_H),
    "bert": Family("bert", SIZES | {"num_key_value_heads": 4}, add_word_pieces, auto="AutoModel", float_type="f32"),
}
DECODERS = [name for name in FAMILIES if name != "bert"]


def folder_of(name) -> Path:
    """The model as transformers saves it."""
    return _made() / name


def converted(name) -> Path:
    """The converter's GGUF of it."""
    return _made() / f"{name}.gguf"


def save_toy(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family.model_type, **family.settings)
    model = getattr(transformers, family.auto).from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
        elif "embed" not in name:
            # A product then keeps the size of its input, so every layer matters to the logits.
            parameter.data.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.data.normal_(std=WIDTH**-0.5)
    model.to(torch.bfloat16 if family.float_type == "bf16" else torch.float32).save_pretrained(folder)
    if family.has_draft_layer:
        edit_weights(folder, add_qwen_draft_layer)
    family.add_tokenizer(folder)
    edit_json(folder / "config.json", pad_token_id=None)
    return folder


@functools.cache
def _made():
    sources = [Path(__file__), Path(folders.__file__), RUN_CONVERTER]
    recipe = b"".join(path.read_bytes() for path in sources) + transformers.__version__.encode()
    build = LLAMA_CPP.resolve()
    root = build.with_name(f"{build.name}-toys-{hashlib.sha256(recipe).hexdigest()[:12]}")
    with FileLock(build.with_name("toys.lock")):
        if not root.exists():
            unfinished = root.with_name(f"{root.name}-unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            _make_all(unfinished)
            unfinished.rename(root)
    return root


def _make_all(root):
    arguments = []
    # A test that comes here first must draw the same random numbers as one that does not.
    with torch.random.fork_rng():
        for name, family in FAMILIES.items():
            arguments += [save_toy(root / name, family), family.float_type, SPLITTING]
    done = run_python(RUN_CONVERTER, LLAMA_CPP, *arguments)
    assert done.returncode == 0, done.stderr[-3000:]

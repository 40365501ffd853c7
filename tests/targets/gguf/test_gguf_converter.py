"""Every key and token id of our GGUFs is that of llama.cpp's converter, or is listed here with the reason why not."""

import fnmatch
import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gguf
import pytest

from fewbits import _architectures, export
from tests.support import LLAMA_CPP, ROOT, run_python
from tests.support import tokenizer_folders as folders
from tests.support.families import EXPERTS, FAMILIES, GRANITE, save_family
from tests.support.language_models import edit_json, random_model
from tests.support.llama_cpp import ids_in_llama_cpp
from tests.support.tokenizer_folders import AWKWARD, LIST, chat_of, ids_of, ordinary, save_tokenizer, special

CARD = """---
license: other
license_name: tiny-1.0
license_link: https://example.org/licence
base_model:
- some-org/Tiny-Base-v0.1
datasets:
- some-org/some_text
language:
- en
- no
pipeline_tag: text-generation
tags:
- chat
---
# Tiny
"""
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 5e5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 15e4}
YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "long_factor": [2.0] * 8, "short_factor": [1.0] * 8}
GRANITE_4 = {"position_embedding_type": "rope", "mamba_expand": 2, "mamba_d_head": 32}


def llama3(folder):
    added = special("<|begin_of_text|>", "<|end_of_text|>", "<|eom_id|>", "<|eot_id|>", "<|im_start|>", "<|im_end|>")
    names = {"bos_token": "<|begin_of_text|>", "before": "<|begin_of_text|>", "eos_token": "<|eot_id|>"}
    ends = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
    save_tokenizer(folder, folders.trained_bytes("llama-bpe"), added, ends=ends, chat_template=folders.CHATML, **names)


def chatml(folder, splitting="qwen2", **settings):
    """As Qwen's, with its templates in files."""
    added = special("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    added += ordinary("<tool_call>", "<think>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|file_sep|>")
    names = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "ends": ["<|im_end|>", "<|endoftext|>"]}
    save_tokenizer(folder, folders.trained_bytes(splitting), added, **names | settings)
    (folder / "chat_template.jinja").write_text(folders.CHATML)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(f"<tool_call>{folders.CHATML}")


def embedder(folder):
    """As Qwen3-Embedding, which ends each text with another token than its eos_token."""
    chatml(folder, after="<|endoftext|>")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(modes))


def harmony(folder):
    added = special("<|startoftext|>", "<|endoftext|>", "<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|message|>")
    template = folders.EACH_MESSAGE % "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>"
    names = {"bos_token": "<|startoftext|>", "eos_token": "<|return|>", "pad_token": "<|endoftext|>"}
    ends = ["<|return|>", "<|endoftext|>", "<|call|>"]
    save_tokenizer(folder, folders.trained_bytes("gpt-4o"), added, ends=ends, chat_template=template, **names)


def deepseek_coder(folder):
    first = "<\uff5cbegin▁of▁sentence\uff5c>"
    template = "{{ bos_token }}" + folders.EACH_MESSAGE % "### {{ m.role }}:\n{{ m.content }}\n<|EOT|>\n"
    names = {"bos_token": first, "before": first, "eos_token": "<|EOT|>", "chat_template": template}
    save_tokenizer(folder, folders.released_bytes("deepseek-coder"), special("<|EOT|>"), **names)


def gpt2(folder):
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    save_tokenizer(folder, folders.trained_bytes("gpt-2"), tokenizer_class="GPT2Tokenizer", **names)
    edit_json(folder / "config.json", n_ctx=256)


def llama2(folder):
    added = [*special("<pad>"), *ordinary("<|tool|>", "<think>")]
    folders.save_pieces(folder, "prepend", added, pad_token="<pad>", chat_template=folders.ZEPHYR)


def only_pieces(folder):
    llama2(folder)
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=True)


granite = partial(chatml, splitting="smollm")
granite_4 = partial(chatml, splitting="dbrx")


class Case(NamedTuple):
    family: str
    add_tokenizer: Callable
    #: What the converter is told of a vocabulary that it has never seen.
    splitting: str = ""
    settings: dict = {}  # noqa: RUF012
    #: The keys that differ in this case, with the reason.
    differences: dict = {}  # noqa: RUF012
    #: False where the converter's file gives a chat other ids than the model's.
    gives_the_same_ids: bool = True


#: Only our files have these. Each states what llama.cpp would assume anyway, so that no file rests on a default.
SPELLED_OUT = {
    "vocab_size": lambda keys: len(keys["tokenizer.ggml.tokens"]),
    "attention.head_count_kv": lambda keys: keys["attention.head_count"],
    "attention.key_length": lambda keys: keys["embedding_length"] // keys["attention.head_count"],
    "attention.value_length": lambda keys: keys["embedding_length"] // keys["attention.head_count"],
    "rope.dimension_count": lambda keys: keys["attention.key_length"],
    "expert_feed_forward_length": lambda keys: keys["feed_forward_length"],
    "attention.sliding_window_pattern": lambda keys: {"gemma3": 6, "gpt-oss": 2}[keys["general.architecture"]],
    "tokenizer.ggml.add_eos_token": lambda keys: False,
    "tokenizer.ggml.add_space_prefix": lambda keys: True,
}
ALWAYS_DIFFERENT = {
    "general.name": "The converter makes a title of it, and llama.cpp then no longer finds 'phi-3' in it.",
}
ONLY_PIECES = {
    "tokenizer.ggml.unknown_token_id": "The converter finds a named token's id only in tokenizer.json.",
    "tokenizer.ggml.padding_token_id": "Likewise.",
}
MISTRAL = {
    "context_length": "llama.cpp has no window for this architecture, so it is right only that far.",
    "tokenizer.ggml.add_space_prefix": "Without it, a chat gets a space too many after each special token.",
}
PHI3 = {"tokenizer.ggml.eot_token_id": "The converter drops <|assistant|>, an end token of generation_config.json."}
NO_MAMBA = {
    "ssm.*": "They describe Mamba layers, and there are none.",
    "attention.head_count_kv": "The converter repeats the number for each layer, since Mamba layers would have none.",
}
NO_EXPERTS = {"expert_*": "There are no experts, and the shared MLP is the only one."}
GEMMA = {"head_dim": 16, "num_hidden_layers": 6, "sliding_window_pattern": 6}
GEMMA_WITH_TOWER = {"text_config": FAMILIES["gemma3_text"].settings | GEMMA}
PHI3_LONG = {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}
mistral = partial(folders.save_pieces, spacing="first", chat_template=folders.MISTRAL)

CASES = {
    "llama-2": Case("llama", llama2),
    "llama-pieces": Case("llama", only_pieces, differences=ONLY_PIECES),
    "llama-3": Case("llama", llama3, "llama-bpe", {"rope_parameters": LLAMA3_ROPE}),
    "deepseek-coder": Case("llama", deepseek_coder, settings={"vocab_size": 32256}),
    "mistral": Case("mistral", mistral, differences=MISTRAL, gives_the_same_ids=False),
    "mixtral": Case("mixtral", llama2),
    "qwen2": Case("qwen2", chatml, "qwen2", {"rope_parameters": YARN}),
    "qwen3": Case("qwen3", chatml, "qwen2"),
    "qwen3-embedding": Case("qwen3", embedder, "qwen2", {"is_causal": False}),
    "qwen3-moe": Case("qwen3_moe", chatml, "qwen2", {"norm_topk_prob": True}),
    "gemma3-text": Case("gemma3_text", folders.save_gemma, settings=GEMMA | {"final_logit_softcapping": 30.0}),
    "gemma3": Case("gemma3", folders.save_gemma, settings=GEMMA_WITH_TOWER),
    "phi-3": Case("phi3", folders.save_phi3, settings=PHI3_LONG, differences=PHI3, gives_the_same_ids=False),
    "granite": Case("granite", granite, "smollm"),
    "granite-moe": Case("granitemoe", granite, "smollm"),
    "granite-moe-shared": Case("granitemoeshared", granite, "smollm"),
    "granite-4": Case("granite-4", granite_4, "dbrx", GRANITE_4, NO_MAMBA | NO_EXPERTS),
    "granite-4-experts": Case("granite-4", granite_4, "dbrx", GRANITE_4 | EXPERTS, NO_MAMBA),
    "gpt-oss": Case("gpt_oss", harmony, "gpt-4o"),
    "gpt2": Case("gpt2", gpt2, "gpt-2"),
}


def save_model(folder, case):
    if case.family in FAMILIES:
        return save_family(folder, case.family, **case.settings)
    return random_model(folder, case.family, **GRANITE, **EXPERTS, shared_intermediate_size=96)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """By case, the model's folder. The converter's file lies beside it."""
    root = tmp_path_factory.mktemp("converted")
    sources = {}
    for name, case in CASES.items():
        source = save_model(root / f"Tiny-{name}-Instruct-v0.2", case)
        case.add_tokenizer(source)
        (source / "README.md").write_text(CARD)
        edit_json(source / "generation_config.json", **SAMPLING)
        sources[name] = source
    arguments = [each for name, source in sources.items() for each in (source, "f16", CASES[name].splitting)]
    done = run_python(ROOT / "tests" / "programs" / "run_converter.py", LLAMA_CPP, *arguments)
    assert done.returncode == 0, done.stderr[-3000:]
    return sources


def keys_of(path):
    """The values and the types, by key. The name of the architecture is taken off the start of a key."""
    fields = gguf.GGUFReader(path).fields
    prefix = fields["general.architecture"].contents() + "."
    fields = {key.removeprefix(prefix): field for key, field in fields.items() if key != "GGUF.kv_count"}
    return {key: field.contents() for key, field in fields.items()}, {key: field.types for key, field in fields.items()}


@pytest.mark.slow
def test_every_family_has_a_case(converted):
    ours = {kind for family in _architectures.FAMILIES if family.gguf for kind in family.model_types}
    assert {json.loads((folder / "config.json").read_text())["model_type"] for folder in converted.values()} == ours


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_keys_and_ids_are_the_converters(converted, tmp_path, name):
    case, source = CASES[name], converted[name]
    our_path = export(source, "f16", tmp_path / "ours.gguf").path
    their_path = source.with_name(f"{source.name}.gguf")
    ours, our_types = keys_of(our_path)
    theirs, their_types = keys_of(their_path)

    def differs(key):
        if key in SPELLED_OUT and key not in theirs:
            return ours[key] != SPELLED_OUT[key](ours)
        return (ours.get(key), our_types.get(key)) != (theirs.get(key), their_types.get(key))

    different = {key for key in ours | theirs if not key.startswith("fewbits.") and differs(key)}
    explained = [fnmatch.filter(different, pattern) for pattern in ALWAYS_DIFFERENT | case.differences]
    assert all(explained), "a listed difference is gone"
    assert {key: (ours.get(key), theirs.get(key)) for key in different.difference(*explained)} == {}

    text = chat_of(source, AWKWARD + LIST + "end") if "tokenizer.chat_template" in ours else AWKWARD + LIST
    our_ids = ids_in_llama_cpp(our_path, text, "--no-bos")
    assert (our_ids == ids_in_llama_cpp(their_path, text, "--no-bos")) == case.gives_the_same_ids
    if (source / "tokenizer.json").is_file():
        assert our_ids == ids_of(source, text)

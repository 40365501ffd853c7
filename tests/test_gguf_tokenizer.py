"""A GGUF's tokenizer gives transformers' ids in llama.cpp, or the export says where it does not."""

import json
import sys

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

from fewbits import export
from language_models import edit_json, random_model
from llama_cpp import PROMPT, fields_of, ids_in_llama_cpp

AWKWARD = "Hello,  world! I'M 12345 don't\n\n\tx = f(3.14); naïve 日本語 🙂 CamelCase a/b\r\n  end "


def words(digits):
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
    )
    return pattern + r"|\s*[\r\n]+|\s+(?!\S)|\s+"


TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}"
    r"\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT_4O = TEKKEN.replace("]+|", f"]+{ENDING}|", 1).replace(r"]*|\p{N}", rf"]*{ENDING}|\p{{N}}{{1,3}}", 1)


def with_tokenizer(folder, kind):
    """A model whose tokenizer is trained on the awkward text, so that a wrong split would show."""
    source, is_pieces = random_model(folder), kind == "default"
    model = tokenizers.models.BPE(byte_fallback=is_pieces, ignore_merges=kind in ("llama-bpe", "tekken", "gpt-4o"))
    tokenizer, as_bytes = tokenizers.Tokenizer(model), pre_tokenizers.ByteLevel(add_prefix_space=False)
    patterns = {
        "llama-bpe": words("{1,3}"),
        "dbrx": words("{1,3}"),
        "qwen2": words(""),
        "tekken": TEKKEN,
        "gpt-4o": GPT_4O,
        "other": r"\w+",
    }
    if is_pieces:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind in patterns:
        split = pre_tokenizers.Split(tokenizers.Regex(patterns[kind]), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Digits(True)] * (kind == "smollm") + [as_bytes]
        )
    specials = ["<unk>", "<s>", "</s>", "<|done|>", *(f"<0x{byte:02X}>" for byte in range(256) if is_pieces)]
    alphabet = [] if is_pieces else pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=specials, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([AWKWARD[:45], PROMPT] if is_pieces else [AWKWARD, PROMPT], trainer)
    if is_pieces or kind == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    described = json.loads(tokenizer.to_str())
    (source / "tokenizer.json").write_text(json.dumps(described | {"added_tokens": described["added_tokens"][:4]}))
    (source / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": "{{ messages }}"}))
    edit_json(source / "config.json", bos_token_id=1, eos_token_id=2)
    edit_json(source / "generation_config.json", bos_token_id=1, eos_token_id=[3, 2])
    return source


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "gpt-4o", "default"])
def test_llama_cpp_makes_the_tokenizers_ids(tmp_path, kind):
    source, prompt = with_tokenizer(tmp_path / "source", kind), AWKWARD + PROMPT + "end"
    path = export(source, "int8", tmp_path / "out.gguf", target="gguf").path
    assert (
        ids_in_llama_cpp(path, prompt)
        == tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(prompt).ids
    )
    fields = fields_of(path)
    assert [fields[f"tokenizer.ggml.{key}"] for key in ("pre", "eos_token_id", "eot_token_id")] == [kind, 2, 3]
    assert fields["tokenizer.chat_template"] == "{{ messages }}"


def exported(source):
    written = export(source, "q8_0", source.with_name("out.gguf"))
    return written.path, [note for note in written.notes if note.startswith("Warning")]


def agrees(source, path, text):
    return ids_in_llama_cpp(path, text) == transformers.AutoTokenizer.from_pretrained(source)(text).input_ids


def add_token(source, content, **flags):
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens([tokenizers.AddedToken(content, **flags)])
    tokenizer.save(str(source / "tokenizer.json"))


@pytest.mark.parametrize("has_transformers", [True, False])
@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_a_token_that_only_a_side_file_adds(tmp_path, monkeypatch, file, has_transformers):
    source = with_tokenizer(tmp_path / "source", "gpt-2")
    number = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).get_vocab_size()
    if file == "added_tokens.json":
        (source / file).write_text(json.dumps({"<tool>": number}))
    else:
        edit_json(source / file, added_tokens_decoder={number: {"content": "<tool>", "special": False}})
    with monkeypatch.context() as patch:
        if not has_transformers:
            patch.setitem(sys.modules, "transformers", None)
        path, warnings = exported(source)
    assert number in ids_in_llama_cpp(path, "a<tool>b") and agrees(source, path, "a<tool>b") and not warnings


@pytest.mark.parametrize(("flag", "text"), [("rstrip", "a<x> b"), ("lstrip", "a <x>b"), ("single_word", "a<x>b")])
def test_a_flag_that_llama_cpp_lacks_is_named(tmp_path, flag, text):
    add_token(source := with_tokenizer(tmp_path / "source", "gpt-2"), "<x>", **{flag: True})
    path, [warning] = exported(source)
    assert f"{flag} on <x>" in warning and not agrees(source, path, text) and agrees(source, path, PROMPT)


def test_a_space_before_the_first_piece_only_is_named(tmp_path):
    source = with_tokenizer(tmp_path / "source", "default")
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    edit_json(source / "tokenizer.json", normalizer=None, pre_tokenizer=step)
    path, warnings = exported(source)
    assert len(warnings) == 2 and all("prepend_scheme=first" in warning for warning in warnings)
    assert [agrees(source, path, text) for text in (PROMPT, " The", "</s>The")] == [True, False, False]


def test_gemmas_pieces_have_no_space_before_them(tmp_path):
    source = with_tokenizer(tmp_path / "source", "default")
    split = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
    edit_json(
        source / "tokenizer.json",
        normalizer={"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        pre_tokenizer=split,
    )
    path, warnings = exported(source)
    assert agrees(source, path, f"{AWKWARD}</s> The") and not warnings


@pytest.mark.parametrize("strips", [True, False])
def test_the_name_phi3_changes_no_ids(tmp_path, strips):
    source = with_tokenizer(tmp_path / ("mine" if strips else "Phi-3-mine"), "gpt-2")
    if strips:
        add_token(source, "<|endoftext|>")
        for token in ("</s>", "<|done|>"):
            add_token(source, token, rstrip=True)
    path, warnings = exported(source)
    assert agrees(source, path, "a<|done|> b</s>  c") and not warnings


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("other", {}, "pre-tokenizer .* splits text in no way"),
        ("gpt-2", {"normalizer": {"type": "Lowercase"}}, "Lowercase.*The quick"),
        ("qwen2", {"normalizer": {"type": "NFKC"}}, "NFKC"),
    ],
)
def test_other_ids_for_plain_sentences_are_refused(tmp_path, kind, changes, cause):
    edit_json((source := with_tokenizer(tmp_path / "source", kind)) / "tokenizer.json", **changes)
    with pytest.raises(ValueError, match=cause):
        exported(source)
    assert [path.name for path in tmp_path.iterdir()] == ["source"]

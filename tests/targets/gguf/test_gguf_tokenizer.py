"""In llama.cpp, a GGUF gives plain text and chats the ids of the model's own tokenizer, or the export is refused."""

import json
import shutil
import sys

import pytest
import sentencepiece
import transformers
from tokenizers import AddedToken

from fewbits import export
from fewbits._targets.gguf.tokenizer_special import _ENDS_BY_NAME
from tests.support import tokenizer_folders as folders
from tests.support.language_models import edit_json, random_model
from tests.support.llama_cpp import PROMPT, fields_of, ids_in_llama_cpp, load_log, stops_at
from tests.support.tokenizer_folders import (
    AWKWARD,
    LIST,
    chat_of,
    ids_of,
    ordinary,
    save_pieces,
    save_tokenizer,
    special,
)

TEXT = AWKWARD + LIST + PROMPT + "end"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = random_model(tmp_path_factory.mktemp("weights"), num_hidden_layers=1)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    return folder


@pytest.fixture
def source(weights, tmp_path):
    """A model without a tokenizer."""
    return shutil.copytree(weights, tmp_path / "source")


def save_bytes(source, splitting="gpt-2", added=(), **settings):
    return save_tokenizer(source, folders.trained_bytes(splitting), added, **settings)


def exported(source):
    return export(source, "f16", source.with_name("out.gguf"))


def agrees(source, path, text):
    return ids_in_llama_cpp(path, text) == ids_of(source, text, add_special_tokens=True)


def agrees_in_a_chat(source, path):
    chat = chat_of(source)
    return ids_in_llama_cpp(path, chat, "--no-bos") == ids_of(source, chat)


def check_refused(source, cause):
    with pytest.raises(ValueError, match=cause):
        exported(source)
    assert [path.name for path in source.parent.iterdir()] == [source.name]


@pytest.mark.parametrize("name", ["gpt-2", "smollm", *(name for name in folders.PATTERNS if name != "other")])
def test_each_way_to_split_text(source, name):
    path = exported(save_bytes(source, name, before="<s>", bos_token="<s>")).path
    assert fields_of(path)["tokenizer.ggml.pre"] == name
    assert agrees(source, path, TEXT)


def test_tokenizer_json_outranks_what_transformers_makes_of_it(source):
    save_bytes(source, "smollm", tokenizer_class="GPT2Tokenizer")
    assert transformers.AutoTokenizer.from_pretrained(source)(LIST).input_ids != ids_of(source, LIST)
    assert agrees(source, exported(source).path, LIST)


def test_other_forms_are_read_by_transformers(source, monkeypatch):
    tokenizer = folders.trained_bytes("gpt-2")
    tokenizer.model.save(str(source))
    (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"}))
    with monkeypatch.context() as patch, pytest.raises(FileNotFoundError, match=r"tokenizer\.json.*\[torch\] extra"):
        patch.setitem(sys.modules, "transformers", None)
        exported(source)
    assert ids_in_llama_cpp(exported(source).path, TEXT) == tokenizer.encode(TEXT).ids


@pytest.mark.parametrize("symbols", [(), ("<table>", "\n")])
def test_a_lone_tokenizer_model_gives_sentencepieces_ids(source, monkeypatch, symbols):
    model = folders.sentencepiece_model(*symbols, add_dummy_prefix=not symbols)
    (source / "tokenizer.model").write_bytes(model)
    monkeypatch.setitem(sys.modules, "transformers", None)
    text = f"  {TEXT}<table>       the"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(text, add_bos=True)
    assert ids_in_llama_cpp(exported(source).path, text) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"normalization_rule_name": "nmt_nfkc"}, r"normalizer in tokenizer\.model \(nmt_nfkc"),
        ({"byte_fallback": False, "vocab_size": 200}, "byte_fallback=False"),
        ({"model_type": "unigram"}, "model_type=UNIGRAM"),
    ],
)
def test_a_tokenizer_model_of_another_kind_is_refused(source, options, cause):
    (source / "tokenizer.model").write_bytes(folders.sentencepiece_model(**options))
    check_refused(source, cause)


@pytest.mark.parametrize("leftover", ["none", "of tiktoken", "another vocabulary", "other scores"])
def test_a_tokenizer_model_counts_only_if_it_agrees_with_tokenizer_json(source, leftover):
    save_pieces(source, "prepend")
    if leftover == "none":
        (source / "tokenizer.model").unlink()
    elif leftover == "of tiktoken":
        (source / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")
    elif leftover == "another vocabulary":
        (source / "tokenizer.model").write_bytes(folders.sentencepiece_model("<table>"))
    else:
        model = json.loads((source / "tokenizer.json").read_text())["model"]
        model["merges"].sort(key=lambda pair: model["vocab"]["".join(pair)])
        edit_json(source / "tokenizer.json", model=model)
    assert agrees(source, exported(source).path, TEXT)


@pytest.mark.parametrize("file", ["tokenizer_config.json", "added_tokens.json"])
def test_a_token_that_only_a_side_file_adds(source, file):
    save_bytes(source)
    settings = json.loads((source / "tokenizer_config.json").read_text())
    decoder = settings.pop("added_tokens_decoder")
    number = max(map(int, decoder)) + 1
    if file == "added_tokens.json":
        edit_json(source / file, **{"<tool>": number})
    else:
        settings["added_tokens_decoder"] = decoder | {number: {"content": "<tool>", "special": False}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    ids = ids_in_llama_cpp(exported(source).path, "a<tool>b")
    assert number in ids
    assert ids == transformers.AutoTokenizer.from_pretrained(source)("a<tool>b").input_ids


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_mistrals_chat_gets_its_ids(source, scheme):
    written = exported(save_pieces(source, scheme, chat_template=folders.MISTRAL))
    assert agrees_in_a_chat(source, written.path)
    assert "Start a prompt that is not a chat with a space" in str(written.notes)
    assert ids_in_llama_cpp(written.path, f" {TEXT}") == ids_of(source, TEXT, add_special_tokens=True)


def test_without_a_chat_template_metaspace_keeps_its_space(source):
    written = exported(save_pieces(source, "first"))
    assert agrees(source, written.path, TEXT)
    assert not written.notes


@pytest.mark.parametrize("name", ["Phi-3-mine", "mine"])
def test_phi3s_chat_gets_its_ids_under_any_name(source, name):
    source = folders.save_phi3(source.rename(source.with_name(name)))
    assert agrees_in_a_chat(source, exported(source).path)


def test_a_chat_that_needs_its_spaces_keeps_them_under_phi3s_name(source):
    source = source.rename(source.with_name("Phi-3-mine"))
    roles = special("<|user|>", "<|assistant|>", "<|system|>", "<|end|>", rstrip=True)
    added = [*roles, *special("<|endoftext|>", "<|im_start|>", "<|im_end|>")]
    save_pieces(source, "prepend", added, chat_template=folders.CHATML)
    assert agrees_in_a_chat(source, exported(source).path)


def test_flags_that_no_chat_meets_are_no_obstacle(source):
    """As in Phi-4, whose template has no white space beside its tokens."""
    added = special("<|im_start|>", "<|im_sep|>", "<|im_end|>", lstrip=True, rstrip=True)
    template = folders.EACH_MESSAGE % "<|im_start|>{{ m.role }}<|im_sep|>{{ m.content }}<|im_end|>"
    written = exported(save_bytes(source, "dbrx", added, chat_template=template))
    assert agrees_in_a_chat(source, written.path)
    assert not written.notes


GENERATION = "{% generation %}{{ messages[0].content }} <x>\n{% endgeneration %}there"
FOR_TOOLS = [{"name": "default", "template": "{{ messages }}"}, {"name": "tool_use", "template": "<x> {{ tools[0] }}"}]


@pytest.mark.parametrize(
    ("flag", "template"),
    [
        ("rstrip", folders.EACH_MESSAGE % "<x>\n{{ m.content }}"),
        ("lstrip", folders.EACH_MESSAGE % "{{ m.content }} <x>"),
        ("single_word", folders.EACH_MESSAGE % "<x>{{ m.role }}"),
        ("rstrip", GENERATION),
        ("rstrip", FOR_TOOLS),
        ("rstrip", "{{ unknown_function() }}<x>"),
    ],
)
def test_a_flag_that_changes_a_chat_is_refused(source, flag, template):
    save_bytes(source, added=special("<x>", **{flag: True}), chat_template=template)
    check_refused(source, f"{flag} on <x>: in a chat")


def test_a_chat_that_needs_a_space_only_at_its_start_is_refused(source):
    check_refused(save_pieces(source, "first", chat_template=folders.ZEPHYR), "prepend_scheme=first.*in a chat")


def test_a_token_that_the_normalizer_hides_in_a_chat_is_refused(source):
    save_pieces(source, "prepend", [AddedToken("<x>", normalized=True)], chat_template="Hello<x>")
    check_refused(source, "normalized on <x>")


def test_a_chat_with_a_token_that_has_no_embedding_is_refused(source):
    save_bytes(source, added=special("</s>", *(f"<{n}>" for n in range(200))), chat_template="Hello<199>")
    check_refused(source, "<199>, for which the model has no embedding")


def test_an_added_word_that_llama_cpp_would_find_inside_others_is_refused(source):
    check_refused(save_bytes(source, added=[AddedToken("ject", single_word=True)]), "single_word on ject")


def test_a_word_that_only_ignore_merges_finds_is_refused(source):
    save_bytes(source, "qwen2")
    described = json.loads((source / "tokenizer.json").read_text())
    described["model"]["vocab"] |= {"</s>": len(described["model"]["vocab"]), "Ġzebra": 500}
    edit_json(source / "tokenizer.json", model=described["model"] | {"ignore_merges": True})
    check_refused(source, "ignore_merges: in ' zebra'")


@pytest.mark.parametrize(
    ("splitting", "changes", "cause"),
    [
        ("other", {}, "pre-tokenizer that splits text in no way"),
        ("gpt-2", {"normalizer": {"type": "Lowercase"}}, "Lowercase.*The quick"),
        ("qwen2", {"normalizer": {"type": "NFKC"}}, "NFKC"),
        ("qwen2", {"normalizer": {"type": "NFD"}}, "NFD"),
        ("qwen2", {"pre_tokenizer": {"type": "Whitespace"}}, "neither a ByteLevel pre_tokenizer nor byte_fallback"),
    ],
)
def test_other_ids_for_plain_sentences_are_refused(source, splitting, changes, cause):
    edit_json(save_bytes(source, splitting) / "tokenizer.json", **changes)
    check_refused(source, cause)


def test_composed_text_gets_its_ids_under_nfc(source):
    edit_json(save_bytes(source, "qwen2") / "tokenizer.json", normalizer={"type": "NFC"})
    assert agrees(source, exported(source).path, TEXT)


@pytest.mark.parametrize(
    "ends",
    [
        ["<|done|>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>"],
        ["</s>", "<|im_end|>", "<|done|>", "<|endoftext|>", "<|over|>"],
    ],
)
def test_llama_cpp_stops_at_every_end_token(source, ends):
    save_bytes(source, eos_token=ends[0], ends=ends)
    # transformers' generate() goes by generation_config.json, so this ordinary token ends nothing.
    edit_json(source / "config.json", eos_token_id=2)
    assert stops_at(exported(source).path) == set(ends)


def test_every_end_token_that_we_leave_to_its_name_is_known_to_llama_cpp(source):
    ends = ["<|done|>", *sorted(_ENDS_BY_NAME - {"<|end|>", "</s>"})]
    assert stops_at(exported(save_bytes(source, eos_token="<|done|>", ends=ends)).path) == set(ends)


def test_too_many_unknown_end_tokens_are_refused(source):
    check_refused(save_bytes(source, ends=["</s>", "<a>", "<b>", "<c>"]), "eos_token_id has 3: <a>, <b>, <c>")


def test_fim_tokens_load_without_a_warning(source):
    save_bytes(source, "qwen2", ordinary("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"))
    log = load_log(exported(source).path)
    assert "FIM PRE token" in log
    assert "was not control-type" not in log

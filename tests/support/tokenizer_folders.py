"""Small tokenizers of the kinds that real models have, with all the side files of a release."""

import functools
import io
import json
from pydoc_data.topics import topics

import gguf
import sentencepiece
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from tests.support import LLAMA_CPP
from tests.support.language_models import edit_json
from tests.support.llama_cpp import PROMPT

AWKWARD = "Hello,  world! I'M 12345 don't\n\n\tx = f(3.14); naïve 日本語 🙂 CamelCase a/b\r\n  end "
LIST = "Steps:\n  1. one\n  2. two,   3 4\n"
EACH_MESSAGE = "{%% for m in messages %%}%s{%% endfor %%}"
CHATML = EACH_MESSAGE % "{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
PHI3 = EACH_MESSAGE % "{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}"
GEMMA = "{{ bos_token }}" + EACH_MESSAGE % "{{ '<start_of_turn>' + m.role + '\n' + m.content + '<end_of_turn>\n' }}"
ZEPHYR = EACH_MESSAGE % "{{ '<|' + m.role + '|>\n' + m.content + eos_token + '\n' }}"
MISTRAL = "{{ bos_token }}" + EACH_MESSAGE % (
    "{% if m.role == 'user' %}{{ ' [INST] ' + m.content + ' [/INST]' }}"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content + eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant roles are supported') }}{% endif %}"
)

_CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = _CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+%s|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}"
    r"\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*%s|%s| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
)
_BLOOM = " ?[^(\\s|.,!?…。\uff0c、।\u06d4،)]+"
_CJK = "[一-龥ࠀ-一가-\ud7ff]+"
#: By llama.cpp's name, the patterns in the tokenizer.json of a model that has it.
PATTERNS = {
    "llama-bpe": [_WORDS % r"\p{N}{1,3}"],
    "dbrx": [_WORDS % r"\p{N}{1,3}"],
    "qwen2": [_WORDS % r"\p{N}"],
    "tekken": [_CASED % ("", "", r"\p{N}")],
    "gpt-4o": [_CASED % (f"{_CONTRACTIONS}?", f"{_CONTRACTIONS}?", r"\p{N}{1,3}")],
    "seed-coder": [_CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+" + _SPACES],
    "minicpm5": [r"\p{N}{1,3}", _WORDS % r"\p{N}+"],
    "poro-chat": [_BLOOM],
    "viking": [_BLOOM, r"\p{N}"],
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"],
    "deepseek-llm": [
        "[\r\n]",
        r"\s?[A-Za-zµÀ-ÖØ-öø-ƺϷ-ҁ]+",  # The first of its many ranges.
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-。]+",
        r"\s+$",
        _CJK,
        r"\p{N}",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ\u30a0-ヿ]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    ],
    "other": [r"\w+"],
}


def special(*texts, **flags):
    return [AddedToken(text, special=True, normalized=False, **flags) for text in texts]


def ordinary(*texts, **flags):
    return [AddedToken(text, special=False, normalized=False, **flags) for text in texts]


def splitting(name):
    if name not in PATTERNS:
        digits = [pre_tokenizers.Digits(individual_digits=True)] if name == "smollm" else []
        return pre_tokenizers.Sequence([*digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in PATTERNS[name]]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def _byte_level(model, name):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = splitting(name)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def trained_bytes(name):
    """It is trained on the awkward texts, so that a wrong split would show."""
    tokenizer = _byte_level(tokenizers.models.BPE(ignore_merges=name in ("llama-bpe", "tekken", "gpt-4o")), name)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([AWKWARD, LIST, PROMPT], trainer)
    return tokenizer


def released_bytes(name):
    """A real model's, from the vocabularies that llama.cpp tests itself with."""
    fields = gguf.GGUFReader(LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf").fields
    tokens, kinds, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges"))
    ids = {token: number for number, token in enumerate(tokens) if kinds[number] == gguf.TokenType.NORMAL}
    tokenizer = _byte_level(tokenizers.models.BPE(ids, [tuple(merge.split(" ")) for merge in merges]), name)
    for token, kind in zip(tokens, kinds, strict=True):
        if kind != gguf.TokenType.NORMAL and not token.startswith("[PAD"):
            tokenizer.add_tokens(special(token) if kind == gguf.TokenType.CONTROL else [token])
    return tokenizer


@functools.cache
def sentencepiece_model(*symbols, **options):
    """The bytes of a tokenizer.model, trained as Llama's was. Runs of spaces come early, and score lowest."""
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 450}
    settings |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "minloglevel": 2}
    settings["user_defined_symbols"] = list(symbols)
    lines = iter(topics["types"].splitlines()[:300])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(file := io.BytesIO()), num_threads=1, **settings | options
    )
    proto = sentencepiece_model_pb2.ModelProto.FromString(file.getvalue())
    for piece in proto.pieces:
        if piece.type == piece.NORMAL and not piece.piece.strip("▁"):
            piece.score = -1e9
    return proto.SerializeToString()


def from_pieces(model, spacing):
    """The tokenizer.json for a tokenizer.model. `spacing` is "prepend", "none", or a prepend_scheme of Metaspace."""
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    cuts = [(token[:place], token[place:]) for token in ids for place in range(len(token) - 1, 0, -1)]
    merges = [cut for cut in cuts if cut[0] in ids and cut[1] in ids]
    merges.sort(key=lambda cut: (-pieces.get_score(ids["".join(cut)]), -len(cut[0])))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    escape = normalizers.Replace(" ", "▁")
    if spacing == "prepend":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), escape])
    elif spacing == "none":
        tokenizer.normalizer = escape
        tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spacing, split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_tokens(special("<unk>", "<s>", "</s>"))
    return tokenizer


def save_tokenizer(folder, tokenizer, added=(), *, before=None, after=None, ends=(), pieces=None, **settings):
    """`settings` go to tokenizer_config.json. `ends` are generation_config.json's, and `pieces` is tokenizer.model."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | settings
    names = {key: text for key, text in settings.items() if key.endswith("_token") and isinstance(text, str)}
    tokenizer.add_tokens(list(added))
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens(special(*(text for text in (*names.values(), *ends) if text not in present)))
    ids = tokenizer.get_vocab()
    around = [(token, ids[token]) for token in (before, after) if token]
    single = [part for part in (before, "$A", after) if part]
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=around)
    tokenizer.save(str(folder / "tokenizer.json"))
    if pieces:
        (folder / "tokenizer.model").write_bytes(pieces)

    decoder = {token.pop("id"): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    first_new = tokenizer.get_vocab_size(with_added_tokens=False)
    files = {
        "tokenizer_config": {"add_bos_token": bool(before), "added_tokens_decoder": decoder, **settings},
        "special_tokens_map": {key: {"content": text} for key, text in names.items()},
        "added_tokens": {token["content"]: number for number, token in decoder.items() if number >= first_new},
        "generation_config": {"eos_token_id": [ids[token] for token in ends or [names["eos_token"]]]},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    eos = ids[names["eos_token"]]
    edit_json(folder / "config.json", bos_token_id=ids.get(names.get("bos_token"), eos), eos_token_id=eos)
    return folder


def save_pieces(folder, spacing, added=(), **settings):
    """As Llama 2's release has it."""
    pieces = sentencepiece_model()
    usual = {"before": "<s>", "bos_token": "<s>", "unk_token": "<unk>", "pieces": pieces}
    return save_tokenizer(folder, from_pieces(pieces, spacing), added, **usual | settings)


def save_phi3(folder, **settings):
    roles = special("<|assistant|>", "<|system|>", "<|end|>", "<|user|>", "<|tool|>", rstrip=True)
    added = [*ordinary("</s>", rstrip=True), *special("<|endoftext|>"), *roles]
    usual = {"before": None, "eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>", "chat_template": PHI3}
    return save_pieces(folder, "prepend", added, ends=["<|endoftext|>", "<|assistant|>", "<|end|>"], **usual | settings)


def save_gemma(folder):
    """Line ends and runs of spaces are tokens of their own."""
    own = ("<mask>", "<unused0>", "<table>", "\n", "\n\n", *("▁" * count for count in range(2, 9)))
    pieces = sentencepiece_model(*own, add_dummy_prefix=False)
    added = [*ordinary(*own), *special("<start_of_turn>", "<end_of_turn>")]
    settings = {"before": "<s>", "bos_token": "<s>", "unk_token": "<unk>", "ends": ["</s>", "<end_of_turn>"]}
    return save_tokenizer(folder, from_pieces(pieces, "none"), added, pieces=pieces, chat_template=GEMMA, **settings)


def chat_of(folder, question="The object is called when?"):
    """As transformers renders it."""
    turns = [("user", question), ("assistant", "When an attribute\n    is assigned."), ("user", "And the class?")]
    messages = [{"role": role, "content": content} for role, content in turns]
    return transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)


def ids_of(folder, text, *, add_special_tokens=False):
    """By tokenizer.json."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

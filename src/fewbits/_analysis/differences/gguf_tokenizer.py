"""A GGUF's tokenizer, as llama.cpp resolves its keys."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import Tokenizer
from tokenizers.models import BPE

from fewbits._analysis.differences.tokenization import Encoder, Tokenization
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.header import read_header
from fewbits._checkpoints.files.gguf.long_arrays import array_in
from fewbits._targets.gguf.pre_tokenizers import known_pre_tokenizers
from fewbits._targets.gguf.tokenizer import is_named_like_phi3
from fewbits._targets.gguf.tokenizer_imitation import llama_cpp_encoder
from fewbits._targets.gguf.tokenizer_special import end_of_generation
from fewbits._targets.gguf.tokenizer_vocabulary import Vocabulary

_PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
#: llama.cpp's other names for the same splitting.
_SAME_SPLITTING = {
    "gpt-2": "phi-2 mpt olmo jais trillion exaone4 mellum gigachat a.x-4.0 modern-bert roberta-bpe granite-docling "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano glm4 glm5",
    "dbrx": "smaug-bpe chatglm-bpe",
    "qwen2": "deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2",
    "gpt-4o": "llama4 kanana2 talkie minimax-m2",
    "deepseek-v3": "hunyuan-dense joyai-llm hy_v4",
    "poro-chat": "bloom gpt3-finnish",
}
#: The ids that llama.cpp takes where a file states none, by the kind of tokenizer.
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "bert": {"bos": 101}, "t5": {"eos": 1}}
#: With these, only the ids of a text can change.
_SPLITTING_KEYS = ("model", "pre", "scores", "add_space_prefix", "remove_extra_whitespaces", "precompiled_charsmap")
_CUT_OUT = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN


class GgufTokenizer(NamedTuple):
    tokenization: Tokenization
    #: With no `splitting` and no `scores` if fewbits cannot imitate it.
    vocabulary: Vocabulary
    #: The keys that decide how it splits a text.
    splitting_keys: dict[str, Any]
    #: The ids that its keys make end tokens, and all those at which llama.cpp stops.
    ends: set[int]
    stops: set[int]

    def encoder(self) -> Encoder | None:
        if self.vocabulary.splitting is None:
            return None if self.vocabulary.scores is None else llama_cpp_encoder(self.vocabulary, None)
        ids = {token: number for number, token in enumerate(self.vocabulary.tokens)}
        pairs = (merge.partition(" ")[::2] for merge in self.tokenization.merges or ())
        merges = [(left, right) for left, right in pairs if all(token in ids for token in (left, right, left + right))]
        return llama_cpp_encoder(self.vocabulary, Tokenizer(BPE(ids, merges)))


def has_vocabulary(checkpoint: Checkpoint) -> bool:
    metadata = checkpoint.gguf or {}
    return f"{_PREFIX}tokens" in metadata and metadata.get(f"{_PREFIX}model") not in (None, "none", "no_vocab")


def templates_in(checkpoint: Checkpoint) -> dict[str, str]:
    templates = {}
    for key, text in (checkpoint.gguf or {}).items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            templates[key.removeprefix(_TEMPLATE).lstrip(".") or "default"] = str(text)
    return templates


def read_gguf_tokenizer(checkpoint: Checkpoint) -> GgufTokenizer:
    metadata, entries, _ = read_header(checkpoint.files[0], checkpoint.label)
    keys = {}
    for key, value in metadata.items():
        if key.startswith(_PREFIX):
            long = value is None and (array_in(entries[key]) or entries[key])
            keys[key.removeprefix(_PREFIX)] = long or value
    tokens = _list_of(str, keys, "tokens", checkpoint.label)
    kinds = _list_of(int, keys, "token_type", checkpoint.label) or [TokenType.NORMAL] * len(tokens)
    scores = _list_of(int | float, keys, "scores", checkpoint.label) or [0.0] * len(tokens)
    if min(len(kinds), len(scores)) < len(tokens):
        raise ValueError(f"{checkpoint.label} is damaged: it has more tokens than types or scores for them")
    model = str(keys.get("model"))
    adds_bos = keys.get("add_bos_token", _adds_bos(model, keys.get("pre")))
    keys = _with_defaults(keys, model)

    # llama.cpp cuts out the end tokens that it knows by name, whatever their type.
    ids = {token: number for number, token in enumerate(tokens)}
    by_name = end_of_generation(ids)
    kinds = [TokenType.CONTROL if number in by_name else kind for number, kind in enumerate(kinds[: len(tokens)])]
    named = dict(_DEFAULT_IDS.get(model, {}))
    named |= {kind: keys[f"{kind}_token_id"] for kind in ("bos", "eos", "eot", "eom") if f"{kind}_token_id" in keys}
    named = {kind: number for kind, number in named.items() if type(number) is int and number < len(tokens)}
    ends = {number for kind, number in named.items() if kind == "eos" or (kind != "bos" and number not in by_name)}

    tokenization = Tokenization(
        tokens={number: token for number, token in enumerate(tokens) if token != f"[PAD{number}]"},
        special=frozenset(number for number, kind in enumerate(kinds) if kind in _CUT_OUT),
        before=[named["bos"]] if adds_bos and "bos" in named else [],
        after=[named["eos"]] if keys.get("add_eos_token", model == "t5") and "eos" in named else [],
        named=named,
        merges=None if model == "llama" else _list_of(str, keys, "merges", checkpoint.label),
    )
    splittings = {each.name: each for each in known_pre_tokenizers()} if model == "gpt2" else {}
    vocabulary = Vocabulary(
        tokens,
        kinds,
        splitting=splittings.get(keys["pre"]),
        scores=scores if model == "llama" else None,
        prefixes_space=keys["add_space_prefix"],
        strips_like_phi3=is_named_like_phi3(str(metadata.get("general.name"))),
    )
    splitting_keys = {_PREFIX + key: keys.get(key) for key in _SPLITTING_KEYS}
    splitting_keys["general.name"] = vocabulary.strips_like_phi3
    return GgufTokenizer(tokenization, vocabulary, splitting_keys, ends, end_of_generation(ids, ends) | ends)


def _list_of(kind: Any, keys: Mapping[str, Any], key: str, label: str) -> list[Any]:
    values = keys.get(key, [])
    if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
        raise ValueError(f"{label} is damaged: its {_PREFIX}{key} has the wrong type")
    return values


def _adds_bos(model: str, pre: Any) -> bool:
    like_llama3 = pre in ("llama-bpe", *_SAME_SPLITTING["llama-bpe"].split()) and pre not in ("glm4", "glm5")
    return model in ("llama", "bert", "gemma4") or like_llama3 or pre in ("tekken", "chameleon")


def _with_defaults(keys: dict[str, Any], model: str) -> dict[str, Any]:
    pre = str(keys.get("pre") or "default")
    pre = next((name for name, others in _SAME_SPLITTING.items() if pre in others.split()), pre)
    resolved = {
        "pre": pre if model == "gpt2" else "default",
        "add_space_prefix": model != "gpt2" and bool(keys.get("add_space_prefix", model == "llama")),
        "remove_extra_whitespaces": bool(keys.get("remove_extra_whitespaces")),
    }
    return keys | resolved

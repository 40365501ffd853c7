"""Comparing the tokenizers of two folders, of any kind that transformers or tokenizers loads."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from fewbits._analysis.differences.difference import Difference, contrast
from fewbits._analysis.differences.tokenization import (
    Encoder,
    Tokenization,
    differs,
    splitting_difference,
    vocabulary_as_texts,
)
from fewbits._file_names import is_loader_file
from fewbits._targets.gguf.pre_tokenizers import PROBE
from fewbits._targets.gguf.tokenizer_files import optional_json

_OTHER_LOADER_FILE = re.compile(r"(generation_|audio_tokenizer_|\w*processor_)?config\.json|chat_template\.\w+")
_TEXTS = (PROBE, "The cat", " The cat", "  'The Cat' sat.  ", "\ufb01 \u2460 \uff21 \u00a0x\u200b y")
_MOST_SPECIAL_TOKENS = 2000


class FolderTokenizer(NamedTuple):
    tokenization: Tokenization
    #: As transformers builds it, or as its tokenizer.json says where that cannot be done.
    encode: Encoder
    decode: Any
    #: By tokenizer.json alone, as runtimes without transformers read it.
    encode_as_written: Encoder


def is_tokenizer_file(name: str) -> bool:
    return is_loader_file(name) and not _OTHER_LOADER_FILE.fullmatch(name)


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    return {
        path.name: path.read_bytes() for path in folder.iterdir() if is_tokenizer_file(path.name) and path.is_file()
    }


def read_tokenizer(folder: Path) -> FolderTokenizer | None:
    """Return None if neither library can load it."""
    written = built = None
    # Both raise errors of every kind.
    with suppress(Exception):
        written = _from_tokenizer_json(folder)
    with suppress(Exception):
        built = _from_transformers(folder)
    if built is None or written is None:
        return built or written
    return built._replace(encode_as_written=written.encode)


def behaviour_differences(reference: FolderTokenizer, actual: FolderTokenizer) -> Iterator[Difference]:
    """For two tokenizers with one vocabulary."""
    tokens = reference.tokenization.tokens
    special = [tokens[number] for number in sorted(reference.tokenization.special)[:_MOST_SPECIAL_TOKENS]]
    texts = [*_TEXTS, *(f"{token}The {token} cat{token}\nsat" for token in special)]
    texts += vocabulary_as_texts(reference.tokenization)
    compare = partial(splitting_difference, texts=texts, tokens=tokens)

    difference = compare(reference.encode, actual.encode)
    # transformers rebuilds some tokenizers its own way, and saves that. Any other change to the file is a change.
    if difference is None and compare(reference.encode, actual.encode_as_written):
        difference = compare(reference.encode_as_written, actual.encode_as_written)
    if difference is not None:
        yield difference
        return
    for ids in map(reference.encode, _TEXTS):
        if reference.decode(ids) != actual.decode(ids):
            yield differs(f"it decodes ids differently: {contrast(reference.decode(ids), actual.decode(ids))}")
            return


def _from_transformers(folder: Path) -> FolderTokenizer:
    import transformers

    from fewbits._architectures import meta_model

    with meta_model.quietly():
        loaded: Any = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    named = {kind: number for kind in ("bos", "eos") if (number := getattr(loaded, f"{kind}_token_id")) is not None}
    if hasattr(loaded, "backend_tokenizer"):
        return _of_backend(loaded.backend_tokenizer, named)

    encode = partial(loaded.encode, add_special_tokens=False, verbose=False)
    tokens = {number: token for token, number in loaded.get_vocab().items()}
    before, after = _around(loaded.encode("a"), encode("a"))
    tokenization = Tokenization(tokens, frozenset(loaded.added_tokens_decoder), before, after, named, None)
    return FolderTokenizer(tokenization, encode, loaded.decode, encode)


def _from_tokenizer_json(folder: Path) -> FolderTokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    settings = optional_json(folder / "special_tokens_map.json") | optional_json(folder / "tokenizer_config.json")
    named = {}
    for kind in ("bos", "eos"):
        token = settings.get(f"{kind}_token") or ""
        number = tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)
        if number is not None:
            named[kind] = number
    return _of_backend(tokenizer, named)


def _of_backend(tokenizer: Tokenizer, named: dict[str, int]) -> FolderTokenizer:
    # Calibration leaves these behind in many quantized models, and transformers sets them on each call.
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    model = json.loads(tokenizer.to_str())["model"]
    merges = None
    if model["type"] == "BPE":
        tokenizer.model.dropout = None
        merges = None if model["byte_fallback"] else [" ".join(pair) for pair in model["merges"]]
    tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    before, after = _around(tokenizer.encode("a").ids, encode("a"))
    tokenization = Tokenization(tokens, frozenset(tokenizer.get_added_tokens_decoder()), before, after, named, merges)
    return FolderTokenizer(tokenization, encode, tokenizer.decode, encode)


def _around(framed: list[int], plain: list[int]) -> tuple[list[int], list[int]]:
    start = next((n for n in range(len(framed)) if framed[n : n + len(plain)] == plain), 0)
    return framed[:start], framed[start + len(plain) :]

"""A folder's tokenizer, from the file that defines it: tokenizer.json, else SentencePiece's tokenizer.model.

transformers is asked only for other forms. It rebuilds a tokenizer from its class's idea of one, and so drops steps
that the model was trained with, such as SmolLM2's splitting of digits.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.model_files import has_tokenizer
from fewbits._files import LARGEST_JSON, read_json_object
from fewbits._targets.copying import loader_folder
from fewbits._targets.gguf.tokenizer_pieces import Piece, SentencePiece, read_sentencepiece
from fewbits._words import cause_of

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_NAMED_TOKENS = ("bos", "eos", "unk", "sep", "pad", "mask")


class ModelTokenizer(NamedTuple):
    #: Every token's id, and the added tokens with their flags.
    ids: dict[str, int]
    added: dict[str, AddedToken]
    #: Those added tokens that tokenizer_config.json or added_tokens.json lists.
    listed: frozenset[str]
    #: The tokens that the side files name, by kind: "bos", "eos" and so on.
    names: dict[str, str]
    #: It puts no token around the text.
    encode: Callable[[str], list[int]]
    #: What the tokenizer puts around a text.
    before: list[int]
    after: list[int]
    #: Its normalizer and pre-tokenizer, for messages.
    steps: str
    #: From tokenizer.json. A tokenizer.model has no merges.
    merges: list[list[str]]
    #: From tokenizer.model, if that has the same vocabulary.
    pieces: list[Piece]
    #: The tokenizer itself, if its tokens stand for bytes as GPT-2's do.
    byte_level: Tokenizer | None


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def load_tokenizer(source: Checkpoint) -> ModelTokenizer:
    folder = source.folder
    if folder is None:
        raise _missing(source)
    settings = _settings(folder)
    sentencepiece = read_sentencepiece(folder / "tokenizer.model")
    if (folder / "tokenizer.json").is_file():
        tokenizer = _read_tokenizer_json(folder / "tokenizer.json", source.label)
    elif sentencepiece is not None:
        return _from_sentencepiece(sentencepiece, folder, settings)
    else:
        tokenizer = _built_by_transformers(source)
    return _from_tokenizers(tokenizer, folder, settings, sentencepiece.pieces if sentencepiece else [])


def _settings(folder: Path) -> dict[str, Any]:
    settings = optional_json(folder / "tokenizer_config.json")
    older = optional_json(folder / "special_tokens_map.json")
    # transformers prefers the older file only in a folder from before added_tokens_decoder.
    return older | settings if "added_tokens_decoder" in settings else settings | older


def _text_of(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _names(settings: Mapping[str, Any]) -> dict[str, str]:
    return {kind: _text_of(settings[f"{kind}_token"]) for kind in _NAMED_TOKENS if settings.get(f"{kind}_token")}


def _special_tokens(settings: Mapping[str, Any]) -> list[str]:
    others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(others, dict):
        others = others.values()
    return [*_names(settings).values(), *map(_text_of, others)]


def _listed_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    """The added tokens of the side files, in the order of their ids."""
    listed = {}
    if decoder := settings.get("added_tokens_decoder"):
        for number, token in decoder.items():
            flags = {flag: token[flag] for flag in _FLAGS if flag in token}
            listed[int(number)] = AddedToken(token["content"], **flags)
    else:
        special = _special_tokens(settings)
        for text, number in optional_json(folder / "added_tokens.json").items():
            listed[int(number)] = AddedToken(text, special=text in special)
    return dict(sorted(listed.items()))


def _read_tokenizer_json(path: Path, label: str) -> Tokenizer:
    if path.stat().st_size <= LARGEST_JSON:
        with suppress(Exception):  # It raises nothing narrower.
            return Tokenizer.from_file(str(path))
    # This is slower, but it takes other encodings, and says better what is wrong with a file.
    described = json.dumps(read_json_object(path))
    try:
        return Tokenizer.from_str(described)
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(f"the tokenizer.json of {label} is damaged: {cause_of(error)}") from None


def _added_tokens(tokenizer: Tokenizer) -> dict[str, AddedToken]:
    return {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}


def _from_tokenizers(
    tokenizer: Tokenizer, folder: Path, settings: Mapping[str, Any], pieces: list[Piece]
) -> ModelTokenizer:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    described = json.loads(tokenizer.to_str())
    model = described["model"]
    _check_is_plain_bpe(model)
    tokenizer.model.dropout = None

    listed = list(_listed_tokens(folder, settings).values())
    # added_tokens.json has no flags, so it must not replace those of tokenizer.json.
    kept = {} if settings.get("added_tokens_decoder") else _added_tokens(tokenizer)
    tokenizer.add_tokens([token for token in listed if token.content not in kept])
    added = _added_tokens(tokenizer)
    tokenizer.add_special_tokens([text for text in _special_tokens(settings) if text not in added])
    added = _added_tokens(tokenizer)

    steps = _steps_of(described)
    is_byte_level = any(step["type"] == "ByteLevel" for step in steps)
    if not is_byte_level and not model["byte_fallback"]:
        raise ValueError(
            "llama.cpp needs a tokenizer that spells any text in bytes, and tokenizer.json has neither a ByteLevel "
            "pre_tokenizer nor byte_fallback. Use --target compressed-tensors."
        )
    if not _is_vocabulary_of(pieces, model["vocab"], added):
        pieces = []
    before, after = _tokens_around(tokenizer)
    return ModelTokenizer(
        ids=tokenizer.get_vocab(),
        added=added,
        listed=frozenset(token.content for token in listed),
        names=_names(settings),
        encode=lambda text: tokenizer.encode(text, add_special_tokens=False).ids,
        before=before,
        after=after,
        steps=f"normalizer and pre_tokenizer ({' + '.join(map(_step_in_words, steps)) or 'none'})",
        merges=model["merges"],
        pieces=pieces,
        byte_level=tokenizer if is_byte_level else None,
    )


def _check_is_plain_bpe(model: Mapping[str, Any]) -> None:
    settings = [f"type={model['type']}"] if model["type"] != "BPE" else []
    settings += [
        f"{key}={model[key]!r}" for key in ("continuing_subword_prefix", "end_of_word_suffix") if model.get(key)
    ]
    if settings:
        raise ValueError(
            f"fewbits writes plain BPE tokenizers to GGUF, and the model in tokenizer.json has {settings[0]}. "
            "Use --target compressed-tensors."
        )


def _is_vocabulary_of(pieces: list[Piece], ids: Mapping[str, int], added: Mapping[str, AddedToken]) -> bool:
    """Whether a tokenizer.model has the tokens of tokenizer.json. One may be left over from before an extension."""
    ordinary = ((token, number) for token, number in ids.items() if token not in added)
    return all(number < len(pieces) and pieces[number].text == token for token, number in ordinary)


def _tokens_around(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    probe = tokenizer.encode("a")
    own = [place for place, is_added in enumerate(probe.special_tokens_mask) if not is_added] or [0]
    return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]


def _steps_of(described: Mapping[str, Any]) -> list[Any]:
    stages = [stage for stage in (described["normalizer"], described["pre_tokenizer"]) if stage]
    return [step for stage in stages for step in stage.get("normalizers", stage.get("pretokenizers", [stage]))]


def _step_in_words(step: Mapping[str, Any]) -> str:
    settings = [f"{key}={step[key]}" for key in ("prepend_scheme", "split", "add_prefix_space") if step.get(key)]
    return " ".join([step["type"], *settings])


def _from_sentencepiece(model: SentencePiece, folder: Path, settings: Mapping[str, Any]) -> ModelTokenizer:
    model.check_is_plain_bpe()
    listed = _listed_tokens(folder, settings)
    tokens = {number: piece.text for number, piece in enumerate(model.pieces)}
    tokens |= {number: token.content for number, token in listed.items()}
    ids = {token: number for number, token in tokens.items()}
    names = model.names | _names(settings)
    added = {text: AddedToken(text, special=True) for text in (*names.values(), *_special_tokens(settings))}
    added |= {token.content: token for token in listed.values()}
    for text in added:
        if text not in ids:
            ids[text] = max(ids.values()) + 1

    adds_bos = "bos" in names and settings.get("add_bos_token", True)
    adds_eos = "eos" in names and settings.get("add_eos_token", False)
    steps = model.steps
    if settings.get("legacy") is False:
        steps += " with legacy=false in tokenizer_config.json"
    return ModelTokenizer(
        ids=ids,
        added=added,
        listed=frozenset(token.content for token in listed.values()),
        names=names,
        encode=model.encoder(ids, added, settings),
        before=[ids[names["bos"]]] if adds_bos else [],
        after=[ids[names["eos"]]] if adds_eos else [],
        steps=steps,
        merges=[],
        pieces=model.pieces,
        byte_level=None,
    )


def _built_by_transformers(source: Checkpoint) -> Tokenizer:
    """From vocab.json and merges.txt, tekken.json and the like."""
    if not has_tokenizer(source):
        raise _missing(source)
    try:
        import transformers

        from fewbits._architectures import meta_model

        with loader_folder(source) as clean, meta_model.quietly():
            config = meta_model.parsed_config(source.config)
            loaded = transformers.AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    except Exception as error:  # transformers raises errors of every kind for files that it cannot use.
        raise _missing(source, f" ({cause_of(error)})") from None
    # With no vocabulary to go by, transformers makes a tokenizer of nothing but special tokens.
    if tokenizer.get_vocab_size(with_added_tokens=False) <= len(loaded.all_special_tokens):
        raise _missing(source)
    return tokenizer


def _missing(source: Checkpoint, cause: str = "") -> FileNotFoundError:
    return FileNotFoundError(
        f"gguf needs the model's tokenizer.json, which {source.label} lacks. SentencePiece's tokenizer.model will do, "
        f"and with the [torch] extra any other form that transformers loads{cause}."
    )

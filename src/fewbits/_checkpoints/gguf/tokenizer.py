"""A model's tokenizer as GGUF's keys. One that llama.cpp would not follow on plain sentences is refused."""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Tokenizer

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.gguf.pre_tokenizers import known_like
from fewbits._checkpoints.gguf.tokenizer_check import (
    SPACE,
    Encoder,
    LlamaCpp,
    by_merges,
    by_scores,
    sentence_that_differs,
    steps_of,
    warnings_for,
)
from fewbits._checkpoints.gguf.tokenizer_files import load_tokenizer, optional_json
from fewbits._words import first_few

_CUT_OUT = gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED, gguf.TokenType.UNKNOWN
#: If a model's name has "phi3" or "phi-3", llama.cpp strips the spaces after all special tokens but these.
_UNSTRIPPED_IN_PHI3 = {"<unk>", "<s>", "<|endoftext|>"}


def describe_tokenizer(
    writer: gguf.GGUFWriter, source: Checkpoint, size: int
) -> tuple[Callable[[str], str], list[str]]:
    """Returns a function that makes a name for the model safe for its tokenizer, and notes."""
    if (folder := source.folder) is None:
        raise FileNotFoundError(f"gguf needs the model's tokenizer.json, which {source.label} lacks")
    settings = optional_json(folder / "special_tokens_map.json") | optional_json(folder / "tokenizer_config.json")
    try:
        tokenizer, names = load_tokenizer(source, folder, settings)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        ids, is_like_phi3, notes = _describe_vocabulary(writer, tokenizer, size)
        text_config = source.config.get("text_config") or {}
        configs = optional_json(folder / "generation_config.json"), source.config, text_config
        _describe_special_tokens(writer, tokenizer, names, configs, ids)
        _describe_chat_template(writer, folder, settings)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"the tokenizer files of {source.label} are damaged, or of an unknown kind: {error!r}"
        ) from None
    return partial(_safe_name, is_like_phi3), notes


def _describe_vocabulary(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int
) -> tuple[dict[str, int], bool, list[str]]:
    described = json.loads(tokenizer.to_str())
    model, added = described["model"], {token["id"]: token for token in described["added_tokens"]}
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise ValueError(f"fewbits writes plain BPE tokenizers to GGUF, and this is a {model['type']} of another kind")
    if max(model["vocab"].values(), default=size) >= size:
        raise ValueError(f"the tokenizer's ids do not fit the model's {size} embeddings")
    ids: dict[str, int] = model["vocab"] | {token["content"]: n for n, token in added.items() if n < size}
    tokens, kinds = [f"[PAD{number}]" for number in range(size)], [gguf.TokenType.UNUSED] * size
    for token, number in ids.items():
        tokens[number], kinds[number] = token, _kind(token, added.get(number), model)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    special = {token: number for token, number in ids.items() if kinds[number] in _CUT_OUT}
    stripping = frozenset(token for token, number in special.items() if added.get(number, {}).get("rstrip"))
    is_like_phi3 = {
        "</s>",
        *_UNSTRIPPED_IN_PHI3,
    } <= special.keys() and stripping == special.keys() - _UNSTRIPPED_IN_PHI3
    llama_with = partial(LlamaCpp, special, stripping if is_like_phi3 else frozenset())
    if model["byte_fallback"]:
        llama = llama_with(_describe_scores(writer, tokenizer, model["merges"], tokens, ids))
    else:
        llama = llama_with(_describe_merges(writer, tokenizer, described))
    if difference := sentence_that_differs(tokenizer, llama):
        raise _unknown(described, difference)
    notes = warnings_for(tokenizer, described, llama)
    if beyond := [token["content"] for number, token in added.items() if number >= size]:
        notes.append(f"The model has no embedding for {first_few(beyond, 2)}, so the GGUF has no such token.")
    return ids, is_like_phi3, notes


def _kind(token: str, added: dict[str, Any] | None, model: dict[str, Any]) -> gguf.TokenType:
    if model["byte_fallback"] and token == model["unk_token"]:
        return gguf.TokenType.UNKNOWN
    if model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token):
        return gguf.TokenType.BYTE
    # Gemma adds runs of spaces. llama.cpp would print an added token as it is spelled, so those are left to the merges.
    if added is None or (model["byte_fallback"] and not token.strip(SPACE)):
        return gguf.TokenType.NORMAL
    return gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED


def _describe_scores(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, merges: list[list[str]], tokens: list[str], ids: dict[str, int]
) -> Encoder:
    # llama.cpp joins the pair whose result scores highest, which is what the order of the merges records.
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(token, len(merges))) for token in tokens]
    prefixes_space = "".join(tokenizer.encode("a", add_special_tokens=False).tokens).startswith(SPACE)
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    writer.add_add_space_prefix(prefixes_space)
    writer.add_token_scores(scores)
    return by_scores(ids, scores, prefixes_space)


def _describe_merges(writer: gguf.GGUFWriter, tokenizer: Tokenizer, described: dict[str, Any]) -> Encoder:
    if (splitting := known_like(tokenizer.pre_tokenizer, described["model"]["ignore_merges"])) is None:
        raise _unknown(described, "it splits text in no way that fewbits knows llama.cpp to have a name for")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting.name)
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    return by_merges(tokenizer, splitting)


def _describe_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: Tokenizer, names: dict[str, Any], configs: Any, ids: dict[str, int]
) -> None:
    known = set(ids.values())

    def ids_of(kind: str) -> list[int]:
        """The tokenizer's own first."""
        token: Any = names.get(f"{kind}_token")
        found = [ids.get(token["content"] if isinstance(token, dict) else token)]
        for listed in (config.get(f"{kind}_token_id") for config in configs):
            found += listed if isinstance(listed, list) else [listed]
        return [number for number in dict.fromkeys(found) if number in known]

    probe, ends = tokenizer.encode("a"), ids_of("eos")
    own = [place for place, is_added in enumerate(probe.special_tokens_mask) if not is_added] or [0]
    before, after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
    if len(before) > 1 or after not in ([], ends[:1]):
        raise ValueError(
            f"llama.cpp can add one token before a text and an end token after it; this tokenizer makes {probe.tokens}"
        )
    if not 1 <= len(ends) <= 3:
        raise ValueError(f"gguf holds one to three end tokens, and this model names {len(ends)}")
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, number in zip(adders, ends, strict=False):
        add(number)
    # Left out, the first token would be llama.cpp's default, which is some ordinary token here.
    writer.add_bos_token_id((before or ids_of("bos") or ends)[0])
    for add, kind in ((writer.add_unk_token_id, "unk"), (writer.add_pad_token_id, "pad")):
        for number in ids_of(kind)[:1]:
            add(number)
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))


def _describe_chat_template(writer: gguf.GGUFWriter, folder: Path, settings: dict[str, Any]) -> None:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    listed = [{"name": name, "template": path.read_text(encoding="utf-8-sig")} for name, path in files.items()]
    if (
        template := listed
        or settings.get("chat_template")
        or optional_json(folder / "chat_template.json").get("chat_template")
    ):
        writer.add_chat_template(template)


def _safe_name(is_like_phi3: bool, name: str) -> str:
    """llama.cpp changes its tokenizing by the model's name, and fails to load if Phi-3's tokens are then missing."""
    if is_like_phi3:
        return name if re.search("phi-?3", name, re.IGNORECASE) else f"{name} (Phi-3)"
    return re.sub("(phi)-?(3)", r"\1 \2", name, flags=re.IGNORECASE)


def _unknown(described: dict[str, Any], cause: str) -> ValueError:
    kinds = " + ".join(step["type"] for step in steps_of(described)) or "none"
    return ValueError(
        f"llama.cpp would not follow this tokenizer's normalizer and pre-tokenizer ({kinds}): {cause}. "
        "Use --target compressed-tensors."
    )

"""tokenizer.json as GGUF metadata. llama.cpp knows pre-tokenizers only by name, so an unknown one is refused."""

import re
from pathlib import Path
from typing import Any

import gguf

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._files import read_json_object

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
#: By how text is split, and whether a word that is in the vocabulary skips the merges.
_PRE_TOKENIZERS = {
    (("gpt-2", "bytes"), False): "gpt-2",
    (("digits", "gpt-2", "bytes"), False): "smollm",
    ((_WORDS % "{1,3}", "bytes"), True): "llama-bpe",
    ((_WORDS % "{1,3}", "bytes"), False): "dbrx",
    ((_WORDS % "", "bytes"), False): "qwen2",
    ((_TEKKEN, "bytes"), True): "tekken",
}
_SPACE = "\u2581"
_SPACE_PREFIX = {"type": "Prepend", "prepend": _SPACE}
_SPACE_REPLACEMENT = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}


def describe_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint, size: int) -> None:
    folder = checkpoint.folder
    if folder is None or not (folder / "tokenizer.json").is_file():
        raise FileNotFoundError(f"gguf needs the model's tokenizer.json, which {checkpoint.label} lacks")
    tokenizer, settings = read_json_object(folder / "tokenizer.json"), _optional(folder / "tokenizer_config.json")
    settings = _optional(folder / "special_tokens_map.json") | settings
    try:
        ids = _describe_vocabulary(writer, tokenizer, size)
        configs = _optional(folder / "generation_config.json"), checkpoint.config
        _describe_special_tokens(writer, tokenizer, settings, configs, ids)
        _describe_chat_template(writer, folder, settings)
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"the tokenizer files of {checkpoint.label} are damaged, or of an unknown kind: {error!r}"
        ) from None


def _describe_vocabulary(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], size: int) -> dict[str, int]:
    model, added = tokenizer["model"], {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    if model.get("type", "BPE") != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ValueError(f"gguf's Llama takes plain BPE tokenizers, and this is a {model.get('type')} of another kind")
    ids: dict[str, int] = model["vocab"] | {token["content"]: number for number, token in added.items()}
    if not 0 <= min(ids.values(), default=-1) <= max(ids.values(), default=0) < size:
        raise ValueError(f"the tokenizer's ids do not fit the model's {size} embeddings")
    tokens, kinds = [f"[PAD{number}]" for number in range(size)], [gguf.TokenType.UNUSED] * size
    is_sentencepiece = bool(model.get("byte_fallback"))
    for token, number in ids.items():
        tokens[number], kinds[number] = token, gguf.TokenType.NORMAL
        if token == model.get("unk_token") and is_sentencepiece:
            kinds[number] = gguf.TokenType.UNKNOWN
        elif is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", token):
            kinds[number] = gguf.TokenType.BYTE
        elif number in added:
            kinds[number] = gguf.TokenType.CONTROL if added[number].get("special") else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)

    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    normalizers, splitters = (
        _steps(tokenizer, "normalizer", "normalizers"),
        _steps(tokenizer, "pre_tokenizer", "pretokenizers"),
    )
    if is_sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(_prefixes_a_space(normalizers, splitters))
        # llama.cpp joins the pair whose result scores highest, which is what the order of the merges records.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        return ids
    name = _PRE_TOKENIZERS.get((sum(map(_splitting, splitters), ()), bool(model.get("ignore_merges"))))
    if name is None or normalizers not in ([], [{"type": "NFC"}] * (name == "qwen2")):
        raise _unknown(normalizers + splitters)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    return ids


def _splitting(step: dict[str, Any]) -> tuple[str, ...]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ("gpt-2", "bytes") if step.get("use_regex", True) else ("bytes",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
    return ("unknown",)


def _prefixes_a_space(normalizers: list[Any], splitters: list[Any]) -> bool:
    if not splitters and normalizers in ([_SPACE_PREFIX, _SPACE_REPLACEMENT], [_SPACE_REPLACEMENT]):
        return len(normalizers) == 2
    match normalizers, splitters:
        case [], [{"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme, "split": False}]:
            return bool(scheme != "never")
    raise _unknown(normalizers + splitters)


def _describe_special_tokens(
    writer: gguf.GGUFWriter, tokenizer: dict[str, Any], settings: dict[str, Any], configs: Any, ids: dict[str, int]
) -> None:
    known = set(ids.values())

    def ids_of(kind: str) -> list[int]:
        """The tokenizer's own first."""
        token: Any = settings.get(f"{kind}_token")
        found = [ids.get(token["content"] if isinstance(token, dict) else token)]
        for listed in (config.get(f"{kind}_token_id") for config in configs):
            found += listed if isinstance(listed, list) else [listed]
        return [number for number in dict.fromkeys(found) if number in known]

    begins, ends = ids_of("bos")[:1], ids_of("eos")
    adds_begin, adds_end = bool(settings.get("add_bos_token")), bool(settings.get("add_eos_token"))
    for step in _steps(tokenizer, "post_processor", "processors"):
        if step["type"] == "TemplateProcessing":
            pieces: list[Any] = [
                ids[piece["SpecialToken"]["id"]] if "SpecialToken" in piece else None for piece in step["single"]
            ]
            if None not in pieces:
                raise _unknown([step])
            before, after = pieces[: pieces.index(None)], pieces[pieces.index(None) + 1 :]
            if len(before) > 1 or after not in ([], ends[:1]):
                raise _unknown([step])
            begins, adds_begin, adds_end = before or begins, bool(before), bool(after)
        elif step["type"] != "ByteLevel":
            raise _unknown([step])
    if not 1 <= len(ends) <= 3:
        raise ValueError(f"gguf holds one to three end tokens, and this model names {len(ends)}")
    adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, number in zip(adders, ends, strict=False):
        add(number)
    # Left out, the first token would be llama.cpp's default, which is some ordinary token here.
    writer.add_bos_token_id((begins or ends)[0])
    for add, kind in ((writer.add_unk_token_id, "unk"), (writer.add_pad_token_id, "pad")):
        for number in ids_of(kind)[:1]:
            add(number)
    writer.add_add_bos_token(adds_begin and bool(begins))
    writer.add_add_eos_token(adds_end)


def _describe_chat_template(writer: gguf.GGUFWriter, folder: Path, settings: dict[str, Any]) -> None:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    listed = [{"name": name, "template": path.read_text(encoding="utf-8-sig")} for name, path in files.items()]
    if (
        template := listed
        or settings.get("chat_template")
        or _optional(folder / "chat_template.json").get("chat_template")
    ):
        writer.add_chat_template(template)


def _steps(tokenizer: dict[str, Any], stage: str, plural: str) -> list[Any]:
    step = tokenizer.get(stage)
    return [] if step is None else list(step[plural]) if step["type"] == "Sequence" else [step]


def _optional(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _unknown(steps: list[Any]) -> ValueError:
    kinds = " + ".join(str(step.get("type")) for step in steps) or "none"
    return ValueError(
        f"this tokenizer's normalizer, pre-tokenizer or template ({kinds}) is not one that fewbits knows llama.cpp to "
        "match, so the model would get other tokens. Use --target compressed-tensors."
    )

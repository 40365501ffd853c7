"""The ids of a model's first token, end tokens and other special tokens, as GGUF's keys."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import gguf

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._targets.gguf.tokenizer_files import ModelTokenizer, optional_json

#: llama.cpp stops generating at these, whatever the keys say.
_ENDS_BY_NAME = frozenset(
    """
    </s> <eos> <EOT> _<EOT> [EOT] [EOS] [e~[ <end_of_turn> <end_of_utterance> <turn|> <|tool_response> <|endoftext|>
    <|end_of_text|> <|eot_id|> <|eom_id|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|>
    <\uff5cend\u2581of\u2581sentence\uff5c>
    """.split()  # noqa: SIM905
)
#: With either pair, as in gpt-oss, <|end|> only closes a message.
_HARMONY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def end_of_generation(ids: Mapping[str, int], stated: Iterable[int] = ()) -> set[int]:
    """Find the ids at which llama.cpp stops, given those of the keys for eos, eot and eom."""
    ends = {ids[token] for token in _ENDS_BY_NAME if token in ids} | set(stated)
    if "<|end|>" in ids and any(pair <= ids.keys() for pair in _HARMONY_ENDS):
        ends.remove(ids["<|end|>"])
    return ends


def special_ids(source: Checkpoint, tokenizer: ModelTokenizer, size: int) -> dict[str, int]:
    """Find them by kind: "bos", "eos", "eot" and so on. `size` is the number of embeddings."""
    tokens = {number: token for token, number in tokenizer.ids.items() if number < size}
    configs = [source.config, source.config.get("text_config") or {}]

    def candidates(kind: str, configs: Iterable[Mapping[str, Any]]) -> list[int]:
        """The tokenizer's own, and those of the first configuration that states any."""
        values = (config.get(f"{kind}_token_id") for config in configs)
        stated = next((value for value in values if value is not None), None)
        own = tokenizer.ids.get(tokenizer.names.get(kind, ""))
        numbers = [own, *stated] if isinstance(stated, list) else [own, stated]
        return [number for number in numbers if type(number) is int and number in tokens]

    around = [*tokenizer.before, *tokenizer.after]
    if len(tokenizer.before) > 1 or len(tokenizer.after) > 1 or not set(around) <= tokens.keys():
        raise ValueError(
            "llama.cpp can add one token of the model's before a text and one after it, and the tokenizer's "
            f"post_processor adds the ids {tokenizer.before} and {tokenizer.after}. Use --target compressed-tensors."
        )
    generation = optional_json(Path(source.folder or "", "generation_config.json"))
    # llama.cpp can only append the token that it knows as eos.
    ends = list(dict.fromkeys(tokenizer.after + candidates("eos", [generation, *configs])))
    found = _end_ids(ends, tokens, tokenizer)
    # Left out, the first token would be llama.cpp's default, which is some ordinary token here.
    found["bos"] = (tokenizer.before or candidates("bos", [*configs, generation]) or ends)[0]
    for kind in ("unk", "sep", "pad", "mask"):
        if numbers := candidates(kind, configs):
            found[kind] = numbers[0]
    return found


def _end_ids(ends: list[int], tokens: Mapping[int, str], tokenizer: ModelTokenizer) -> dict[str, int]:
    if not ends:
        raise ValueError(
            "llama.cpp needs an end token, and neither the tokenizer's eos_token nor config.json's eos_token_id names "
            "a token of this model. Set one of them."
        )
    known = end_of_generation(tokenizer.ids)
    others = [number for number in ends[1:] if number not in known]
    if len(others) > 2:
        raise ValueError(
            f"besides {tokens[ends[0]]}, gguf holds two end tokens that llama.cpp does not know by name, and "
            f"eos_token_id has {len(others)}: {', '.join(tokens[number] for number in others)}. Remove some from "
            "generation_config.json, and give them to llama.cpp as stop strings."
        )
    # The tokenizer's own end token may have made way for the one that it appends. The converter then states it as eot.
    own = tokenizer.ids.get(tokenizer.names.get("eos", ""))
    if own in ends[1:] and own not in others:
        others.append(own)
    return dict(zip(("eos", "eot", "eom"), [ends[0], *others], strict=False))


def describe_special_tokens(writer: gguf.GGUFWriter, ids: Mapping[str, int], tokenizer: ModelTokenizer) -> None:
    for kind, number in ids.items():
        getattr(writer, f"add_{kind}_token_id")(number)
    writer.add_add_bos_token(bool(tokenizer.before))
    writer.add_add_eos_token(bool(tokenizer.after))

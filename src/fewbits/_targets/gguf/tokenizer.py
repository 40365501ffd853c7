"""A model's tokenizer as GGUF's keys. One that would give plain text or a chat other ids in llama.cpp is refused."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import gguf

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._targets.gguf.tokenizer_chats import chat_templates, sample_chats
from fewbits._targets.gguf.tokenizer_check import Chat, difference
from fewbits._targets.gguf.tokenizer_files import ModelTokenizer, load_tokenizer
from fewbits._targets.gguf.tokenizer_special import describe_special_tokens, special_ids
from fewbits._targets.gguf.tokenizer_vocabulary import Vocabulary, prefixes_space, vocabularies
from fewbits._words import first_few

_PHI3 = re.compile("(phi)-?(3)", re.IGNORECASE)


def describe_tokenizer(
    writer: gguf.GGUFWriter, source: Checkpoint, size: int
) -> tuple[Callable[[str], str], list[str]]:
    """Return a function that makes a name for the model safe for its tokenizer, and notes."""
    try:
        tokenizer = load_tokenizer(source)
        templates = chat_templates(Path(source.folder or ""))
        special = special_ids(source, tokenizer, size)
        vocabulary = _vocabulary_for(tokenizer, size, _chats(tokenizer, templates, special))
    except (KeyError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"the tokenizer files of {source.label} are damaged, or of an unknown kind: {error!r}"
        ) from None
    vocabulary.describe(writer, tokenizer.merges)
    describe_special_tokens(writer, special, tokenizer)
    if templates:
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    # gguf lists the names in a set's order, which changes from run to run.
    if names := writer.kv_data[0].get(gguf.Keys.Tokenizer.CHAT_TEMPLATES):
        names.value.sort()

    notes = []
    if prefixes_space(tokenizer) and not vocabulary.prefixes_space:
        notes.append(
            "For a chat to get the model's ids, llama.cpp is told to add no space before a text. "
            "Start a prompt that is not a chat with a space."
        )
    if beyond := sorted(token for token in tokenizer.added if tokenizer.ids[token] >= size):
        notes.append(f"The model has no embedding for {first_few(beyond, 2)}, so the GGUF has no such token.")
    return partial(name_for_tokenizer, vocabulary.strips_like_phi3), notes


def _chats(tokenizer: ModelTokenizer, templates: Mapping[str, str], special: Mapping[str, int]) -> list[Chat]:
    tokens = {number: token for token, number in tokenizer.ids.items()}
    in_file = {kind: tokens[special[kind]] for kind in ("bos", "eos")}
    own = sample_chats(templates, in_file | tokenizer.names, tokenizer.added)
    in_llama_cpp = sample_chats(templates, tokenizer.names | in_file, tokenizer.added)
    return [Chat(*pair) for pair in zip(own, in_llama_cpp, strict=False)]


def _vocabulary_for(tokenizer: ModelTokenizer, size: int, chats: list[Chat]) -> Vocabulary:
    causes = []
    for vocabulary in vocabularies(tokenizer, size, has_chat=bool(chats)):
        cause = difference(tokenizer, vocabulary, chats)
        if cause is None:
            return vocabulary
        causes.append(cause)
    raise ValueError(f"llama.cpp cannot follow the tokenizer's {causes[0]}. Use --target compressed-tensors.")


def is_named_like_phi3(name: str) -> bool:
    return _PHI3.search(name) is not None


def name_for_tokenizer(strips_like_phi3: bool, name: str) -> str:
    """llama.cpp changes its tokenizing by the model's name, and fails to load if Phi-3's tokens are then missing."""
    if strips_like_phi3:
        return name if is_named_like_phi3(name) else f"{name} (Phi-3)"
    return _PHI3.sub(r"\1 \2", name)

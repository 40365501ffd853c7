"""A GGUF's vocabulary, inside llama.cpp's process. No weight is read."""

import ctypes
from collections.abc import Mapping
from contextlib import ExitStack
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

from fewbits._engines.llama_cpp.gguf_file import GgufFile

if TYPE_CHECKING:
    from fewbits._engines.llama_cpp.model import Model

#: Frees the vocabulary that was loaded last.
_loaded = ExitStack()


class Vocabulary(NamedTuple):
    size: int
    #: Without the unused tokens that pad it.
    used_size: int
    #: The text of each special token that was asked for, and that the vocabulary has.
    special_texts: dict[str, str]


def describe_vocabulary(file: GgufFile, special_ids: Mapping[str, int]) -> Vocabulary:
    from fewbits._engines.llama_cpp.model import llama_cpp

    model = _vocabulary_of(file)
    size = model.vocabulary_size

    def is_used(token: int) -> bool:
        return not llama_cpp.llama_vocab_get_attr(model.vocabulary, token) & llama_cpp.LLAMA_TOKEN_ATTR_UNUSED

    last_used = next(filter(is_used, reversed(range(size))), size - 1)
    texts = {
        kind: llama_cpp.llama_vocab_get_text(model.vocabulary, token).decode(errors="replace")
        for kind, token in special_ids.items()
        if 0 <= token < size
    }
    return Vocabulary(size, last_used + 1, texts)


def tokenize(file: GgufFile, text: str, add_special: bool) -> list[int]:
    from fewbits._engines.llama_cpp.model import llama_cpp

    vocabulary = _vocabulary_of(file).vocabulary
    content = text.encode()
    room = len(content)
    while True:
        tokens = (ctypes.c_int32 * room)()
        count = llama_cpp.llama_tokenize(vocabulary, content, len(content), tokens, room, add_special, True)
        if count >= 0:
            return tokens[:count]
        # That is the room which it needs.
        room = -count


def _vocabulary_of(file: GgufFile) -> "Model":
    status = file.path.stat()
    return _load(file, status.st_size, status.st_mtime_ns)


@lru_cache(maxsize=1)
def _load(file: GgufFile, size: int, modified: int) -> "Model":
    """Sampling calls many times, and a large vocabulary takes a good part of a second to load."""
    from fewbits._engines.llama_cpp.model import loaded_model

    _load.cache_clear()
    _loaded.close()
    return _loaded.enter_context(loaded_model(file.path, file.label, vocab_only=True))

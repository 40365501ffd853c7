"""A GGUF's tokenizer, as sampling needs it: llama.cpp finds the tokens, and the file's template writes out chats."""

from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.process import in_llama_cpp
from fewbits._engines.llama_cpp.vocabulary import describe_vocabulary, tokenize

if TYPE_CHECKING:
    import jinja2

#: A template's name for each special token, and the key of its id. The spelling of "seperator" is GGUF's.
_SPECIAL_TOKENS = {
    "bos_token": "tokenizer.ggml.bos_token_id",
    "eos_token": "tokenizer.ggml.eos_token_id",
    "unk_token": "tokenizer.ggml.unknown_token_id",
    "sep_token": "tokenizer.ggml.seperator_token_id",
    "pad_token": "tokenizer.ggml.padding_token_id",
    "mask_token": "tokenizer.ggml.mask_token_id",
}
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class GgufTokenizer:
    def __init__(self, file: GgufFile, metadata: Mapping[str, Any]) -> None:
        self._file = file
        ids = {kind: metadata[key] for kind, key in _SPECIAL_TOKENS.items() if isinstance(metadata.get(key), int)}
        self.vocabulary = in_llama_cpp(file.label, partial(describe_vocabulary, file, ids))
        self.size = self.vocabulary.used_size
        self.eos: int | None = ids["eos_token"] if "eos_token" in self.vocabulary.special_texts else None
        self._template_text = metadata.get("tokenizer.chat_template")
        self.has_chat_template = bool(self._template_text)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        return in_llama_cpp(self._file.label, partial(tokenize, self._file, text, add_special))

    def render(self, messages: list[dict[str, Any]]) -> str:
        return self._template.render(
            messages=[_as_templates_expect(message) for message in messages],
            tools=None,
            documents=None,
            add_generation_prompt=False,
            **self.vocabulary.special_texts,
        )

    @cached_property
    def _template(self) -> "jinja2.Template":
        # Jinja is slow to import, and plain text needs none.
        from fewbits._checkpoints.chat_template import compiled_template

        return compiled_template(str(self._template_text), datetime.now())


def _as_templates_expect(message: dict[str, Any]) -> dict[str, Any]:
    """As transformers does, leave out what is None, and give reasoning under the two names that templates read."""
    filled = {key: value for key, value in message.items() if value is not None}
    for field in _REASONING_FIELDS:
        if field in filled:
            return {"thinking": filled[field], **filled, "reasoning_content": filled[field]}
    return filled

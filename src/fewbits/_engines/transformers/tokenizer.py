"""A tokenizer of transformers', as sampling needs it."""

from typing import Any


class FolderTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.size = len(tokenizer)
        self.eos: int | None = tokenizer.eos_token_id
        self.has_chat_template = bool(tokenizer.chat_template)

    def encode(self, text: str, *, add_special: bool = False) -> list[int]:
        ids: list[int] = self._tokenizer(text, add_special_tokens=add_special, verbose=False).input_ids
        return ids

    def render(self, messages: list[dict[str, Any]]) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False))

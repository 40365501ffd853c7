"""A model's chat templates, and sample chats in them."""

from collections.abc import Collection, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from fewbits._checkpoints.chat_template import compiled_template
from fewbits._targets.gguf.tokenizer_files import optional_json

_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
_QUESTION = {"role": "user", "content": "Hello! What is the weather in Paris?"}
_ANSWER = {"role": "assistant", "content": "It is mild:\n\n1. 18 degrees\n2. No rain"}
_THANKS = {"role": "user", "content": "Thanks, that's all."}
_CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "Get the weather", "parameters": _CITY}}
_CALL = {"type": "function", "id": "call12345", "function": {"name": "weather", "arguments": {"city": "Paris"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "weather", "tool_call_id": "call12345", "content": "18 degrees"}
_QUESTION_IN_PARTS = {"role": "user", "content": [{"type": "text", "text": _QUESTION["content"]}]}
#: A template may reject some of these, such as one with a system message.
_CHATS: tuple[dict[str, Any], ...] = (
    {"messages": [_QUESTION, _ANSWER, _THANKS], "add_generation_prompt": True},
    {"messages": [_SYSTEM, _QUESTION], "add_generation_prompt": True},
    {"messages": [_QUESTION, _ANSWER], "add_generation_prompt": False},
    {"messages": [_QUESTION, _CALLING, _RESULT], "tools": [_TOOL], "add_generation_prompt": True},
    {"messages": [_QUESTION_IN_PARTS], "add_generation_prompt": True},
)


def chat_templates(folder: Path) -> dict[str, str]:
    """Read them by name, the usual one as "default". As in transformers, files outrank tokenizer_config.json."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    for file in ("tokenizer_config.json", "chat_template.json"):
        stated = optional_json(folder / file).get("chat_template")
        if not stated:
            continue
        if isinstance(stated, list):
            stated = {each["name"]: each["template"] for each in stated}
        templates = stated if isinstance(stated, dict) else {"default": stated}
        if not all(isinstance(text, str) for text in (*templates, *templates.values())):
            raise ValueError(f"the tokenizer's chat_template in {file} is not text")
        return templates
    return {}


def sample_chats(templates: Mapping[str, str], names: Mapping[str, str], added: Collection[str]) -> list[str]:
    """Render each template. `names` has the tokens that it knows as `bos_token` and so on, by kind."""
    tokens = {f"{kind}_token": text for kind, text in names.items()}
    chats = []
    for template in templates.values():
        rendered = _rendered(template, tokens)
        if not rendered:
            # Nothing is then known of what surrounds its tokens.
            rendered = [f"{token}\nHello {token} there" for token in added if token in template and token.strip()]
        chats += rendered
    return chats


def _rendered(template: str, tokens: Mapping[str, str]) -> list[str]:
    try:
        compiled = compiled_template(template, datetime(2025, 1, 1))
    except (jinja2.TemplateError, RecursionError):
        return []
    chats = []
    for chat in _CHATS:
        try:
            chats.append(compiled.render({"tools": None, "documents": None, **tokens, **chat}))
        except Exception:  # A template can fail in any way that an expression can.
            continue
    return chats

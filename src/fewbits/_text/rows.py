"""Finding the document or the chat in a row, for each of the usual layouts of a data set."""

import json
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fewbits._text.pieces import Chat, Piece, pieces_of
from fewbits._words import first_few, printable

#: A row that has one of these has a known layout.
LEADING_FIELDS = frozenset({"messages", "text", "conversations", "conversation", "instruction", "completion"})
#: All the fields that those layouts read.
FIELDS = LEADING_FIELDS | {"system", "input", "context", "output", "response", "prompt"}
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
}
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")

Row = Mapping[str, Any]


def pieces_in(rows: Iterable[tuple[str, Any]]) -> Iterator[Piece | Chat]:
    """Each row comes after the words that say where it is."""
    text_field = None
    for number, (where, row) in enumerate(rows):
        if number == 0 and isinstance(row, Mapping):
            text_field = _only_text_field(row)
        try:
            content = _content_of(row, text_field, where)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {error}") from None
        if isinstance(content, Chat):
            yield content
        else:
            yield from pieces_of(content)


def field_named(name: object) -> str:
    """A spreadsheet's headings often have capitals and spaces."""
    return str(name).strip().lower()


def _only_text_field(row: Row) -> str | None:
    """In a row of no known layout, return the one field that is not a number."""
    if LEADING_FIELDS.intersection(map(field_named, row)):
        return None
    others = [name for name, value in row.items() if not _is_number(value)]
    return others[0] if len(others) == 1 and isinstance(row[others[0]], str | None) else None


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or (isinstance(value, str) and _NUMBER.fullmatch(value) is not None)


def _content_of(row: Any, text_field: str | None, where: str) -> str | Chat:
    if row is None or isinstance(row, str):
        return row or ""
    if isinstance(row, list) and row and all(isinstance(each, Mapping) for each in row):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise ValueError("it is not an object with a `text` or `messages` field, nor a string")
    if text_field is not None and text_field in row:
        return _string(row, text_field)
    fields = {field_named(name): value for name, value in row.items()}
    if LEADING_FIELDS.isdisjoint(fields):
        names = printable(first_few([str(name) for name in row], 20)) or "none"
        raise ValueError(f"it is not clear which field holds the text. Name that one `text`. Its fields are: {names}")
    return _known_layout(fields, where)


def _known_layout(row: Row, where: str) -> str | Chat:
    # Beside `messages`, a `text` is usually the same chat in some other model's template.
    if row.get("messages"):
        return Chat(_messages(row, "messages"), where)
    if text := _string(row, "text"):
        return text
    for name in ("conversations", "conversation"):
        if row.get(name):
            return Chat(_with_system(row, _messages(row, name)), where)
    if row.get("instruction"):
        return _alpaca(row, where)
    if isinstance(row.get("completion"), list):
        return Chat(_messages(row, "prompt") + _messages(row, "completion"), where)
    return _string(row, "prompt") + _string(row, "completion")


def _alpaca(row: Row, where: str) -> Chat:
    parts = [_string(row, name) for name in ("instruction", "input", "context")]
    messages = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if answer := _string(row, "output") or _string(row, "response") or _string(row, "completion"):
        messages.append({"role": "assistant", "content": answer})
    return Chat(_with_system(row, messages), where, may_be_plain=True)


def _with_system(row: Row, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    system = _string(row, "system")
    if not system or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system}, *messages]


def _string(row: Row, name: str) -> str:
    value = row.get(name)
    if not isinstance(value, str | None):
        raise ValueError(f"`{printable(str(name))}` must be a string, not {type(value).__name__}")
    return value or ""


def _messages(row: Row, name: str) -> list[dict[str, Any]]:
    messages = row.get(name)
    if isinstance(messages, str):  # A table's cell holds them as JSON.
        try:
            messages = json.loads(messages)
        except ValueError:
            messages = None
    if not isinstance(messages, list) or not messages or not all(map(_is_message, messages)):
        raise ValueError(f"`{name}` must be a list of objects, each with `role` and `content`, or `from` and `value`")
    return [_message(each) for each in messages]


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping):
        return False
    if message.get("role") is None:
        return isinstance(message.get("from"), str) and "value" in message
    return "content" in message or "tool_calls" in message


def _message(message: Row) -> dict[str, Any]:
    if message.get("role") is None:
        speaker = message["from"].lower()
        message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message["value"]}
    # A table gives every message every key, with nulls, and templates test whether a key is there.
    result = {key: _sorted(message[key]) for key in sorted(message) if message[key] is not None}
    if "content" in message:
        result["content"] = _text_of(message["content"])
    return result


def _text_of(content: Any) -> str | None:
    """Of content in parts, pictures and sound are left out: only the language model is run."""
    if isinstance(content, str | None):
        return content
    parts = content if isinstance(content, list) else [content]
    if not all(isinstance(part, str | Mapping) for part in parts):
        raise ValueError("a message's `content` must be a string or a list of parts")
    return "".join(part if isinstance(part, str) else _string(part, "text") for part in parts)


def _sorted(value: Any) -> Any:
    """Put keys in one order, since templates print a tool call's arguments as JSON."""
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(each) for each in value] if isinstance(value, list) else value

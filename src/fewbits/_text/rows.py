"""Finding the document or the chat in a row, for each of the usual layouts of a data set."""

import json
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fewbits._text.pieces import Chat, Piece, pieces_of
from fewbits._words import first_few, printable

#: A row that has one of these is a question and its answer.
PAIR_FIELDS = frozenset({"instruction", "completion"})
#: A row that has one of these has a known layout.
LEADING_FIELDS = PAIR_FIELDS | {"messages", "text", "conversations", "conversation"}
#: Each of these is a part of the question, in this order.
_QUESTION_FIELDS = ("instruction", "input", "context", "question", "prompt")
#: The first of these that is filled is the answer.
_ANSWER_FIELDS = ("output", "response", "completion", "answer")
#: All the fields that those layouts read.
FIELDS = LEADING_FIELDS | {"system", *_QUESTION_FIELDS, *_ANSWER_FIELDS}
#: A field of up to this many characters may be an id, a category or an address.
_LONGEST_LABEL = 200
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
    has_begun = False
    for where, row in rows:
        if not has_begun and isinstance(row, Mapping):
            text_field = _only_text_field(row)
        try:
            content = _content_of(row, text_field, where)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {error}") from None
        has_begun |= bool(content)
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
    names = _fields_with_text(row)
    return names[0] if len(names) == 1 and isinstance(row[names[0]], str) else None


def _fields_with_text(row: Row) -> list[str]:
    return [name for name, value in row.items() if not _is_blank(value) and not _is_number(value)]


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | None) and not value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or (isinstance(value, str) and _NUMBER.fullmatch(value) is not None)


def _content_of(row: Any, text_field: str | None, where: str) -> str | Chat:
    if row is None or isinstance(row, str):
        return row or ""
    if isinstance(row, list) and row and all(isinstance(each, Mapping) for each in row):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise ValueError("it is not an object with a `text` or `messages` field, nor a string")
    fields = {field_named(name): value for name, value in row.items()}
    if not LEADING_FIELDS.isdisjoint(fields):
        return _known_layout(fields, where)
    # Every row is checked: a field that was a number in the first may be prose in a later one.
    names = _fields_with_text(row)
    if text_field is not None and text_field in row and names in ([], [text_field]):
        return _string(row, text_field)
    if not names and any(map(_is_blank, row.values())):
        return ""
    raise ValueError(
        f"it is not clear which field holds the text. Name that one `text`. Its fields are: {_listed(row)}"
    )


def _listed(names: Iterable[object]) -> str:
    return printable(first_few([str(name) for name in names], 20)) or "none"


def _known_layout(row: Row, where: str) -> str | Chat:
    # Beside `messages`, a `text` is usually the same chat in some other model's template.
    if row.get("messages"):
        return Chat(_with_system(row, _messages(row, "messages")), where)
    if text := _string(row, "text"):
        return text
    for name in ("conversations", "conversation"):
        if row.get(name):
            return Chat(_with_system(row, _messages(row, name)), where)
    if PAIR_FIELDS.isdisjoint(row):
        return ""
    if isinstance(row.get("completion"), list) and not row.get("instruction"):
        return Chat(_with_system(row, _messages(row, "prompt") + _messages(row, "completion")), where)
    return _pair(row, where)


def _pair(row: Row, where: str) -> str | Chat:
    question = _question(row)
    answer = next((_string(row, name) for name in _ANSWER_FIELDS if not _is_blank(row.get(name))), "")
    if unread := _unread_text(row, len(question) + len(answer)):
        raise ValueError(
            f"its text in {_listed(unread)} would be left out. Name the question `instruction` and the answer "
            f"`output`, or one field `text`. Its fields are: {_listed(row)}"
        )
    is_continuation = question == row.get("prompt") and not row.get("instruction") and not row.get("system")
    if is_continuation or not question:
        return question + answer
    messages = [{"role": "user", "content": question}]
    if answer:
        messages.append({"role": "assistant", "content": answer})
    return Chat(_with_system(row, messages), where, may_be_plain=True)


def _question(row: Row) -> str:
    parts = [_string(row, name) for name in _QUESTION_FIELDS if not _restates_instruction(row, name)]
    return "\n\n".join(filter(None, parts))


def _restates_instruction(row: Row, name: str) -> bool:
    """Many data sets also hold each instruction in some model's template."""
    instruction = _string(row, "instruction")
    return name == "prompt" and bool(instruction) and instruction in str(row.get(name))


def _unread_text(row: Row, characters_read: int) -> list[str]:
    """Return the fields that may be the missing half of a pair, or that outweigh both halves."""
    others = [name for name in _fields_with_text(row) if name not in FIELDS]
    if row.keys().isdisjoint(_QUESTION_FIELDS) or row.keys().isdisjoint(_ANSWER_FIELDS):
        return others
    longest = max(characters_read, _LONGEST_LABEL)
    return [name for name in (*others, *_ANSWER_FIELDS) if isinstance(row.get(name), str) and len(row[name]) > longest]


def _with_system(row: Row, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    system = _text_of(row.get("system"))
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
    return "".join(part if isinstance(part, str) else _text_of_part(part) for part in parts)


def _text_of_part(part: Row) -> str:
    filled = [name for name, value in part.items() if value is not None]
    if "text" in filled:
        return _string(part, "text")
    if "content" in filled and part.get("type") in (None, "text", "tool_result"):
        return _text_of(part["content"]) or ""
    if part.get("type") == "text" and _fields_with_text(part) != ["type"]:
        raise ValueError(f"a text part must have `text` or `content`. Its fields are: {_listed(filled)}")
    return ""


def _sorted(value: Any) -> Any:
    """Put keys in one order, since templates print a tool call's arguments as JSON."""
    if isinstance(value, Mapping):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(each) for each in value] if isinstance(value, list) else value

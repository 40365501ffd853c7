"""The rows of JSON Lines or of a JSON array, one at a time.

The JSON loader of `datasets` does not serve here. It holds an array whole, refuses rows whose fields differ from those
of the first few, and cannot say which line is malformed.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from fewbits._words import count_in_words

#: A row has to be parsed whole.
_LONGEST_ROW = 256_000_000
_CHUNK = 1 << 16
_NOT_SPACE = re.compile(r"\S")


def rows_of_lines(stream: TextIO, label: str) -> Iterator[tuple[str, Any]]:
    """Yield each row, after the words that say where it is."""
    for number, line in enumerate(iter(lambda: stream.readline(_LONGEST_ROW + 1), ""), 1):
        where = f"line {number} of {label}"
        if len(line) > _LONGEST_ROW:
            raise ValueError(f"{where} has over {count_in_words(_LONGEST_ROW)} characters. Split it.")
        if line.isspace():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}: {_fault(error, 0)}; each line must hold one whole object") from None
        yield where, row


def rows_of_array(stream: TextIO, label: str) -> Iterator[tuple[str, Any]]:
    """Yield each row, after the words that say where it is."""
    window = _Window(stream)
    window.skip("[")
    for number in itertools.count(1):
        where = f"row {number} of {label}"
        if window.skip("]"):
            break
        if number > 1 and not window.skip(","):
            raise ValueError(f"{where}: it is not valid JSON (a comma or the closing bracket is missing before it)")
        yield where, window.value(where)
    if window.has_more():
        raise ValueError(f"{label} goes on after its JSON array. Save one array, or one object a line.")


class _Window:
    """The part of a stream that is being parsed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._text = ""
        self._position = 0
        self._decoder = json.JSONDecoder()

    def has_more(self) -> bool:
        """Move on to the next character that is not a space, if there is one."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._position = len(self._text)
            if not self._read_on():
                return False
        self._position = found.start()
        return True

    def skip(self, mark: str) -> bool:
        is_next = self.has_more() and self._text[self._position] == mark
        if is_next:
            self._position += 1
        return is_next

    def value(self, where: str) -> Any:
        self.has_more()
        while True:
            start = self._position
            try:
                value, self._position = self._decoder.raw_decode(self._text, start)
                return value
            except (ValueError, RecursionError) as error:
                # The window may only have cut the row short.
                if len(self._text) > _LONGEST_ROW or not self._read_on():
                    raise ValueError(f"{where}: {_fault(error, start)}") from None

    def _read_on(self) -> bool:
        unread = self._text[self._position :]
        more = self._stream.read(max(_CHUNK, len(unread)))
        self._text = unread + more
        self._position = 0
        return bool(more)


def _fault(error: Exception, start: int) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos - start + 1})"
    return "its JSON is nested too deeply, or holds too long a number"

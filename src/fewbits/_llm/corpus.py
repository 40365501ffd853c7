"""Plain text, JSON Lines and Parquet as rows that can be read from any position. Nothing here needs torch."""

import bisect
import itertools
import json
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from fewbits._llm.text_file import CHUNK, LARGEST_HELD, TextFile
from fewbits._words import cause_of, first_few, printable, size_in_words

#: Text is tokenized about this many characters at a time.
PIECE = 1024
#: A line of JSON has to be parsed whole.
LONGEST_LINE = 256_000_000
#: The fields that can be used. Where a row has both, `text` is usually the chat in some other model's template.
_FIELDS = ("messages", "text")
#: Up to this many rows are measured. Among more, their differences in length average out.
_MOST_MEASURED = 20_000

Chat = list[dict[str, Any]]


class Row(NamedTuple):
    #: The positions that it covers.
    start: int
    stop: int
    content: str | Chat


class Corpus(Protocol):
    #: Positions run from 0 to this. They count characters, rows or bytes, whichever is quick to know.
    size: int
    #: Whether the rows are consecutive parts of one document.
    is_one_document: bool

    def row_at(self, position: int) -> Row: ...

    def where(self, position: int) -> str:
        """Name a row for an error message."""


class PlainText:
    is_one_document = True

    def __init__(self, file: TextFile) -> None:
        self._file, self.size = file, file.size

    def row_at(self, position: int) -> Row:
        start = position - position % PIECE
        return Row(start, min(start + PIECE, self.size), self._file.read(start, start + PIECE))

    def where(self, position: int) -> str:
        return f"byte {position} of {self._file.label}"


class JsonLines:
    """A file that is held is checked whole, and its positions count rows, so that its spacing changes nothing."""

    is_one_document = False

    def __init__(self, file: TextFile) -> None:
        if file.encoding != "utf-8":
            raise ValueError(f"{file.label} is too large to read as {file.encoding[:6].upper()}. Save it as UTF-8.")
        self._file, self._starts = file, array("q")
        position = file.first
        while position < (min(CHUNK, file.size) if file.held is None else file.size):
            line = self._line_from(position)
            if line.strip():
                self._parsed(line, position)
                self._starts.append(position)
            position += len(line)
        self.size = file.size if file.held is None else len(self._starts)

    def row_at(self, position: int) -> Row:
        start = self._line_start(position)
        line = self._line_from(start)
        content = self._parsed(line, start) if line.strip() else ""
        if self._file.held is None:
            return Row(start if start > self._file.first else 0, start + len(line), content)
        return Row(position, position + 1, content)

    def where(self, position: int) -> str:
        return self._line_named(self._line_start(position))

    def _line_start(self, position: int) -> int:
        if self._file.held is not None:
            return self._starts[position]
        with self._file.open() as file:
            for stop in range(position, self._file.first, -CHUNK):
                start = file.seek(max(stop - CHUNK, 0))
                if (found := file.read(stop - start).rfind(b"\n")) >= 0:
                    return start + found + 1
                self._check_length(position - start, position)
        return self._file.first

    def _line_from(self, start: int) -> bytes:
        with self._file.open() as file:
            file.seek(start)
            line = file.readline(LONGEST_LINE + 1)
        self._check_length(len(line), start)
        return line

    def _check_length(self, length: int, byte: int) -> None:
        if length > LONGEST_LINE:
            raise ValueError(
                f"{self._line_named(byte)} is longer than {size_in_words(LONGEST_LINE)}. "
                "Split it, or save it as plain text."
            )

    def _parsed(self, line: bytes, start: int) -> str | Chat:
        try:
            return _content_of(json.loads(line))
        except json.JSONDecodeError as error:
            fault = f"it is not valid JSON ({error.msg.removesuffix(' at')} at character {error.pos + 1})"
            fault += "; each line must hold one whole object"
        except (ValueError, RecursionError) as error:
            fault = cause_of(error)
        raise ValueError(f"{self._line_named(start)}: {fault}")

    def _line_named(self, byte: int) -> str:
        with self._file.open() as file:
            before = sum(file.read(min(CHUNK, byte - start)).count(b"\n") for start in range(0, byte, CHUNK))
        return f"line {before + 1} of {self._file.label}"


class Parquet:
    """A row group can only be decoded from its start, so rows are quickest to read in rising order."""

    is_one_document = False

    def __init__(self, path: Path, label: str) -> None:
        try:
            import pyarrow.parquet
        except ImportError:
            raise ImportError(f"reading {label} needs pyarrow: install fewbits with its [torch] extra") from None
        self._label = label
        path.open("rb").close()  # A missing file gets the usual error.
        with self._as_one_error():
            self._file = pyarrow.parquet.ParquetFile(path, buffer_size=CHUNK, pre_buffer=False)
        columns, metadata = self._file.schema_arrow.names, self._file.metadata
        self._columns = [name for name in _FIELDS if name in columns]
        if not self._columns:
            raise ValueError(f"{label}: {_no_field_among(columns, 'column')}")
        counts = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        self._group_starts = [0, *itertools.accumulate(counts)]
        self.size = self._group_starts[-1]
        #: The group being read, its remaining batches, and the current batch with the rows that it covers.
        self._group, self._batches, self._rows = -1, iter(list[Any]()), range(0)
        self._batch: Any = None
        if self.size:
            self.row_at(0)

    def row_at(self, position: int) -> Row:
        group = bisect.bisect_right(self._group_starts, position) - 1
        with self._as_one_error():
            if group != self._group or position < self._rows.start:
                start, metadata = self._group_starts[group], self._file.metadata.row_group(group)
                # About a megabyte, and never many rows: repeated ones are far larger decoded than stored.
                count = min(max((metadata.num_rows << 20) // max(metadata.total_byte_size, 1), 1), 64)
                self._batches = self._file.iter_batches(count, [group], self._columns, use_threads=False)
                self._group, self._rows = group, range(start, start)
            while position not in self._rows:
                self._batch = next(self._batches)
                self._rows = range(self._rows.stop, self._rows.stop + len(self._batch))
            [fields] = self._batch.slice(position - self._rows.start, 1).to_pylist()
        try:
            return Row(position, position + 1, _content_of(fields))
        except ValueError as error:
            raise ValueError(f"{self.where(position)}: {error}") from None

    def where(self, position: int) -> str:
        return f"row {position + 1} of {self._label}"

    @contextmanager
    def _as_one_error(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, NotImplementedError) as error:
            raise ValueError(f"{self._label} cannot be read as Parquet: {cause_of(error)}") from None


class _Measured:
    """Another corpus, with positions that count characters."""

    is_one_document = False

    def __init__(self, rows: Corpus, starts: list[int]) -> None:
        self._rows, self._starts, self.size = rows, starts, starts[-1]

    def row_at(self, position: int) -> Row:
        index = bisect.bisect_right(self._starts, position) - 1
        return Row(self._starts[index], self._starts[index + 1], self._rows.row_at(index).content)

    def where(self, position: int) -> str:
        return self._rows.where(bisect.bisect_right(self._starts, position) - 1)


def by_length(rows: Corpus) -> Corpus:
    """Where that is quick, measure the rows, so that a long document gives more samples than a short one."""
    if rows.size > _MOST_MEASURED:
        return rows
    starts = [0]
    for index in range(rows.size):
        starts.append(starts[-1] + len(str(rows.row_at(index).content)))
        if starts[-1] > LARGEST_HELD:
            return rows
    return _Measured(rows, starts)


def _content_of(row: Any) -> str | Chat:
    """Return a row's chat or document. A null one is empty."""
    if not isinstance(row, dict):
        raise ValueError("it is not an object with a `text` or `messages` field")
    if not any(name in row for name in _FIELDS):
        raise ValueError(_no_field_among(list(row), "field"))
    if messages := row.get("messages"):
        if not isinstance(messages, list) or not all(map(_is_message, messages)):
            raise ValueError("`messages` must be a list of objects, each with a `role` and a `content`")
        # A table gives every message every key, with nulls, and templates test whether a key is there.
        return [{k: v for k, v in _sorted(each).items() if v is not None or k == "content"} for each in messages]
    if not isinstance(text := row.get("text"), str | None):
        raise ValueError(f"`text` must be a string, not {type(text).__name__}")
    return text or ""


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and "role" in message and ("content" in message or "tool_calls" in message)


def _sorted(value: Any) -> Any:
    """With keys in one order, since templates print a tool call's arguments as JSON."""
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(each) for each in value] if isinstance(value, list) else value


def _no_field_among(names: list[str], noun: str) -> str:
    return f"it has no `text` or `messages` {noun}; its {noun}s are: {printable(first_few(names, 20)) or 'none'}"

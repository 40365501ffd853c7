"""Opening the user's text. It is read through once here, so that its faults are found before any work."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._text.files import pieces_of_path
from fewbits._text.names import GivenText, Name, data_set_named, names_in, public_names
from fewbits._text.pieces import MOST_READ, Chat, Piece
from fewbits._text.rows import pieces_in
from fewbits._text.tables import rows_of_data_set
from fewbits._words import count_in_words

#: Samples beside the calibration ones, on which an export is scored.
HELD_BACK = 4
#: What cannot be read twice is held, up to this many rows and characters: a hub data set, a pipe or a generator.
MOST_HELD_ROWS = 10_000
_MOST_HELD = 64_000_000
_GIVEN = "the given text"

Read = Callable[[], Iterator[Piece | Chat]]


class Source(NamedTuple):
    label: str
    #: Each call starts from the beginning.
    read: Read
    #: The sum of its pieces' sizes, as far as it was read.
    size: float
    notes: list[str]


class Text(NamedTuple):
    sources: list[Source]
    #: What an export may call it.
    public_label: str
    samples: int
    seq_len: int

    @property
    def label(self) -> str:
        return ", ".join(source.label for source in self.sources)


def read_text(text: GivenText, samples: int, seq_len: int) -> Text:
    check_counts(samples, seq_len)
    names = names_in(text)
    if not names:
        return Text([_given(text)], _GIVEN, samples, seq_len)
    if len(names) > samples:
        raise ValueError(f"{len(names)} texts cannot share {samples} samples. Raise --samples, or name their folder.")
    return Text([_named(name) for name in names], ", ".join(public_names(text)), samples, seq_len)


def check_counts(samples: int, seq_len: int) -> None:
    for name, value in (("samples", samples), ("seq_len", seq_len)):
        if operator.index(value) < 2:
            raise ValueError(f"{name} must be at least 2, not {value}")


def _named(name: Name) -> Source:
    label = str(os.fspath(name))
    if "\n" in label or len(label) > 4096:
        raise ValueError("a string as text must name a file. To give the text itself, put it in a list.")
    if not label:
        raise ValueError("the name of the text is empty")
    if data_set := data_set_named(name):
        return _held(label, pieces_in(rows_of_data_set(data_set, label)))
    path = Path(os.path.expanduser(name)).absolute()
    read = partial(pieces_of_path, path, label)
    return _measured(label, read) if path.is_file() or path.is_dir() else _held(label, read())


def _given(rows: Any) -> Source:
    if not isinstance(rows, Iterable) or isinstance(rows, Mapping | bytes | bytearray | set | frozenset):
        raise TypeError(f"text must be a path, or a sequence or iterator of strings or rows, not {type(rows).__name__}")

    def read() -> Iterator[Piece | Chat]:
        return pieces_in((f"row {number} of {_GIVEN}", row) for number, row in enumerate(rows, 1))

    can_be_read_twice = isinstance(rows, Sized) and not isinstance(rows, Iterator)
    return _measured(_GIVEN, read) if can_be_read_twice else _held(_GIVEN, read())


def _measured(label: str, read: Read) -> Source:
    size = 0.0
    for piece in read():
        size += piece.size
        if size > MOST_READ:
            return Source(
                label, read, size, [f"Only the first {count_in_words(size)} characters of {label} were read."]
            )
    return Source(label, read, size, [])


def _held(label: str, pieces: Iterator[Piece | Chat]) -> Source:
    held: list[Piece | Chat] = []
    notes = []
    rows = 0
    size = 0.0
    for piece in pieces:
        if isinstance(piece, Chat) or piece.offset == 0:
            rows += 1
        if rows > MOST_HELD_ROWS or size > _MOST_HELD:
            extent = f"{MOST_HELD_ROWS:,} rows" if rows > MOST_HELD_ROWS else f"{count_in_words(size)} characters"
            notes.append(f"Only the first {extent} of {label} were read.")
            break
        held.append(piece)
        size += piece.size
    return Source(label, partial(iter, held), size, notes)

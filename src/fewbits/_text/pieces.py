"""Every kind of text is read as a stream of pieces, so that none has to be held whole."""

from collections.abc import Iterator
from typing import Any, NamedTuple

#: The characters in a piece of a document. A sample can start at any piece.
PIECE = 1024
#: Of a source, this many characters are read. More would take minutes, and give no more samples.
MOST_READ = 1_000_000_000


class Chat(NamedTuple):
    #: Each has a `role`, and a string or None as its `content`.
    messages: list[dict[str, Any]]
    #: Its row, for error messages.
    where: str
    #: Whether it also reads well without a chat template, as an instruction and its answer do.
    may_be_plain: bool = False

    @property
    def contents(self) -> list[str]:
        return [message["content"] for message in self.messages if message.get("content")]

    @property
    def size(self) -> float:
        return sum(map(len, self.contents)) + len(self.messages)


class Piece(NamedTuple):
    text: str
    #: The characters of its document that come before it.
    offset: int
    #: Its share of the source's length. Spacing goes by this.
    size: float
    #: Whether a chat template wrote it, with all the special tokens that it needs.
    is_templated: bool = False


def pieces_of(document: str) -> Iterator[Piece]:
    """An empty document gives one empty piece, so that every row can be counted."""
    for offset in range(0, max(len(document), 1), PIECE):
        text = document[offset : offset + PIECE]
        yield Piece(text, offset, len(text))

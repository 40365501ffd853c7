"""Moving forward through a source, and tokenizing only the stretches that are asked for."""

from collections import deque
from collections.abc import Iterator

from fewbits._text.pieces import PIECE, Chat, Piece
from fewbits._text.sources import Source
from fewbits._text.tokenizing import MARGIN, Packer

#: Two texts that share this many characters in a row are taken to overlap there.
_OVERLAP = 128


class ScoredText:
    """The text that a score is measured on, which calibration must pass over wherever it meets it."""

    def __init__(self, parts: list[str]) -> None:
        self._text = "".join(parts)
        #: The characters that calibration has passed over.
        self.avoided = 0

    @property
    def was_met(self) -> bool:
        """Unrelated texts may share a heading or a short reply."""
        return self.avoided >= min(_OVERLAP * 2, len(self._text))

    def holds(self, text: str, *, cut_before: bool = False, cut_after: bool = False) -> bool:
        """Only at a cut does a part suffice. Different documents often start or end alike."""
        found = text in self._text
        found |= cut_before and text[:_OVERLAP] in self._text
        found |= cut_after and text[-_OVERLAP:] in self._text
        if found:
            self.avoided += len(text)
        return found


class Reader:
    def __init__(self, source: Source, packer: Packer, avoid: ScoredText | None = None) -> None:
        self._packer = packer
        self._avoid = avoid
        self._unread = (piece for piece in source.read() if piece.size)
        self._ahead = deque[Piece | Chat]()
        self._position = 0.0
        #: The text that has been tokenized. A chat is there whole.
        self.parts: list[str] = []

    def skip_to(self, position: float, longest_chat: float) -> None:
        """Stop at the piece that holds this position. Only a chat longer than `longest_chat` is entered midway."""
        while piece := self._next():
            if self._position <= position:
                continue
            if isinstance(piece, Chat) and piece.size > longest_chat:
                self._write_out(piece)
            else:
                self._position -= piece.size
                self._ahead.appendleft(piece)
                return

    def tokens(self, count: int) -> list[int]:
        """Return at least `count` tokens, or all that are left."""
        needed = count + MARGIN
        taken: list[Piece] = []
        characters = 0
        goal = float(needed)
        for piece in self._usable():
            taken.append(piece)
            characters += len(piece.text)
            if characters < goal:
                continue
            ids = self._packer.tokens(taken)
            if len(ids) >= needed:
                return ids[:-MARGIN]
            goal = characters * min(1.02 * needed / max(len(ids), 1), 4)
        return self._packer.tokens(taken)

    def _usable(self) -> Iterator[Piece]:
        while piece := self._next():
            if isinstance(piece, Chat):
                self._write_out(piece)
            elif piece.is_templated:
                yield piece
            elif not self._is_scored(piece):
                self.parts.append(piece.text)
                yield piece

    def _is_scored(self, piece: Piece) -> bool:
        if self._avoid is None:
            return False
        return self._avoid.holds(piece.text, cut_before=piece.offset > 0, cut_after=len(piece.text) == PIECE)

    def _write_out(self, chat: Chat) -> None:
        """Step back before the chat, and put its pieces in its place."""
        pieces = self._packer.written_out(chat)
        text = "".join(piece.text for piece in pieces)
        if pieces[0].is_templated:
            if self._avoid is not None and self._avoid.holds(text):
                return
            self.parts.append(text)
        self._position -= chat.size
        self._ahead.extendleft(reversed(pieces))

    def _next(self) -> Piece | Chat | None:
        piece = self._ahead.popleft() if self._ahead else next(self._unread, None)
        if piece is not None:
            self._position += piece.size
        return piece

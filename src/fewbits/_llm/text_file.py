"""Reading any part of a text file, whatever its size, byte-order mark and line endings."""

import codecs
import io
from pathlib import Path
from typing import BinaryIO

#: UTF-32's marks first: one of them starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    b"": "utf-8",
}
#: Up to this many bytes, a file is held as clean UTF-8, so that positions in it do not depend on how it was saved.
LARGEST_HELD = 64_000_000
CHUNK = 1 << 16


class TextFile:
    """Its text lies between the byte positions `first` and `size` of what `open` returns."""

    def __init__(self, path: Path, label: str) -> None:
        self.path, self.label = path, label
        with path.open("rb") as file:
            head = file.read(4)
            mark = next(mark for mark in _MARKS if head.startswith(mark))
            self.encoding, self.first = _MARKS[mark], len(mark)
            clean = self._cleaned(head[len(mark) :], file)
            # Of a pipe, the start is all that can be had.
            self.held = clean if len(clean) <= LARGEST_HELD or not file.seekable() else None
        if self.held is None:
            self.size = path.stat().st_size
        else:
            self.encoding, self.first, self.size = "utf-8", 0, len(self.held)

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.held is None else io.BytesIO(self.held)

    def read(self, start: int, stop: int) -> str:
        """Return the characters that begin between two positions, with every line ending in LF."""
        with self.open() as file:
            start, stop = self._boundary(file, start), self._boundary(file, stop)
            file.seek(start)
            return self._decoded(self._decoder(), file.read(stop - start), stop, final=True)

    def _boundary(self, file: BinaryIO, position: int) -> int:
        """The first position from here on that splits neither a character nor a CRLF."""
        width = len("\n".encode(self.encoding))
        position = min(position + -position % width, self.size)
        if position <= self.first:
            return self.first
        file.seek(position - width)
        previous, *units = (
            int.from_bytes(file.read(width), "big" if self.encoding.endswith("be") else "little") for _ in range(4)
        )
        if (previous, units[0]) == (ord("\r"), ord("\n")):
            return position + width
        continuations = range(0x80, 0xC0) if width == 1 else range(0xDC00, 0xE000)
        return position + width * next((n for n, unit in enumerate(units) if unit not in continuations), 3)

    def _cleaned(self, head: bytes, file: BinaryIO) -> bytes:
        """The text as UTF-8, up to a little past `LARGEST_HELD`."""
        decoder, clean, position = self._decoder(), io.BytesIO(), self.first
        chunk = head + file.read(CHUNK)
        while clean.tell() <= LARGEST_HELD:
            position += len(chunk)
            clean.write(self._decoded(decoder, chunk, position, final=not chunk).encode())
            if not chunk:
                break
            chunk = file.read(CHUNK)
        return clean.getvalue()

    def _decoder(self) -> io.IncrementalNewlineDecoder:
        return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)(), translate=True)

    def _decoded(self, decoder: io.IncrementalNewlineDecoder, chunk: bytes, end: int, *, final: bool) -> str:
        try:
            text = decoder.decode(chunk, final)
        except UnicodeDecodeError as error:
            position = end - len(error.object) + error.start
            raise ValueError(f"{self.label} is not UTF-8 text (at byte {position}). Save it as UTF-8.") from None
        if "\0" in text:
            raise ValueError(
                f"{self.label} holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8."
            )
        return text

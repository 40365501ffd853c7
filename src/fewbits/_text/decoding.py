"""Opening a file as text, in the encoding of its byte-order mark or else UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from fewbits._words import cause_of

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
#: UTF-32's marks come first: one of them starts with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    b"": "utf-8-sig",
}


class Decoded(NamedTuple):
    #: Every line ends in LF.
    stream: TextIO
    #: How the stream starts. A pipe cannot be rewound to find out.
    head: str


def suffix_of(path: Path) -> str:
    """Return the suffix that tells the kind of file, which for a compressed one is the last but one."""
    if path.suffix.lower() in _DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


@contextmanager
def decoded(path: Path, label: str) -> Iterator[Decoded]:
    with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            start = file.peek(4096)[:4096]
            encoding = next(name for mark, name in _ENCODINGS.items() if start.startswith(mark))
            head = start.decode(encoding, errors="replace")
            check_is_text(head, label)
            stream = io.TextIOWrapper(file, encoding)
            yield Decoded(stream, head)
        except UnicodeDecodeError as error:
            place = f" (at byte {file.tell() - len(error.object) + error.start})" if path.is_file() else ""
            name = encoding.removesuffix("-sig").upper()
            raise ValueError(f"{label} is not {name} text{place}. Save it as UTF-8.") from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise ValueError(f"{label} cannot be read: {cause_of(error)}") from None


def check_is_text(text: str, label: str) -> None:
    if "\0" in text:
        raise ValueError(f"{label} holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")

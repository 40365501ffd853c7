"""The user's text file, and how much of it to use. Nothing here needs torch."""

import codecs
import operator
import os
from pathlib import Path
from typing import NamedTuple

#: UTF-32's marks first: one of them starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
#: Samples after the calibration ones, on which an export is scored.
HELD_BACK = 4
#: Far more bytes than a token takes on average. Only this much is read, so the file may be a whole corpus.
_BYTES_PER_TOKEN = 64


class Text(NamedTuple):
    label: str
    content: str
    samples: int
    seq_len: int


def read_text(path: str | os.PathLike[str], samples: int, seq_len: int) -> Text:
    for name, value in (("samples", samples), ("seq_len", seq_len)):
        if operator.index(value) < 2:
            raise ValueError(f"{name} must be at least 2, not {value}")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"text must be the path of a text file, not {type(path).__name__}")
    if "\n" in (label := os.fspath(path)) or len(label) > 4096:
        raise ValueError("text must be the path of a text file, not the text itself")
    most = min((samples + HELD_BACK) * seq_len * _BYTES_PER_TOKEN, 1 << 30)
    with Path(os.path.expanduser(path)).open("rb") as file:
        content = file.read(most)
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    try:
        decoded = codecs.getincrementaldecoder(encoding)().decode(content, final=len(content) < most)
    except UnicodeDecodeError as error:
        raise ValueError(f"{label} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    if "\0" in decoded:
        raise ValueError(f"{label} holds NUL bytes: it is binary, or UTF-16 with no byte-order mark. Save it as UTF-8.")
    return Text(label, decoded.replace("\r\n", "\n").replace("\r", "\n"), samples, seq_len)

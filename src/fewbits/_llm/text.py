"""The user's text file, and how much of it to use. Nothing here needs torch."""

import operator
import os
import re
from pathlib import Path
from typing import NamedTuple

from fewbits._llm.corpus import Corpus, JsonLines, Parquet, PlainText, by_length
from fewbits._llm.text_file import TextFile

#: Samples beside the calibration ones, on which an export is scored.
HELD_BACK = 4
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip", ".7z", ".tar", ".tgz")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class Text(NamedTuple):
    label: str
    corpus: Corpus
    samples: int
    seq_len: int


def read_text(path: str | os.PathLike[str], samples: int, seq_len: int) -> Text:
    """Open the file, and refuse the faults that can be found quickly and without a tokenizer."""
    check_counts(samples, seq_len)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"text must be the path of a text file, not {type(path).__name__}")
    if "\n" in (label := os.fspath(path)) or len(label) > 4096:
        raise ValueError("text must be the path of a text file, not the text itself")
    return Text(label, _corpus_in(Path(os.path.expanduser(path)).absolute(), label), samples, seq_len)


def check_counts(samples: int, seq_len: int) -> None:
    for name, value in (("samples", samples), ("seq_len", seq_len)):
        if operator.index(value) < 2:
            raise ValueError(f"{name} must be at least 2, not {value}")


def _corpus_in(path: Path, label: str) -> Corpus:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        raise ValueError(f"{label} is compressed or an archive ({suffix}). Unpack it first.")
    if suffix == ".parquet":
        return by_length(Parquet(path, label))
    file = TextFile(path, label)
    if suffix in (".jsonl", ".ndjson"):
        return by_length(JsonLines(file))
    if suffix == ".json" or _JSON_START.match(file.read(0, 4096)):
        raise ValueError(
            f"{label} is JSON, which is read only as JSON Lines: save one object a line, under a name ending in .jsonl."
        )
    return PlainText(file)

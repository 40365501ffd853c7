"""Reading a file by its kind."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from fewbits._text.decoding import check_is_text, decoded, suffix_of
from fewbits._text.folders import files_in
from fewbits._text.json_rows import rows_of_array, rows_of_lines
from fewbits._text.pieces import PIECE, Chat, Piece
from fewbits._text.rows import pieces_in
from fewbits._text.tables import rows_of_arrow, rows_of_csv, rows_of_parquet

_TABLES = {".csv": rows_of_csv, ".tsv": rows_of_csv, ".arrow": rows_of_arrow, ".parquet": rows_of_parquet}
_JSON = (".jsonl", ".ndjson", ".json")
_ARCHIVES = (".zst", ".zstd", ".lz4", ".zip", ".7z", ".tar", ".tgz")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def pieces_of_path(path: Path, label: str) -> Iterator[Piece | Chat]:
    if not path.is_dir():
        yield from _pieces_of_file(path, label)
        return
    for file in files_in(path, label):
        yield from _pieces_of_file(path / file, str(label / file))


def _pieces_of_file(path: Path, label: str) -> Iterator[Piece | Chat]:
    suffix = suffix_of(path)
    if suffix in _ARCHIVES:
        raise ValueError(f"{label} is a {suffix} file. Unpack it first: only .gz, .bz2 and .xz are read as they are.")
    if suffix in _TABLES:
        yield from pieces_in(_TABLES[suffix](path, label))
        return
    with decoded(path, label) as (stream, head):
        if suffix not in _JSON and not _JSON_START.match(head):
            yield from _plain(stream, label)
        elif head.lstrip().startswith("["):
            yield from pieces_in(rows_of_array(stream, label))
        else:
            yield from pieces_in(rows_of_lines(stream, label))


def _plain(stream: TextIO, label: str) -> Iterator[Piece]:
    offset = 0
    while text := stream.read(PIECE):
        check_is_text(text, label)
        yield Piece(text, offset, len(text))
        offset += len(text)

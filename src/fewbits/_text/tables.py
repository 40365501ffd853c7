"""The rows of CSV, Arrow and Parquet files, and of data sets on the hub, through `datasets`.

Each function yields a row after the words that say where it is.
"""

import csv
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fewbits._text.decoding import decoded, suffix_of
from fewbits._text.names import DataSetName
from fewbits._text.quoting import quoting_of
from fewbits._text.rows import FIELDS, LEADING_FIELDS, PAIR_FIELDS, field_named
from fewbits._words import cause_of, first_few

Rows = Iterator[tuple[str, Any]]

#: Rows decoded at a time.
_BATCH = 256


def rows_of_csv(path: Path, label: str) -> Rows:
    with decoded(path, label) as (stream, head):
        encoding = stream.encoding
    header = next(iter(head.strip().splitlines()), "")
    separator = max("\t,;" if suffix_of(path) == ".tsv" else ",;\t", key=header.count)
    columns = next(csv.reader([header], delimiter=separator))
    quoting = quoting_of(path, label, separator)
    # Every cell is a string, even one that reads "007" or "null".
    as_strings = {"converters": dict.fromkeys(range(len(columns)), str), "na_filter": False}
    with _reading(f"{label} cannot be read as CSV", label):
        from datasets.packaged_modules.csv.csv import Csv

        table = _streamed(Csv, path, sep=separator, quoting=quoting, encoding=encoding, chunksize=_BATCH, **as_strings)
        for where, row in _rows_of_stream(table, label):
            # pandas takes a first row that is too long to start with an index, and shifts every column.
            if "__index_level_0__" in row:
                raise ValueError("its first row has more fields than its header. Put quotes around the text")
            yield where, row


def rows_of_arrow(path: Path, label: str) -> Rows:
    path.open("rb").close()  # A missing file gets the usual error.
    with _reading(f"{label} cannot be read as Arrow", label):
        from datasets.packaged_modules.arrow.arrow import Arrow

        yield from _rows_of_stream(_streamed(Arrow, path), label)


def rows_of_parquet(path: Path, label: str) -> Rows:
    with path.open("rb") as file, _reading(f"{label} cannot be read as Parquet", label):
        import datasets
        import pyarrow.parquet

        # The loader in `datasets` holds a whole row group, which may be the whole file.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
        features = datasets.Features.from_arrow_schema(table.schema_arrow)
        columns = _known_columns(features)
        batches = (batch.to_pydict() for batch in table.iter_batches(_BATCH, columns=columns, use_threads=False))
        yield from _rows(map(features.decode_batch, batches) if columns else batches, label)


def rows_of_data_set(name: DataSetName, label: str) -> Rows:
    with _reading(f"{label} is not a file or folder here, and cannot be read as a data set on the hub", label):
        import datasets

        splits = datasets.load_dataset(name.repository, name.config, streaming=True)
        split = name.split or ("train" if "train" in splits else next(iter(splits)))
        if split not in splits:
            raise ValueError(f"its splits are {first_few([str(each) for each in splits], 20)}")
        yield from _rows_of_stream(splits[split], label)


def _streamed(loader: Any, path: Path, **options: Any) -> Any:
    """`load_dataset` would report each call to a server, and take the path for a glob. Its loaders do neither."""
    from datasets.data_files import DataFilesDict, DataFilesList

    files = DataFilesDict(train=DataFilesList([str(path)], [()]))
    with tempfile.TemporaryDirectory() as cache:  # Streaming writes only a lock file there.
        return loader(cache_dir=cache, data_files=files, **options).as_streaming_dataset("train")


def _rows_of_stream(table: Any, label: str) -> Rows:
    if table.features is not None:
        columns = _known_columns(table.features)
        table = table.select_columns(columns) if columns else table.decode(False)
    return _rows(table.iter(_BATCH), label)


def _known_columns(features: Mapping[str, Any]) -> list[str] | None:
    """Return those that a known layout needs. The others may be pictures or sound, which are slow to decode."""
    from datasets.features.features import require_decoding

    fields = set(map(field_named, features))
    if fields.isdisjoint(LEADING_FIELDS):
        return None
    if fields.isdisjoint(PAIR_FIELDS):
        return [name for name in features if field_named(name) in FIELDS]
    # A pair is refused if much of its text is in some other column.
    return [name for name in features if field_named(name) in FIELDS or not require_decoding(features[name])]


def _rows(batches: Iterable[Mapping[str, list[Any]]], label: str) -> Rows:
    rows = (dict(zip(batch, values, strict=True)) for batch in batches for values in zip(*batch.values(), strict=True))
    for number, row in enumerate(rows, 1):
        yield f"row {number} of {label}", row


@contextmanager
def _reading(failure: str, label: str) -> Iterator[None]:
    """`datasets` raises many kinds of error, and logs each before it does. Make them one line."""
    try:
        import datasets  # noqa: F401
    except ImportError as error:
        raise ImportError(f"reading {label} needs {error.name}: install fewbits with its [torch] extra") from None
    logger = logging.getLogger("datasets")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{failure}: {cause_of(error)}") from error
    finally:
        logger.setLevel(level)

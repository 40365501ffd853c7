"""The rows of CSV, Parquet and Arrow files, and of data sets on the hub, streamed by `datasets`."""

import csv
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from fewbits._text.decoding import decoded
from fewbits._text.names import DataSetName
from fewbits._text.rows import FIELDS, LEADING_FIELDS, field_named
from fewbits._words import cause_of, first_few

#: By suffix, the loader in `datasets`.
LOADERS = {".csv": "Csv", ".tsv": "Csv", ".parquet": "Parquet", ".arrow": "Arrow"}
#: Rows decoded at a time.
_BATCH = 256


def rows_of_table(path: Path, suffix: str, label: str) -> Iterator[tuple[str, Any]]:
    """Yield each row, after the words that say where it is."""
    datasets = _datasets(label)
    path.open("rb").close()  # A missing file gets the usual error.
    loader = LOADERS[suffix]
    options = _csv_options(path, label) if loader == "Csv" else _parquet_options() if loader == "Parquet" else {}
    # `load_dataset` would report each call to a server, and take the path for a glob. Its loaders do neither.
    builder = getattr(import_module(f"datasets.packaged_modules.{loader.lower()}.{loader.lower()}"), loader)
    files = datasets.data_files.DataFilesDict(train=datasets.data_files.DataFilesList([str(path)], [()]))
    with _as_one_error(f"{label} cannot be read as {'CSV' if loader == 'Csv' else loader}"):
        # Streaming writes only a lock file there.
        with tempfile.TemporaryDirectory() as cache:
            table = builder(cache_dir=cache, data_files=files, **options).as_streaming_dataset("train")
        for where, row in _rows(table, label):
            # pandas takes a first row that is too long to start with an index, and shifts every column.
            if loader == "Csv" and "__index_level_0__" in row:
                raise ValueError("its first row has more fields than its header. Put quotes around the text")
            yield where, row


def rows_of_data_set(name: DataSetName, label: str) -> Iterator[tuple[str, Any]]:
    """Yield each row, after the words that say where it is."""
    datasets = _datasets(label)
    with _as_one_error(f"{label} is not a file or folder here, and cannot be read as a data set on the hub"):
        builder = datasets.load_dataset_builder(name.repository, name.config)
        splits = builder.as_streaming_dataset()
        split = name.split or ("train" if "train" in splits else next(iter(splits)))
        if split not in splits:
            raise ValueError(f"its splits are {first_few([str(each) for each in splits], 20)}")
        yield from _rows(splits[split], label)


def _rows(table: Any, label: str) -> Iterator[tuple[str, Any]]:
    if table.features is not None:
        table = table.decode(False)  # Pictures and sound would need other libraries.
        if LEADING_FIELDS.intersection(map(field_named, table.features)):
            table = table.select_columns([name for name in table.features if field_named(name) in FIELDS])
    number = 0
    for batch in table.iter(_BATCH):
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield f"row {number} of {label}", dict(zip(batch, values, strict=True))


def _csv_options(path: Path, label: str) -> dict[str, Any]:
    with decoded(path, label) as (stream, head):
        encoding = stream.encoding
    header = head.strip("\r\n").partition("\n")[0].partition("\r")[0]
    separator = max("\t,;" if ".tsv" in path.name.lower() else ",;\t", key=header.count)
    # Every cell is a string, even one that reads "007" or "null".
    as_strings = dict.fromkeys(range(len(next(csv.reader([header], delimiter=separator), []))), str)
    return {"sep": separator, "encoding": encoding, "converters": as_strings, "na_filter": False, "chunksize": _BATCH}


def _parquet_options() -> dict[str, Any]:
    import pyarrow.dataset

    # By default a whole row group is held, and that may be the whole file.
    in_parts = pyarrow.dataset.ParquetFragmentScanOptions(pre_buffer=False, use_buffered_stream=True)
    return {"batch_size": _BATCH, "fragment_scan_options": in_parts}


def _datasets(label: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        raise ImportError(f"reading {label} needs {error.name}: install fewbits with its [torch] extra") from None
    return datasets


@contextmanager
def _as_one_error(subject: str) -> Iterator[None]:
    """`datasets` raises many kinds, and logs each before it does."""
    logger = logging.getLogger("datasets")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{subject}: {cause_of(error)}") from error
    finally:
        logger.setLevel(level)

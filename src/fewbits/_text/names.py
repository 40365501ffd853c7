"""What a `text` argument names: files, folders and hub data sets, or else the text itself."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

Name = str | os.PathLike[str]
#: A name, several names, or strings and rows.
GivenText = Name | Iterable[Any]

_DATA_SET = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]*)(?::([\w.-]+))?)?", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(txt|text|raw|md|jsonl?|ndjson|[ct]sv|parquet|arrow|gz|bz2|xz|zst|zip)$", re.IGNORECASE)


class TypedName(str):
    """A word of the command line. In a list it is a name, where another string may be a document."""


class DataSetName(NamedTuple):
    """`OWNER/NAME[:CONFIG[:SPLIT]]`."""

    repository: str
    config: str | None
    split: str | None


def names_in(text: GivenText | None) -> list[Name]:
    """Return the files, folders and data sets that `text` names. Strings and rows name none."""
    if isinstance(text, str | os.PathLike):
        return [text]
    if not isinstance(text, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in text):
        return []
    has_a_path = any(isinstance(each, TypedName | os.PathLike) for each in text)
    return list(text) if has_a_path or all(map(_is_a_name, text)) else []


def data_set_named(name: Name) -> DataSetName | None:
    """Return None for what is, or was meant to be, on this machine. A mistyped path is not sent to the hub."""
    match = _DATA_SET.fullmatch(name) if isinstance(name, str) else None
    if match is None or _FILE_SUFFIX.search(match[1]) or os.path.isdir(match[1].partition("/")[0]):
        return None
    return DataSetName(match[1], match[2] or None, match[3])


def public_names(text: GivenText) -> list[str]:
    """Name the text for whoever gets an export: without its folders, and without any of its words."""
    return [_public_name(name) for name in names_in(text)] or ["TEXT"]


def _public_name(name: Name) -> str:
    if name == "auto" or data_set_named(name):
        return str(name)
    last = Path(os.path.abspath(name)).name
    return "./auto" if last == "auto" else last


def _is_a_name(string: str) -> bool:
    """A mistyped path counts too, so that it is reported and not taken for a document."""
    if not string.isprintable():
        return False
    has_the_form = " " not in string and (_FILE_SUFFIX.search(string) or _DATA_SET.fullmatch(string))
    return string == "auto" or bool(has_the_form) or os.path.exists(os.path.expanduser(string))

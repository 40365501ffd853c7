"""Choosing the files that hold a folder's text."""

import re
from pathlib import Path

from fewbits._text.decoding import suffix_of
from fewbits._words import first_few, printable

_KINDS = ((".parquet", ".arrow"), (".jsonl", ".ndjson"), (".csv", ".tsv"), (".json",), (".txt", ".md"))
#: A kind with up to this share of the main kind's bytes is taken to describe it, as an index does.
_MINOR_SHARE = 0.25
_ABOUT_THE_FOLDER = re.compile(r"(?i:readme|licen[cs]e)\..*|(README|LICEN[CS]E)[-_].*")
#: `datasets` keeps these beside a saved data set. The last holds the results of `map`.
_BOOKKEEPING = re.compile(r"(state|dataset_infos?|dataset_dict)\.json|cache-.*\.arrow")
_SHARD = re.compile(r"\d-of-\d")
_TRAIN = "train"
_TEST = "test|validation|valid|val|dev|eval"


def files_in(folder: Path, label: str) -> list[Path]:
    """Return paths within the folder."""
    files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    files = _without_test_splits([file for file in files if _may_be_text(file)])
    if not files:
        raise ValueError(
            f"{label} is a folder with no Parquet, Arrow, JSON, CSV, .txt or .md file, "
            "other than a README or licence. Name a file in it."
        )

    def size_of(kind: list[Path]) -> int:
        return sum((folder / file).stat().st_size for file in kind)

    kinds = [[file for file in files if suffix_of(file) in suffixes] for suffixes in _KINDS]
    main, *others = sorted(filter(None, kinds), key=size_of, reverse=True)
    if others and size_of(others[0]) > _MINOR_SHARE * size_of(main):
        raise ValueError(
            f"{label} holds files of two kinds ({_listed(main)}; {_listed(others[0])}), "
            "and it is not clear which is the text. Name the files, or a folder of one kind."
        )
    return main


def _may_be_text(file: Path) -> bool:
    if any(part.startswith(".") for part in file.parts):
        return False
    if _ABOUT_THE_FOLDER.fullmatch(file.name) or _BOOKKEEPING.fullmatch(file.name):
        return False
    return any(suffix_of(file) in suffixes for suffixes in _KINDS)


def _without_test_splits(files: list[Path]) -> list[Path]:
    """Beside a training split, they are for judging a model and not for making it."""
    if not any(_is_split(file, _TRAIN) for file in files):
        return files
    return [file for file in files if _is_split(file, _TRAIN) or not _is_split(file, _TEST)]


def _is_split(file: Path, names: str) -> bool:
    """Match test.txt, wiki.test.txt, test-0.csv, test/a.txt and test_sft-0-of-2.csv, but not test-driving.txt."""
    path = file.as_posix()
    if _SHARD.search(file.name):
        return re.search(rf"(?<![a-z])({names})(?![a-z])", path) is not None
    return re.search(rf"(^|[/.])({names})([-_]?\d+)?[/.]", path) is not None


def _listed(files: list[Path]) -> str:
    return printable(first_few([str(file) for file in files], 2))

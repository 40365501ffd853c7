"""Reading the JSON that users hand us, and writing files so that a reader never sees half of one."""

import codecs
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from fewbits._words import size_in_words

#: Limits on JSON: how deep it nests, its size, and for each byte of that size limit how many items it may have.
DEEPEST, LARGEST_JSON, _ITEMS_PER_BYTE = 64, 100_000_000, 0.1
#: The disk is full, the quota is spent, or the file is larger than is allowed.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WEB_PAGE = re.compile(rb"<(!doctype html|html[\s>]|head>)", re.IGNORECASE)
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')


def check_not_a_stand_in(head: bytes, what: object, *, may_start_with_a_tag: bool = False) -> None:
    """Refuse what a failed download leaves in a file's place. A vocabulary or template may start with <s>."""
    start = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if start.startswith(b"version https://git-lfs"):
        raise ValueError(f"{what} is a Git LFS pointer, not the file itself. Run git lfs pull.")
    if _WEB_PAGE.match(start) if may_start_with_a_tag else start.startswith(b"<"):
        raise ValueError(f"{what} is a web page, not the file itself. Download it again.")


def parse_json_object(content: bytes, what: str, largest: int = LARGEST_JSON) -> dict[str, Any]:
    parsed = _parse_json(content, what, largest)
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} is not a JSON object")
    return parsed


def read_json(path: Path) -> Any:
    """Any JSON value, where `read_json_object` takes only an object."""
    if path.stat().st_size > LARGEST_JSON:
        raise ValueError(f"{path} is larger than {size_in_words(LARGEST_JSON)}, which is the limit")
    return _parse_json(path.read_bytes(), str(path), LARGEST_JSON)


def _parse_json(content: bytes, what: str, largest: int) -> Any:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    check_not_a_stand_in(content[:64], what)
    try:
        if not (encoding := json.detect_encoding(content)).startswith("utf-8"):
            content = content.decode(encoding).encode()
        # Parsed, an item takes twenty times the bytes that it may have here.
        if sum(map(content.count, b",[{")) > largest * _ITEMS_PER_BYTE:
            raise ValueError(f"it has more than {largest * _ITEMS_PER_BYTE:,.0f} items, which is the limit")
        if _is_too_deep(content):
            raise ValueError(f"it is nested more than {DEEPEST} deep, which is the limit")
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}. Correct it, or copy it again.") from None


@contextmanager
def writing_to(place: object) -> Iterator[None]:
    """The error of a failed write names no file, so this adds the place."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename and error.errno not in NO_ROOM):
            raise
        raise OSError(error.errno, error.strerror, str(place)) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write under a temporary name, then rename. A failure leaves any earlier file as it was.

    The new file has the permissions of the one that it replaces.
    """
    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".fewbits-{os.urandom(8).hex()}.tmp")
    try:
        temporary.touch(0o600 if destination.exists() else 0o666)  # The earlier file may be private.
        temporary.write_bytes(content)
        with suppress(OSError):  # There is no earlier file, or the file system has no permissions.
            shutil.copymode(destination, temporary)
        temporary.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def read_json_object(path: Path, what: str | None = None, largest: int = LARGEST_JSON) -> dict[str, Any]:
    what = what or str(path)
    with path.open("rb") as file:
        content = file.read(4096)
        # Whatever else this is, its start is enough to say so.
        if content.lstrip(b"\0\t\n\r \xbb\xbf\xef\xfe\xff")[:1] in (b"{", b""):
            if os.fstat(file.fileno()).st_size > largest:
                raise ValueError(f"{what} is larger than {size_in_words(largest)}, which is the limit")
            content += file.read()
    return parse_json_object(content, what, largest)


def _is_too_deep(content: bytes) -> bool:
    if content.count(b"[") + content.count(b"{") <= DEEPEST:
        return False
    marks = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(bytes.maketrans(b"{}", b"[]"), _NOT_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"', b"", marks.replace(b'""', b""))
    # Each pass takes off the innermost level.
    for _ in range(DEEPEST):
        brackets = brackets.replace(b"[]", b"")
    return b"[]" in brackets or brackets.count(b"[") > DEEPEST


def render_json(document: Mapping[str, Any]) -> str:
    """Strict JSON with a line for each entry of a list, which greps, diffs and edits well."""
    encode = json.JSONEncoder(allow_nan=False).encode

    def lines(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n    " + ",\n    ".join(map(encode, value)) + "\n  ]"
        return encode(value)

    return "{\n" + ",\n".join(f"  {encode(key)}: {lines(value)}" for key, value in document.items()) + "\n}\n"


def check_folder(path: str | os.PathLike[str]) -> Path:
    """Raise now what writing a file there would raise after the work is done."""
    destination = Path(os.path.expanduser(path))
    if destination.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    check_parent(destination, path)
    return destination


def check_parent(destination: Path, label: object) -> None:
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"cannot write {label}: there is no folder {destination.parent}")
    if not os.access(destination.parent, os.W_OK):
        raise PermissionError(f"cannot write {label}: the folder {destination.parent} is read-only")

"""Reading the JSON that users hand us, and writing files so that a reader never sees half of one."""

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def parse_json_object(content: bytes, what: str) -> dict[str, Any]:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{what} is not a JSON object")
    return parsed


def write_atomically(path: Path, content: bytes) -> None:
    """Write under a temporary name, then rename. A failure leaves any earlier file as it was."""
    destination = Path(os.path.realpath(path))
    temporary = destination.with_name(f".fewbits-{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(destination)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()


def read_json_object(path: Path) -> dict[str, Any]:
    return parse_json_object(path.read_bytes(), str(path))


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


def is_same_file(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    return os.path.realpath(os.path.expanduser(first)) == os.path.realpath(os.path.expanduser(second))

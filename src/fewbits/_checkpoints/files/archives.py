"""Zip archives, which .npz files and torch's checkpoints both are."""

import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewbits._checkpoints.files.mapping import check_count

#: A member's local header, as far as the lengths of the name and the extra field that follow it.
_LOCAL_HEADER = struct.Struct("<26xHH")


@contextmanager
def opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            check_count(path, len(archive.infolist()))
            yield archive
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, UnicodeError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            raise
        raise ValueError(f"{path} is cut short or damaged: {error}") from None


def stored_offsets(archive: zipfile.ZipFile, path: Path) -> dict[str, int]:
    """Return the offset in the file of each member that is not compressed."""
    offsets = {}
    size = path.stat().st_size
    with path.open("rb") as file:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                continue
            if not 0 <= member.header_offset < size:
                raise zipfile.BadZipFile(f"{member.filename} lies outside the file")
            file.seek(member.header_offset)
            name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            offsets[member.filename] = file.tell() + name_length + extra_length
    return offsets

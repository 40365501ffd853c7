"""A folder of finished work, which a later run may build on only if it is exactly as it was written."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fewbits._files import read_json_object, writing_to

_MANIFEST = "checksums.json"
#: The user's text can be recovered from activations, so only their owner may read them.
PRIVATE_FOLDER = 0o700
PRIVATE_FILE = 0o600


class KeptFiles:
    """Files count as finished once `commit` has listed them, with their checksums, in the folder's manifest.

    Call `discard_unsound` on a folder that an earlier run left before opening it.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        self.folder = folder
        self._checksums = _read_manifest(folder)

    @property
    def names(self) -> Collection[str]:
        return self._checksums.keys()

    def write(self, name: str, chunks: Iterable[bytes]) -> None:
        with self.writing(name) as file:
            file.writelines(chunks)

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with _flushed_file(self.folder / name) as file:
            yield file
        self._checksums[name] = checksum_of(self.folder / name)

    def add(self, name: str) -> None:
        """Take in a file that another program has written into the folder."""
        with (self.folder / name).open("r+b") as file:
            os.fsync(file.fileno())
        self._checksums[name] = checksum_of(self.folder / name)

    def commit(self, obsolete: Collection[str] = ()) -> None:
        """All that was written since the last call becomes finished at once, and the `obsolete` files go."""
        self._checksums = {name: checksum for name, checksum in self._checksums.items() if name not in obsolete}
        with _flushed_file(self.folder / _MANIFEST) as file:
            file.write(json.dumps(self._checksums).encode())
        # The manifest's new name must reach the disk before the files that the old one listed leave it.
        _flush_folder(self.folder)
        for name in obsolete:
            (self.folder / name).unlink(missing_ok=True)


def has_finished_work(folder: Path) -> bool:
    """Tell whether there is finished work in the folder, or at any depth below it."""
    return any(folder.rglob(_MANIFEST))


def discard_unsound(folder: Path) -> bool:
    """Remove the unfinished files. If a finished one is damaged or gone, remove them all, and return True.

    Each builds on those before it, and what lay between them was not kept.
    """
    try:
        checksums = _read_manifest(folder)
        is_damaged = any(checksum_of(folder / name) != checksum for name, checksum in checksums.items())
    except (OSError, ValueError):
        checksums = {}
        is_damaged = True
    if is_damaged:
        shutil.rmtree(folder)
        return True
    for path in folder.iterdir():
        if path.name != _MANIFEST and path.name not in checksums:
            path.unlink()
    return False


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_manifest(folder: Path) -> dict[str, str]:
    return read_json_object(folder / _MANIFEST) if (folder / _MANIFEST).exists() else {}


@contextmanager
def _flushed_file(path: Path) -> Iterator[IO[bytes]]:
    """It is renamed into place, as an earlier one may be mapped or listed."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with writing_to(path.parent), open(partial, "wb", opener=_open_privately) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, PRIVATE_FILE)


def _flush_folder(folder: Path) -> None:
    # Windows and some network file systems cannot. After a power cut the checksums then tell.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

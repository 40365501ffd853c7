"""An export is built under a hidden name beside its destination, and renamed when it is whole and checked."""

import errno
import os
import shutil
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fewbits._checkpoints.kept_files import PRIVATE_FILE
from fewbits._file_names import CONFIG
from fewbits._files import NO_ROOM, check_parent
from fewbits._words import size_in_words

_CONVERSION = "conversion.partial"
_SECONDS_BETWEEN_FLUSHES = 1.0


def vacant(path: str | os.PathLike[str], *inputs: object, is_folder: bool) -> Path:
    """An empty folder may stand where a folder is to go. Those `inputs` that are paths are named if in the way."""
    if not os.fspath(path):
        raise ValueError("the output path is empty")
    destination = _resolved(path)
    if destination.exists() and not (is_folder and destination.is_dir() and not any(destination.iterdir())):
        for given in (each for each in inputs if isinstance(each, str | os.PathLike)):
            if os.path.exists(place := _resolved(given)) and place.is_relative_to(destination):
                raise FileExistsError(
                    f"{path} holds the input {given}, which is never overwritten. Name another output."
                )
            if place.is_dir() and destination.is_relative_to(place):
                raise FileExistsError(
                    f"{path} exists inside the input {given}, and is never overwritten. Name another output."
                )
        raise FileExistsError(f"{path} already exists, and is never overwritten. Remove it, or name another output.")
    if os.path.ismount(destination):  # On Windows, Path.is_mount needs Python 3.12.
        raise ValueError(f"{path} is a mount point, which a finished export cannot replace; name a folder inside it")
    if is_folder and not _is_utf8(destination):
        raise ValueError(
            f"the path {destination} is not UTF-8, so safetensors could not open an export there. Name another output."
        )
    check_parent(destination, path)
    return destination


def check_room(destination: Path, size: int, what: str = "the export") -> None:
    if size > (free := shutil.disk_usage(destination.parent).free):
        cause = f"{what} needs {size_in_words(size)}, and the disk has {size_in_words(free)} free"
        raise OSError(errno.ENOSPC, cause, str(destination))


def flush(stage: Path) -> None:
    for path in (path for path in stage.rglob("*") if path.is_file()):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def flushing_meanwhile(stage: Path) -> Iterator[None]:
    """Keep the disk busy while these files are filled, so that the last flush is short.

    Left alone, the system holds gigabytes back. It reports a failed write only once, so an error here is raised.
    """
    is_done = threading.Event()

    def keep_flushing() -> None:
        while not is_done.wait(_SECONDS_BETWEEN_FLUSHES):
            flush(stage)

    with ThreadPoolExecutor(1) as background:
        try:
            flushing = background.submit(keep_flushing)
            yield
        finally:
            is_done.set()
        flushing.result()


def link_or_move(kept: Path, place: Path) -> None:
    """Give a file its place without a copy. Where the file system has links, a failure then does not lose it."""
    try:
        place.hardlink_to(kept)
    except OSError:
        kept.rename(place)


def folder_beside(destination: Path, purpose: str) -> Path:
    return destination.with_name(f".{destination.name[:200]}.fewbits-{purpose}")


@contextmanager
def locked(folder: Path, destination: Path) -> Iterator[None]:
    """Makes the folder, and keeps other runs out. The system frees the lock of a run that is killed."""
    import filelock

    folder.mkdir(exist_ok=True)
    try:
        lock = filelock.FileLock(folder / "lock", timeout=0, mode=PRIVATE_FILE).acquire()
    except filelock.Timeout:
        raise FileExistsError(f"another run is writing {destination}; wait for it, or name another output") from None
    with lock:
        yield


def bytes_in_folder(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def clear_leftovers(destination: Path) -> list[str]:
    """Remove what a killed run had written of this export, and return a note on it."""
    notes = []
    for folder in (_holder(destination), folder_beside(destination, _CONVERSION)):
        if folder.is_dir():
            with locked(folder, destination):
                size = size_in_words(bytes_in_folder(folder))
            shutil.rmtree(folder)
            notes.append(
                f"An earlier run was killed before it finished. Removed the {size} that it left in {folder.name}."
            )
    return notes


@contextmanager
def conversion_folder(destination: Path) -> Iterator[Path]:
    """A folder for the converter's files. The system's temporary one is often too small for a model."""
    folder = folder_beside(destination, _CONVERSION)
    with ExitStack() as afterwards, locked(folder, destination):
        afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


@contextmanager
def staged(destination: Path, files: Sequence[str] | None) -> Iterator[Path]:
    """A folder to fill. It becomes the destination, or else these `files` of it move beside that, the first last.

    Only a kill leaves it behind.
    """
    holder = _holder(destination)
    try:
        with ExitStack() as afterwards, locked(holder, destination):
            afterwards.callback(shutil.rmtree, holder, ignore_errors=True)
            (stage := holder / "export").mkdir()
            yield stage
            flush(stage)
            _move_all(_moves(stage, destination, files))
    except OSError as error:
        if error.errno in NO_ROOM:
            is_elsewhere = error.filename and not Path(error.filename).is_relative_to(holder)
            place = error.filename if is_elsewhere else str(destination)
            raise OSError(error.errno, f"{error.strerror}; nothing was written", place) from None
        raise


def _moves(stage: Path, destination: Path, files: Sequence[str] | None) -> list[tuple[Path, Path]]:
    if files is not None:
        return [(stage / name, vacant(destination.with_name(name), is_folder=False)) for name in reversed(files)]
    if not vacant(destination, is_folder=True).exists():
        return [(stage, destination)]
    # An empty folder is filled, not replaced: it has its permissions, and a shell may be in it.
    return [(path, destination / path.name) for path in sorted(stage.iterdir(), key=lambda path: path.name == CONFIG)]


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    try:
        for built, place in moves:
            built.rename(place)
    except BaseException:
        for built, place in moves:
            with suppress(OSError):
                if not built.exists():
                    place.rename(built)
        raise


def _is_utf8(path: Path) -> bool:
    """Python holds a name's other bytes as surrogates, which no encoding takes."""
    return str(path).encode(errors="ignore").decode() == str(path)


def _holder(destination: Path) -> Path:
    return folder_beside(destination, "export.partial")


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))

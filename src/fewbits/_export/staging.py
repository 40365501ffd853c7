"""An export is built under a hidden name beside its destination, and renamed when it is whole and checked."""

import errno
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from fewbits._files import check_parent
from fewbits._words import size_in_words


def vacant(path: str | os.PathLike[str], *, is_folder: bool) -> Path:
    """An empty folder may stand where a folder is to go."""
    if not os.fspath(path):
        raise ValueError("the output path is empty")
    destination = Path(os.path.realpath(os.path.expanduser(path)))
    if destination.exists() and not (is_folder and destination.is_dir() and not any(destination.iterdir())):
        raise FileExistsError(f"{path} already exists, and is never overwritten. Remove it, or name another output.")
    if destination.is_mount():
        raise ValueError(f"{path} is a mount point, which a finished export cannot replace; name a folder inside it")
    check_parent(destination, path)
    return destination


def check_room(destination: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(destination.parent).free):
        cause = f"the export needs {size_in_words(size)}, and the disk has {size_in_words(free)} free"
        raise OSError(errno.ENOSPC, cause, str(destination))


def flush(stage: Path) -> None:
    for path in (path for path in stage.rglob("*") if path.is_file()):
        with path.open("r+b") as file:
            os.fsync(file.fileno())


@contextmanager
def staged(destination: Path, files: Sequence[str] | None) -> Iterator[Path]:
    """A folder to fill. It becomes the destination, or else these `files` of it move beside that, the first last.

    Only a kill leaves it behind.
    """
    stage = destination.with_name(f".fewbits-{os.urandom(8).hex()}.partial")
    moves = (
        [(stage, destination)] if files is None else [(stage / n, destination.with_name(n)) for n in reversed(files)]
    )
    try:
        stage.mkdir()
        yield stage
        flush(stage)
        for _, place in moves:
            vacant(place, is_folder=files is None)
        with suppress(FileNotFoundError):
            destination.rmdir()
        for built, place in moves:
            built.rename(place)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(error.errno, f"{error.strerror}; nothing was written", str(destination)) from None
        raise
    finally:
        shutil.rmtree(stage, ignore_errors=True)

"""The folder beside an export's destination in which a run on text keeps its finished work."""

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewbits._checkpoints import Checkpoint
from fewbits._version import __version__

#: The command line shows these lines as they come.
LOG = logging.getLogger("fewbits")


class KeptWork:
    def __init__(self, folder: Path) -> None:
        self.folder, self.notes = folder, list[str]()

    def stage(self, name: str, *inputs: object) -> Path:
        """The folder for one stage. What an earlier run left there is kept only if `inputs` were the same."""
        key = hashlib.sha256(repr((__version__, inputs)).encode(errors="backslashreplace")).hexdigest()[:16]
        folder, words = self.folder / f"{name}-{key}", name.replace("_", " ")
        for other in self.folder.glob(f"{name}-*"):
            if other != folder:
                shutil.rmtree(other)
                self._tell(f"The inputs or options have changed since an earlier run, so the {words} starts afresh.")
            elif _holds_files(folder):
                self._tell(f"Resuming the {words} that an earlier run left in {self.folder.name}.")
        if not any(self.folder.glob("*-*")):
            LOG.info(f"Finished work goes to {self.folder}, in case this run is cut off.")
        folder.mkdir(exist_ok=True)
        return folder

    @property
    def nbytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file())

    def _tell(self, line: str) -> None:
        LOG.info(line)
        self.notes.append(line)


def identity_of(checkpoint: Checkpoint) -> object:
    """It changes whenever a file of weights does. Hashing the weights themselves would take minutes."""
    files = [(str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns) for path in checkpoint.files]
    return checkpoint.config, files


@contextmanager
def kept_work(destination: Path) -> Iterator[KeptWork]:
    """Removed on success. Whatever else ends the run is told where the work is, if any was finished."""
    import filelock

    folder = destination.with_name(f".{destination.name[:200]}.fewbits-resume")
    folder.mkdir(exist_ok=True)
    lock = filelock.FileLock(folder / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(f"another run is writing {destination}; wait for it, or name another output") from None
    is_wanted = False
    try:
        yield KeptWork(folder)
    except BaseException as error:
        if is_wanted := any(map(_holds_files, folder.glob("*-*"))):
            error.add_note(f"Finished work is kept in {folder}. Run the same command to go on from there.")
        raise
    finally:
        lock.release()
        if not is_wanted:
            shutil.rmtree(folder, ignore_errors=True)


def _holds_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))

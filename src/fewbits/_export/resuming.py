"""The folder beside an export's destination in which a run on text keeps its finished work."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fewbits._checkpoints import Checkpoint
from fewbits._export.staging import bytes_in_folder, folder_beside, locked
from fewbits._progress import LOG
from fewbits._version import __version__
from fewbits._words import size_in_words

_PURPOSE = "resume"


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
        return bytes_in_folder(self.folder)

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
    folder = folder_beside(destination, _PURPOSE)
    with ExitStack() as afterwards, locked(folder, destination):
        afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
        try:
            yield KeptWork(folder)
        except BaseException as error:
            if any(map(_holds_files, folder.glob("*-*"))):
                afterwards.pop_all()
                error.add_note(f"Finished work is kept in {folder}. Run the same command to go on from there.")
            raise


def unused_work(destination: Path) -> list[str]:
    """For a run without text: a note on what a calibration left for the same destination."""
    if not (folder := folder_beside(destination, _PURPOSE)).is_dir():
        return []
    size = size_in_words(bytes_in_folder(folder))
    return [f"An unfinished calibration left {size} in {folder.name}. A run without --text does not use or remove it."]


def _holds_files(folder: Path) -> bool:
    return any(path.is_file() for path in folder.rglob("*"))

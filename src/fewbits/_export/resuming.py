"""The folder beside an export's destination in which a run on text, or a ladder, keeps its finished work."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.kept_files import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    checksum_of,
    discard_unsound,
    has_finished_work,
)
from fewbits._engines.llama_cpp.lanes import remove_scratch_folders
from fewbits._engines.llama_cpp.process import installed_version, is_installed
from fewbits._export.staging import bytes_in_folder, folder_beside, locked
from fewbits._progress import LOG
from fewbits._version import __version__
from fewbits._words import size_in_words

_PURPOSE = "resume"
#: A ladder without text has its own, so that it leaves an unfinished calibration alone.
_PURPOSE_WITHOUT_TEXT = "ladder"
#: Files that are hashed at once. One thread is slower than a fast disk.
_HASHING_THREADS = 4


class ResumeFolder:
    """A folder for each stage and set of inputs. Each subfolder of those holds one series of `KeptFiles`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes: list[str] = []
        self._from_earlier_runs = [stage for stage in folder.glob("*-*") if has_finished_work(stage)]
        self._opened: set[Path] = set()
        self._model_key: object = None

    def key_of_model(self, source: Checkpoint) -> object:
        """Read every byte of the model, once, to tell whether kept work is for it."""
        if self._model_key is None:
            # Kept work names places in llama.cpp's graph, which another version may build otherwise.
            runs_as = installed_version() if source.gguf is not None and is_installed() else source.config
            self._model_key = runs_as, checksums_of(source.files)
        return self._model_key

    def stage(self, name: str, *inputs: object) -> Path:
        """The folder for one stage. It has what an earlier run finished with the same `inputs`, if that is sound.

        Work for other inputs stays until this run is done: the change may be a mistake.
        """
        (folder,) = self.stages(name, [inputs])
        return folder

    def stages(self, name: str, inputs_of_each: Sequence[object]) -> list[Path]:
        """As `stage`, for one whose parts depend on different inputs, such as each rung's."""
        folders = [self.folder / f"{name}-{_key_of(inputs)}" for inputs in inputs_of_each]
        if self._opened.issuperset(folders):
            return folders
        if not self._opened and not self._from_earlier_runs:
            LOG.info(f"Finished work goes to {self.folder}, in case this run is cut off.")
        self._opened.update(folders)
        words = name.replace("_", " ")

        damaged = set()
        for folder in folders:
            folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
            damaged |= {part.name for part in folder.iterdir() if part.is_dir() and discard_unsound(part)}
        if damaged:
            parts = " and ".join(sorted(damaged))
            self._tell(f"The {parts} that an earlier run kept of the {words} were damaged, and are made again.")

        resumed = [folder for folder in folders if has_finished_work(folder)]
        has_others = any(other.match(f"{name}-*") and other not in folders for other in self._from_earlier_runs)
        if has_others and not damaged and len(resumed) < len(folders):
            what = f"part of the {words}" if resumed else f"the {words}"
            self._tell(f"The inputs or options have changed since an earlier run, so {what} starts afresh.")
        elif resumed:
            self._tell(f"Resuming the {words} that an earlier run left in {self.folder.name}.")
        return folders

    def mark(self, stage: Path, command: object) -> None:
        """Note which command a stage's folder serves, since the stage's own inputs are known only late in a run."""
        (stage / f"for-{_key_of(command)}").touch(PRIVATE_FILE)

    def bytes_marked_for(self, command: object) -> int:
        """Count the work that this command will go on from."""
        return sum(bytes_in_folder(mark.parent) for mark in self.folder.glob(f"*/for-{_key_of(command)}"))

    def _tell(self, line: str) -> None:
        LOG.info(line)
        self.notes.append(line)


def _key_of(inputs: object) -> str:
    return hashlib.sha256(repr((__version__, inputs)).encode(errors="backslashreplace")).hexdigest()[:16]


def digest_of(values: Any) -> str:
    """Take bytes, an array or a tensor."""
    content = values if isinstance(values, bytes) else np.asarray(values).tobytes()
    return hashlib.sha256(content).hexdigest()


def checksums_of(files: Sequence[Path]) -> list[str]:
    """Neither size nor date tells a model from its fine-tune, so this reads every byte."""
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        return list(threads.map(checksum_of, files))


@contextmanager
def resume_folder(destination: Path, *, has_text: bool = True) -> Iterator[ResumeFolder]:
    """Removed on success. Whatever else ends the run is told where the work is, if any was finished."""
    folder = folder_beside(destination, _PURPOSE if has_text else _PURPOSE_WITHOUT_TEXT)
    folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
    # It may be an earlier release's, or a copy. Some file systems have no permissions.
    with suppress(OSError):
        folder.chmod(PRIVATE_FOLDER)
    with ExitStack() as afterwards, locked(folder, destination):
        afterwards.callback(shutil.rmtree, folder, ignore_errors=True)
        remove_scratch_folders(folder)
        try:
            yield ResumeFolder(folder)
        except BaseException as error:
            if has_finished_work(folder):
                afterwards.pop_all()
                error.add_note(f"Finished work is kept in {folder}. Run the same command to go on from there.")
            raise


def unused_work(destination: Path) -> list[str]:
    """For a run without text: a note on what a calibration left for the same destination."""
    if not (folder := folder_beside(destination, _PURPOSE)).is_dir():
        return []
    size = size_in_words(bytes_in_folder(folder))
    return [f"An unfinished calibration left {size} in {folder.name}. A run without --text does not use or remove it."]

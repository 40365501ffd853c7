"""Copying a model's side files."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.local_paths import settings_without_paths
from fewbits._checkpoints.model_card import read_card
from fewbits._checkpoints.model_files import needed_files, side_files
from fewbits._checkpoints.side_files import file_names
from fewbits._file_names import BARK_VOICES, CONFIG, MODEL_CARD, is_loader_file, is_settings_file
from fewbits._files import writing_to
from fewbits._words import first_few

#: Names in a note on what was copied, or was not.
_MOST_LISTED = 60


def copy_side_files(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Return notes on what was copied, and on what stays behind."""
    source = checkpoint.folder
    if source is None:
        return []
    copied = side_files(checkpoint)
    for name in copied:
        copy_file(source / name, folder / name)
    notes = []
    if copied:
        notes.append(f"Copied from the model's folder: {first_few(copied, _MOST_LISTED)}.")
    if checkpoint.config and (left := _left_behind(checkpoint, source, copied)):
        notes.append(f"Not copied from the model's folder: {first_few(left, _MOST_LISTED)}.")
    return notes


@contextmanager
def loader_folder(checkpoint: Checkpoint) -> Iterator[Path]:
    """The tokenizer's files as transformers can read them: it takes neither a path nor JSON that is not plain UTF-8."""
    with tempfile.TemporaryDirectory() as temporary:
        for name in filter(is_loader_file, needed_files(checkpoint)):
            copy_file(Path(checkpoint.folder or "", name), Path(temporary, name))
        yield Path(temporary)


def copy_file(source: Path, destination: Path) -> None:
    with writing_to(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix == ".json":
            destination.write_bytes(_public_json(source))
        else:
            shutil.copyfile(source, destination)


def copied_size(source: Path) -> int:
    return len(_public_json(source)) if source.suffix == ".json" else source.stat().st_size


def _left_behind(checkpoint: Checkpoint, source: Path, copied: list[str]) -> list[str]:
    """A subfolder of which nothing was copied is named as a whole."""
    used = {CONFIG, *copied, *(file.name for file in checkpoint.files)}
    card = read_card(checkpoint)
    if card.text or card.metadata:
        used.add(MODEL_CARD)
    opened = {name.partition("/")[0] for name in copied}
    left = set()
    for name in file_names(source) - used:
        folder, slash, _ = name.partition("/")
        left.add(name if folder in opened else folder + slash)
    return sorted(left)


def _public_json(path: Path) -> bytes:
    """In plain UTF-8, which is all that transformers reads, and without local paths. Otherwise it keeps its bytes."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content))
    has_settings = is_settings_file(path.name) or path.name == BARK_VOICES
    if has_settings and isinstance(settings := json.loads(text), dict):
        public = settings_without_paths(settings)
        if json.dumps(public) != json.dumps(settings):
            text = json.dumps(public, indent=2) + "\n"
    return text.encode()

"""Copying a model's side files."""

import json
import shutil
from pathlib import Path

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.side_files import choose_side_files, file_sizes
from fewbits._file_names import CONFIG, MODEL_CARD
from fewbits._words import first_few


def side_files(checkpoint: Checkpoint) -> list[str]:
    """The files to copy into an export, relative to `checkpoint.folder`. The export writes its own config.json."""
    folder = checkpoint.folder
    return choose_side_files(file_sizes(folder), folder.joinpath) if folder else []


def copy_side_files(checkpoint: Checkpoint, folder: Path) -> None:
    """Copy them unchanged, and add a note to the checkpoint that names what stays behind."""
    source, names = checkpoint.folder, side_files(checkpoint)
    if source is None:
        return
    for name in names:
        copy_file(source / name, folder / name)
    used = {CONFIG, MODEL_CARD, *(name.partition("/")[0] for name in names), *(p.name for p in checkpoint.files)}
    left = sorted(path.name for path in source.iterdir() if path.name not in used and not path.name.startswith("."))
    if left and checkpoint.config:
        checkpoint.notes.append(f"Not copied from the model's folder: {first_few(left, 6)}.")


def copy_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix == ".json":
        destination.write_bytes(_as_utf8(source))
    else:
        shutil.copyfile(source, destination)


def copied_size(source: Path) -> int:
    return len(_as_utf8(source)) if source.suffix == ".json" else source.stat().st_size


def _as_utf8(json_file: Path) -> bytes:
    """transformers cannot read JSON with a byte-order mark or in UTF-16. Plain UTF-8 keeps its bytes."""
    content = json_file.read_bytes()
    return content.decode(json.detect_encoding(content)).encode()

"""The side files of an opened model: those that it is loaded with, and those that an export may copy."""

from pathlib import Path

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.links import is_private, is_stray_link
from fewbits._checkpoints.model_card import files_named_by, read_card
from fewbits._checkpoints.side_files import choose_side_files, file_names, is_licence
from fewbits._file_names import MODEL_CARD, is_vocabulary


def needed_files(checkpoint: Checkpoint) -> list[str]:
    """List the side files that the model is loaded with, and its licences, relative to `checkpoint.folder`."""
    folder = checkpoint.folder
    if folder is None:
        return []
    return choose_side_files(file_names(folder), folder.joinpath)


def side_files(checkpoint: Checkpoint) -> list[str]:
    """List the files to copy into an export, relative to `checkpoint.folder`. It writes its own config and card."""
    if checkpoint.folder is None:
        return []
    names = file_names(checkpoint.folder)
    chosen = set(choose_side_files(names, checkpoint.folder.joinpath))
    chosen.update(files_named_by(read_card(checkpoint), names))
    chosen.discard(MODEL_CARD)
    chosen -= {file.name for file in checkpoint.files}
    return sorted(name for name in chosen if not is_private(checkpoint, name) and not is_stray_link(checkpoint, name))


def check_links(checkpoint: Checkpoint) -> None:
    """Refuse a model that needs a file which an export may not copy."""
    for name in needed_files(checkpoint):
        if not is_licence(name) and is_stray_link(checkpoint, name):
            path = Path(checkpoint.folder or "", name)
            raise ValueError(
                f"{path} is a link to {path.resolve()}, which is no file of the model, so an export does not copy it. "
                "If it is to be published, put a copy in the link's place."
            )


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    """Tell whether an export would have a tokenizer. The vocabulary of a custom one may have any name."""
    names = side_files(checkpoint)
    is_custom = any(name.startswith("token") and name.endswith(".py") for name in names)
    return is_custom or any(map(is_vocabulary, names))

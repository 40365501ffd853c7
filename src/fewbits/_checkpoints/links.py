"""Which links in a model's folder an export may follow. A link may lead to any file that its user can read."""

import os
import re
from pathlib import Path

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.side_files import is_licence
from fewbits._file_names import is_loader_file

#: The hub's cache keeps a repository's files, or those that several share, under their hashes. So does git-annex.
_IN_A_STORE = re.compile(r".*/(models--[^/]+/blobs|blobs/[0-9a-f]{2}|\.git/annex/objects/.*)/[^/]+")
#: A name made of a hash: DVC's and Bazel's, or Nix's "HASH-name".
_HASHED = r"([0-9a-f]{30,}|[0-9a-z]{32}-[^/]+)"
#: The last such name is the store's entry. DVC spreads its entries over folders named by the hash's first two digits.
_STORE_ENTRY = re.compile(rf"(?P<store>.*?)(/[0-9a-f]{{2}})*/{_HASHED}(?!.*/{_HASHED}(/|$))(?P<inside>/.+)?")
#: What Bazel calls any file that it has fetched.
_UNNAMED = ("file", "downloaded")


def is_stray_link(model: Checkpoint, name: str) -> bool:
    """Tell whether a file of the model's folder is a link, or lies behind one, that leads to no file of a model."""
    assert model.folder is not None
    folder = Path(os.path.realpath(model.folder))
    target = Path(os.path.realpath(folder / name))
    # A folder may be nothing but links to the files of another.
    homes = {folder, *(Path(os.path.realpath(file)).parent for file in model.files)}
    if any(target == home / name for home in homes) or _IN_A_STORE.fullmatch(target.as_posix()):
        return False
    if _is_stored_with_the_weights(model, folder, target, name):
        return False
    if target.is_relative_to(folder):
        return not (is_loader_file(target.name) or is_licence(target.name) or target.name == Path(name).name)
    # A fine-tune may share its base model's tokenizer and processor.
    return not (target.name == name and is_loader_file(name))


def _is_stored_with_the_weights(model: Checkpoint, folder: Path, target: Path, name: str) -> bool:
    """Tell whether the weights are links into a content store, and `target` is an entry of the same store."""
    entry = _STORE_ENTRY.fullmatch(target.as_posix())
    # An entry may be a whole folder, such as a training run's, with anything in it.
    if entry is None or (entry["inside"] and target.name not in (Path(name).name, *_UNNAMED)):
        return False
    for file in model.files:
        real = Path(os.path.realpath(file))
        weights = _STORE_ENTRY.fullmatch(real.as_posix())
        if weights and real.parent != folder and weights["store"] == entry["store"]:
            return True
    return False


def is_private(model: Checkpoint, name: str) -> bool:
    """Tell whether a file of the model's folder is one of the user's texts, under any name, or in their folder."""
    assert model.folder is not None
    path = model.folder / name
    for private in filter(os.path.exists, model.private_paths):
        if path.exists() and path.samefile(private):
            return True
        holds_the_model = model.folder.resolve().is_relative_to(private.resolve())
        if path.resolve().is_relative_to(private.resolve()) and not holds_the_model:
            return True
    return False

"""Checkpoints as named tensors that are read only when asked for."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewbits._arrays import as_array
from fewbits._ops.decoding import decoded
from fewbits._sources.checkpoint import Checkpoint, Tensor
from fewbits._sources.folder import read_file, read_folder
from fewbits._sources.hub import is_hub_id, read_hub

__all__ = ["Checkpoint", "Source", "Tensor", "open_source"]

Source = str | os.PathLike[str] | Mapping[str, Any]


def open_source(source: Source, *, whole_model: bool = False) -> Checkpoint:
    """List a source's tensors. Every file's header is checked against its size before this returns.

    With `whole_model`, the hub is asked for the tokenizer too.
    """
    if isinstance(source, Mapping):
        return Checkpoint("arrays in memory", [_in_mapping(source, name) for name in source])
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a source is a path, a hub id or a mapping of names to arrays, not {type(source).__name__}")
    label = os.fspath(source)
    if not label:
        raise ValueError("the source is an empty string; give a file, a folder or a hub id")
    path = Path(os.path.expanduser(label))
    if path.exists():
        checkpoint = read_folder(path, label) if path.is_dir() else read_file(path, label)
    elif isinstance(source, str) and is_hub_id(source):
        checkpoint = read_hub(source, whole_model)
        path = checkpoint.folder or path
    else:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), label)
    checkpoint.reopen = (open_source, path.absolute())
    return checkpoint


def _in_mapping(source: Mapping[str, Any], name: object) -> Tensor:
    if not isinstance(name, str):
        raise TypeError(f"tensor names must be strings, not {name!r}")
    # The value is not kept, since the mapping may load its values on demand.
    value, scale = decoded(source[name])
    if isinstance(value, list):
        raise TypeError(f"{name} must be a NumPy array or a torch tensor, not a list")
    if not hasattr(value, "shape"):  # A state dict may hold anything.
        return Tensor(name, (), "object", lambda: as_array(source[name], name))
    array = as_array(value, name)
    return Tensor(name, array.data.shape, array.dtype, lambda: as_array(decoded(source[name])[0], name), scale)

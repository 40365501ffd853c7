"""Checkpoints as named tensors that are read only when asked for."""

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.decoders.mlx.folder import from_mlx, is_for_mlx
from fewbits._checkpoints.decoders.quantized_weights import with_weights_decoded
from fewbits._checkpoints.files.folder import read_file, read_folder
from fewbits._checkpoints.files.hub import CheckDownload, CheckOutline, is_hub_id, read_hub
from fewbits._checkpoints.files.in_memory import tensor_in
from fewbits._checkpoints.tensor import Tensor

__all__ = ["Checkpoint", "Source", "Tensor", "open_source"]

Source = str | os.PathLike[str] | Mapping[str, Any]


def open_source(
    source: Source,
    *,
    whole_model: bool = False,
    check_outline: CheckOutline | None = None,
    check_download: CheckDownload | None = None,
) -> Checkpoint:
    """List a source's tensors. Every file's header is checked against its size before this returns.

    With `whole_model`, the hub is asked for the tokenizer and the other side files too, the README among them.

    Whoever will export or run the model gives `check_outline`. Before a hub model's weights are downloaded, it is
    called with a checkpoint that has only the config, which it may refuse. A cached copy must then have its tokenizer.

    `check_download` is the last word before weights that are not in the cache are downloaded. It gets their bytes, or 0
    if those are unknown, and a checkpoint without tensors: a model with its side files, or a GGUF without its keys.
    """
    if isinstance(source, Mapping):
        return with_weights_decoded(Checkpoint("arrays in memory", [tensor_in(source, name) for name in source]))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"a source is a path, a hub id or a mapping of names to arrays, not {type(source).__name__}")
    label = os.fspath(source)
    if not label:
        raise ValueError("the source is an empty string; give a file, a folder or a hub id")
    path = Path(os.path.expanduser(label))
    if path.exists():
        checkpoint = read_folder(path, label) if path.is_dir() else read_file(path, label)
    elif isinstance(source, str) and is_hub_id(source):
        checkpoint, path = read_hub(source, whole_model, check_outline, check_download)
    else:
        hint = ". That is a Windows path, and this is not Windows" if "\\" in label and os.name != "nt" else ""
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT) + hint, label)
    checkpoint.reopen = (open_source, path.absolute())
    return from_mlx(checkpoint) if is_for_mlx(checkpoint) else with_weights_decoded(checkpoint)

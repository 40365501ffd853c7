"""Read torch's pickled checkpoints, only ever through its `weights_only` loader, which runs no code from the file."""

import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fewbits._arrays import dtype_name
from fewbits._checkpoints.files import archives
from fewbits._checkpoints.files.in_memory import tensor_in
from fewbits._checkpoints.files.mapping import check_count, stored_tensor
from fewbits._checkpoints.tensor import Tensor
from fewbits._files import DEEPEST
from fewbits._words import cause_of

#: Where a training checkpoint keeps the model, beside an optimizer's state.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "module")
_MAPPED = re.compile(r"b?float\d+|float8_\w+|u?int(8|16|32|64)|bool")


def read_torch(path: Path, *, is_archive: bool) -> list[Tensor]:
    try:
        import torch
    except ImportError:
        raise ImportError(
            f"{path} is a pickled checkpoint, which needs torch: install fewbits with its [torch] extra"
        ) from None
    if torch.__version__ < "2.6":
        raise ImportError(f"{path} is a pickled checkpoint, which torch cannot load safely before 2.6. Upgrade it.")
    if is_archive and (tensors := _mapped(path)) is not None:
        return tensors
    loaded = _named_tensors(path, "cpu")
    return [tensor_in(loaded, name) for name in loaded]


def _mapped(path: Path) -> list[Tensor] | None:
    """Map each tensor of an archive on its own, or return None if one cannot be. torch's mapping would keep all pages.

    Loaded onto the meta device, plain tensors tell where their bytes are.
    """
    with archives.opened(path) as archive:
        size_at = {}
        for name, offset in archives.stored_offsets(archive, path).items():
            size_at[offset] = archive.getinfo(name).file_size
        byte_orders = [archive.open(name).read(8) for name in archive.namelist() if name.endswith("/byteorder")]
    try:
        meta_tensors = _named_tensors(path, "meta")
    except ValueError:  # Some kinds of tensor need their values to be rebuilt.
        return None

    tensors = []
    for name, tensor in meta_tensors.items():
        if not _is_plain(tensor) or b"big" in byte_orders:
            return None
        storage_start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
        skipped = tensor.storage_offset() * tensor.itemsize
        if storage_start not in size_at or skipped + tensor.nbytes > size_at[storage_start]:
            return None
        tensors.append(
            stored_tensor(name, path, storage_start + skipped, tuple(tensor.shape), dtype_name(tensor.dtype))
        )
    return tensors


def _is_plain(tensor: Any) -> bool:
    """Tell whether a torch tensor's bytes are just its values, in C order."""
    torch = sys.modules["torch"]
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided or tensor.is_neg():
        return False
    return _MAPPED.fullmatch(dtype_name(tensor.dtype)) is not None and bool(tensor.is_contiguous())


def _named_tensors(path: Path, device: str) -> dict[str, Any]:
    try:
        # Given a name, torch would choose its reader by the suffix.
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            loaded = sys.modules["torch"].load(file, map_location=device, weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{path} would run code ({needed[1]}), so it is not loaded. Save only its state dict."
            ) from None
        cause = cause_of(error).partition(". ")[0]
        raise ValueError(f"{path} is damaged, or not a checkpoint that torch loads safely: {cause}") from None
    for key in _MODEL_KEYS:
        if isinstance(loaded, Mapping) and isinstance(loaded.get(key), Mapping):
            loaded = loaded[key]
    named = {}
    for count, (name, value) in enumerate(_walk(path, loaded, ())):
        check_count(path, count)
        if sys.modules["torch"].is_tensor(value):
            named[name or path.stem] = value
    return named


def _walk(path: Path, value: Any, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if len(keys) > DEEPEST:
        raise ValueError(f"{path} is nested more than {DEEPEST} deep, which is the limit")
    yield ".".join(keys), value
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _walk(path, item, (*keys, str(key)))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _walk(path, item, (*keys, str(index)))

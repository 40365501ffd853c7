"""Which files of a folder make up a checkpoint, and which reader each one needs."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from fewbits._files import parse_json_object, read_json_object
from fewbits._sources.checkpoint import Checkpoint, Tensor
from fewbits._sources.safetensors_file import is_safetensors, read_safetensors
from fewbits._words import first_few

CONFIG = "config.json"
INDEX_SUFFIX = ".safetensors.index.json"
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")
_COMPANION = re.compile(
    r"((generation_|tokenizer_|(video_)?(pre)?processor_)?config|tokenizer|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(vocab|merges)\.txt|[\w.-]+\.(model|tiktoken)|chat_template\.(jinja|json)|additional_chat_templates/[\w.-]+\.jinja"
)
_FOREIGN = {
    b"version https://git-lfs": "is a Git LFS pointer, not the file itself. Run git lfs pull.",
    b"<": "is a web page, not a checkpoint. Download it again.",
    b"GGUF": "is a GGUF file; fewbits reads safetensors, .npy and .npz.",
    b"\x80": "is not safetensors, .npy or .npz. If it is a pickled checkpoint, save it as safetensors.",
}


def read_file(path: Path, label: str) -> Checkpoint:
    if path.name.endswith(INDEX_SUFFIX):
        return _checkpoint(label, _indexed_tensors(path), path.parent)
    tensors = _tensors_in(path)
    if path.suffix != ".safetensors":
        return Checkpoint(label, tensors)
    checkpoint = _checkpoint(label, tensors, path.parent)
    # transformers would load the folder's own model, not a file that only lies in it.
    return checkpoint if path.name == "model.safetensors" else replace(checkpoint, folder=None)


def read_folder(folder: Path, label: str, names: Collection[str] | None = None) -> Checkpoint:
    """`names` limits the files that are considered."""
    if names is None:
        names = [path.name for path in folder.iterdir() if not path.is_dir()]
    chosen = checkpoint_files(names, label)
    if not chosen:
        chosen = sorted(name for name in names if name.endswith((".npy", ".npz")) and not name.startswith("."))
    if not chosen:
        inside = sorted({path.parent.name for path in folder.glob("*/*.safetensors")})
        hint = f"; name one of its subfolders: {first_few(inside)}" if inside else ""
        raise FileNotFoundError(f"{label} holds no safetensors, .npy or .npz file{hint}")
    if chosen[0].endswith(INDEX_SUFFIX):
        return read_file(folder / chosen[0], label)

    homes: dict[str, str] = {}
    tensors = []
    for name in chosen:
        for tensor in _tensors_in(folder / name):
            if homes.setdefault(tensor.name, name) != name:
                raise ValueError(f"{label} has {tensor.name} in both {homes[tensor.name]} and {name}; name one file")
            tensors.append(tensor)
    checkpoint = _checkpoint(label, tensors, folder)
    if others := sorted(name for name in names if name.endswith(".safetensors") and name not in chosen):
        checkpoint.notes.append(f"Read {first_few(chosen)}, and not {first_few(others)}.")
    return checkpoint


def checkpoint_files(names: Collection[str], label: str) -> list[str]:
    """Of the files in a folder: the one index, or else the safetensors files that count."""
    names = [name for name in names if "/" not in name and not name.startswith(".")]
    for usual in (f"model{INDEX_SUFFIX}", "model.safetensors"):
        if usual in names:
            return [usual]
    indexes = sorted(name for name in names if name.endswith(INDEX_SUFFIX))
    if len(indexes) > 1:
        raise ValueError(f"{label} has several shard indexes; name one of {first_few(indexes)}")
    chosen = indexes or sorted(name for name in names if name.endswith(".safetensors"))
    for prefix, suffix, total in sorted({shard.group(1, 3, 4) for shard in map(_SHARD.fullmatch, chosen) if shard}):
        # Some writers count from 0.
        first = 0 if f"{prefix}00000{suffix}" in names else 1
        for name in (f"{prefix}{number:05}{suffix}" for number in range(first, first + int(total))):
            if name not in names:
                raise FileNotFoundError(f"{label} lacks the shard {name}")
    return chosen


def is_companion(name: str) -> bool:
    """Whether a file beside the weights is needed to run them: a configuration, the tokenizer or a chat template."""
    return _COMPANION.fullmatch(name) is not None


def shards_of(index: Path) -> dict[str, list[str]]:
    """Each shard's file name, with the tensors that the index says it holds."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise ValueError(f"{index} has no weight_map from tensor names to files")
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        shards.setdefault(shard, []).append(name)
    for shard in shards:
        if PureWindowsPath(shard).anchor or ".." in PureWindowsPath(shard).parts:
            raise ValueError(f"{index} points outside its folder, to {shard}")
    return shards


def _indexed_tensors(index: Path) -> list[Tensor]:
    tensors = []
    for shard, names in shards_of(index).items():
        if not (index.parent / shard).is_file():
            raise FileNotFoundError(f"the shard {shard} is missing, though {index} lists it")
        held = {tensor.name: tensor for tensor in _tensors_in(index.parent / shard)}
        if missing := [name for name in names if name not in held]:
            raise ValueError(f"{index} says that {shard} holds {first_few(missing)}, but it does not")
        tensors += [held[name] for name in names]
    return tensors


def _tensors_in(path: Path) -> list[Tensor]:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so it cannot be memory-mapped")
    with path.open("rb") as file:
        head = file.read(64)
    if is_safetensors(head):
        return read_safetensors(path)
    if head.startswith((b"\x93NUMPY", b"PK")):
        from fewbits._sources.numpy_files import read_npy, read_npz

        return read_npz(path) if head.startswith(b"PK") else read_npy(path)
    if len(head) <= 8 and (not head or path.suffix in (".safetensors", ".npy", ".npz")):
        raise ValueError(f"{path} is {'cut short' if head else 'empty'}. Copy it again.")
    if head[4:8] == b"CIR0":
        raise ValueError(f"{path} is a Circle model, which fewbits cannot run. Compare visq's dump folders instead.")
    causes = (cause for start, cause in _FOREIGN.items() if head.lstrip().startswith(start))
    raise ValueError(f"{path} {next(causes, 'is not a safetensors, .npy or .npz file.')}")


def _checkpoint(label: str, tensors: list[Tensor], folder: Path) -> Checkpoint:
    config: dict[str, Any] = {}
    notes = []
    if (folder / CONFIG).is_file():
        try:
            config = parse_json_object((folder / CONFIG).read_bytes(), CONFIG)
        except (OSError, ValueError) as error:
            notes.append(f"Went on without the model's configuration: {error}.")
    return Checkpoint(label, tensors, config, notes, folder=folder)

"""Choose the files of a folder that make up a checkpoint, and read them."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.by_content import KINDS, read_one
from fewbits._checkpoints.files.mapping import check_count, check_inside
from fewbits._checkpoints.tensor import Tensor
from fewbits._file_names import CONFIG, QUANTIZER_CONFIGS, is_adapter_weights, is_training_state
from fewbits._files import read_json_object
from fewbits._words import first_few

INDEX_SUFFIX = ".safetensors.index.json"
_INDEX_SUFFIXES = (INDEX_SUFFIX, ".bin.index.json")
#: The names that transformers looks for, in its order.
USUAL = (f"model{INDEX_SUFFIX}", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")
#: Where a repository that has only ONNX models keeps the plain one.
USUAL_ONNX = "onnx/model.onnx"
_SHARD = re.compile(r"(?P<prefix>.*-)\d{5}(?P<suffix>-of-(?P<total>\d{5})\.safetensors)")
_NUMPY_SUFFIXES = (".npy", ".npz")
#: Without safetensors, a folder is read as the first of these kinds that it has.
_OTHER_KINDS = (_NUMPY_SUFFIXES, (".gguf",), (".onnx",), (".pt", ".pth", ".bin"))
_LATER_SPLIT = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


def read_file(path: Path, label: str) -> Checkpoint:
    if is_index(path.name):
        return _with_config(_read_indexed(path, label), path.parent)
    checkpoint = read_one(path, label)
    checkpoint = replace(checkpoint, files=checkpoint.files or [path])
    if path.suffix != ".safetensors" and path.name not in USUAL:
        return checkpoint
    # transformers would load the folder's own model, not a file that only lies in it.
    folder = path.parent if path.name in USUAL else None
    return replace(_with_config(checkpoint, path.parent), folder=folder)


def read_folder(folder: Path, label: str, names: Collection[str] | None = None) -> Checkpoint:
    """Read the folder's model. If `names` is given, only those files are considered."""
    if names is None:
        names = [path.name for path in folder.iterdir() if not path.is_dir()]
    chosen = checkpoint_files(names, label)
    if not chosen and (folder / USUAL_ONNX).is_file():
        return read_file(folder / USUAL_ONNX, label)
    if not chosen:
        raise _no_model_error(folder, label)
    if is_index(chosen[0]) or chosen[0].endswith((".gguf", ".onnx")):
        return read_file(folder / chosen[0], label)

    file_of: dict[str, str] = {}
    tensors = []
    for name in chosen:
        for tensor in read_one(folder / name, label).tensors:
            first_file = file_of.setdefault(tensor.name, name)
            if first_file != name:
                raise ValueError(f"{label} has {tensor.name} in both {first_file} and {name}; name one file")
            tensors.append(tensor)
    checkpoint = _with_config(Checkpoint(label, tensors, files=[folder / name for name in chosen]), folder)
    if others := sorted(name for name in names if name.endswith(".safetensors") and name not in chosen):
        checkpoint.notes.append(f"Read {first_few(chosen)}, and not {first_few(others)}.")
    return checkpoint


def _no_model_error(folder: Path, label: str) -> FileNotFoundError:
    subfolders: set[str] = set()
    for suffix in ("safetensors", "gguf", "onnx"):
        subfolders.update(path.parent.name for path in folder.glob(f"*/*.{suffix}"))
    hint = f"; name one of its subfolders: {first_few(sorted(subfolders))}" if subfolders else ""
    return FileNotFoundError(f"{label} holds no {KINDS} file{hint}")


def checkpoint_files(names: Collection[str], label: str) -> list[str]:
    """Choose among a folder's files: the shard index if there is one, or else the files that hold the tensors."""
    names = [name for name in names if "/" not in name and not name.startswith(".") and not is_training_state(name)]
    # An adapter counts only where there is no model beside it.
    without_adapters = [name for name in names if not is_adapter_weights(name)]
    return _model_files(without_adapters, label) or _model_files(names, label)


def _model_files(names: list[str], label: str) -> list[str]:
    for usual in USUAL[:2]:
        if usual in names:
            return [usual]
    indexes = sorted(name for name in names if name.endswith(INDEX_SUFFIX))
    if len(indexes) > 1:
        raise ValueError(f"{label} has several shard indexes; name one of {first_few(indexes)}")
    if indexes:
        return indexes
    if safetensors := sorted(name for name in names if name.endswith(".safetensors")):
        _check_no_shard_is_missing(safetensors, label)
        return safetensors
    for usual in USUAL[2:]:
        if usual in names:
            return [usual]
    return _other_files(names, label)


def _check_no_shard_is_missing(names: list[str], label: str) -> None:
    series = set()
    for name in names:
        if shard := _SHARD.fullmatch(name):
            series.add((shard["prefix"], shard["suffix"], int(shard["total"])))
    for prefix, suffix, total in sorted(series):
        # Some writers count from 0.
        first = 0 if f"{prefix}00000{suffix}" in names else 1
        for number in range(first, first + total):
            name = f"{prefix}{number:05}{suffix}"
            if name not in names:
                raise FileNotFoundError(f"{label} lacks the shard {name}")


def _other_files(names: list[str], label: str) -> list[str]:
    for suffixes in _OTHER_KINDS:
        found = sorted(name for name in names if name.endswith(suffixes) and not _LATER_SPLIT.search(name))
        # NumPy's files are read together. A file of any other kind is a model of its own.
        if len(found) > 1 and suffixes != _NUMPY_SUFFIXES:
            source = label.partition("@")[0].rstrip("/")
            raise ValueError(f"{label} has several models; name one, as in {source}/{found[0]}")
        if found:
            return found
    return []


def is_index(name: str) -> bool:
    return name.endswith(_INDEX_SUFFIXES)


def shards_of(index: Path) -> dict[str, list[str]]:
    """Map each shard's file name to the tensors that the index says it holds."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise ValueError(f"{index} has no weight_map from tensor names to files")
    check_count(index, len(weight_map))
    if not weight_map:
        raise ValueError(f"{index} lists no tensors. Download it again.")
    shards: dict[str, list[str]] = {}
    for name, shard in weight_map.items():
        shards.setdefault(shard, []).append(name)
    for shard in shards:
        check_inside(index, shard)
    return shards


def _read_indexed(index: Path, label: str) -> Checkpoint:
    """Read every tensor of each shard, even those that the index does not list, as transformers does."""
    shards = shards_of(index)
    listed = {name for names in shards.values() for name in names}
    unlisted: dict[str, str] = {}
    tensors: list[Tensor] = []
    for shard, names in shards.items():
        if not (index.parent / shard).is_file():
            raise FileNotFoundError(f"the shard {shard} is missing, though {index} lists it")
        held = {tensor.name: tensor for tensor in read_one(index.parent / shard, shard).tensors}
        if missing := [name for name in names if name not in held]:
            raise ValueError(f"{index} says that {shard} holds {first_few(missing)}, but it does not")
        extra = [name for name in held if name not in listed]
        for name in extra:
            if unlisted.setdefault(name, shard) != shard:
                raise ValueError(
                    f"{name} is in both {unlisted[name]} and {shard}, and {index} does not say which counts. "
                    "Add it to the weight_map."
                )
        tensors += [held[name] for name in (*names, *extra)]
    return Checkpoint(label, tensors, files=[index, *(index.parent / shard for shard in shards)])


def _with_config(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    checkpoint.folder = folder
    try:
        if (folder / CONFIG).is_file():
            checkpoint.config = read_json_object(folder / CONFIG, CONFIG)
        for name, method in QUANTIZER_CONFIGS.items():
            if checkpoint.config and not checkpoint.config.get("quantization_config") and (folder / name).is_file():
                settings = read_json_object(folder / name, name)
                checkpoint.config["quantization_config"] = {"quant_method": method} | settings
    except (OSError, ValueError) as error:
        checkpoint.notes.append(f"Went on without the model's configuration: {str(error).removesuffix('.')}.")
    return checkpoint

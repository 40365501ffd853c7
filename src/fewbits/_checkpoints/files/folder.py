"""Which files of a folder make up a checkpoint."""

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
_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.safetensors)")
#: Without safetensors, the first of these kinds that a folder has. The files of one kind are read together if True.
_OTHER_KINDS = {(".npy", ".npz"): True, (".gguf",): False, (".onnx",): False, (".pt", ".pth", ".bin"): False}
_LATER_SPLIT = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$")


def read_file(path: Path, label: str) -> Checkpoint:
    if is_index(path.name):
        return _with_config(_read_indexed(path, label), path.parent)
    checkpoint = read_one(path, label)
    checkpoint = replace(checkpoint, files=checkpoint.files or [path])
    if path.suffix != ".safetensors" and path.name not in USUAL:
        return checkpoint
    # transformers would load the folder's own model, not a file that only lies in it.
    return replace(_with_config(checkpoint, path.parent), folder=path.parent if path.name in USUAL else None)


def read_folder(folder: Path, label: str, names: Collection[str] | None = None) -> Checkpoint:
    """`names` limits the files that are considered."""
    if names is None:
        names = [path.name for path in folder.iterdir() if not path.is_dir()]
    chosen = checkpoint_files(names, label)
    if not chosen and (folder / USUAL_ONNX).is_file():
        return read_file(folder / USUAL_ONNX, label)
    if not chosen:
        inside = sorted(
            {path.parent.name for kind in ("safetensors", "gguf", "onnx") for path in folder.glob(f"*/*.{kind}")}
        )
        hint = f"; name one of its subfolders: {first_few(inside)}" if inside else ""
        raise FileNotFoundError(f"{label} holds no {KINDS} file{hint}")
    if is_index(chosen[0]) or chosen[0].endswith((".gguf", ".onnx")):
        return read_file(folder / chosen[0], label)

    homes: dict[str, str] = {}
    tensors = []
    for name in chosen:
        for tensor in read_one(folder / name, label).tensors:
            if homes.setdefault(tensor.name, name) != name:
                raise ValueError(f"{label} has {tensor.name} in both {homes[tensor.name]} and {name}; name one file")
            tensors.append(tensor)
    checkpoint = _with_config(Checkpoint(label, tensors, files=[folder / name for name in chosen]), folder)
    if others := sorted(name for name in names if name.endswith(".safetensors") and name not in chosen):
        checkpoint.notes.append(f"Read {first_few(chosen)}, and not {first_few(others)}.")
    return checkpoint


def checkpoint_files(names: Collection[str], label: str) -> list[str]:
    """Of the files in a folder: the one index, or else the files that count."""
    names = [name for name in names if "/" not in name and not name.startswith(".") and not is_training_state(name)]
    # An adapter counts only where there is no model beside it.
    return _model_files([name for name in names if not is_adapter_weights(name)], label) or _model_files(names, label)


def _model_files(names: list[str], label: str) -> list[str]:
    for usual in USUAL[:2]:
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
    return chosen or [usual for usual in USUAL if usual in names][:1] or _other_files(names, label)


def _other_files(names: list[str], label: str) -> list[str]:
    for suffixes, go_together in _OTHER_KINDS.items():
        if found := sorted(name for name in names if name.endswith(suffixes) and not _LATER_SPLIT.search(name)):
            if len(found) > 1 and not go_together:
                raise ValueError(
                    f"{label} has several models; name one, as in {label.partition('@')[0].rstrip('/')}/{found[0]}"
                )
            return found
    return []


def is_index(name: str) -> bool:
    return name.endswith(_INDEX_SUFFIXES)


def shards_of(index: Path) -> dict[str, list[str]]:
    """Each shard's file name, with the tensors that the index says it holds."""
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
    """Every tensor of each shard that the index names, as transformers loads them, even those that it does not list."""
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

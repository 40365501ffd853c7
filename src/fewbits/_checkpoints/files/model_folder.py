"""Check that a checkpoint is a whole model with sound side files."""

import re
from collections.abc import Collection
from pathlib import Path

from fewbits._architectures import Role, is_buffer
from fewbits._architectures.completeness import missing_parts
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.files.folder import is_index, shards_of
from fewbits._checkpoints.files.safetensors_file import read_safetensors
from fewbits._checkpoints.model_files import needed_files
from fewbits._file_names import ADAPTER_CONFIG, CONFIG, SENTENCE_MODULES, is_adapter_weights, is_loader_file, is_weights
from fewbits._files import check_not_a_stand_in, read_json, read_json_object
from fewbits._words import first_few

_SHARD = re.compile(r"(.*)-\d+-of-(\d+)\.(safetensors|bin)")
_LORA_WEIGHT = re.compile(r"(.*)\.lora[._](A|B|down|up)(\.\w+)?\.weight")
#: What only pretraining reads: the stand-ins for masked input, and the head that judges a pair of sentences.
_FOR_PRETRAINING = re.compile(r"(^|\.)(masked_spec_embed|mask_tokens?|mask_emb|seq_relationship)(\.|$)")
#: The classes whose head reads the pooler.
_POOLING_CLASS = re.compile(r"For(SequenceClassification|MultipleChoice)")
_HOW_TO_MERGE = (
    "PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(folder); "
    "AutoTokenizer.from_pretrained(base.name_or_path).save_pretrained(folder)"
)


def check_whole_model(checkpoint: Checkpoint) -> None:
    """Refuse what `analyze` can read, but cannot be exported or run: a shard, an adapter, or damaged side files."""
    _check_no_adapter_tensors(checkpoint)
    _check_all_shards_were_read(checkpoint)
    folder = checkpoint.folder
    config_folder = folder
    if config_folder is None:
        # A safetensors file under any name takes the config.json beside it.
        config_folder = next((path.parent for path in checkpoint.files if path.suffix == ".safetensors"), None)
    if config_folder and (config_folder / CONFIG).exists():
        _check_side_file(config_folder, CONFIG)
    if folder:
        check_no_adapter_files([path.name for path in folder.iterdir()], checkpoint.label)
        for name in needed_files(checkpoint):
            _check_side_file(folder, name)


def check_no_missing_projections(checkpoint: Checkpoint) -> None:
    settings = checkpoint.gguf or checkpoint.config
    if settings and (missing := missing_parts(checkpoint.architecture, checkpoint.shapes, settings)):
        raise _incomplete(checkpoint.label, missing)


def check_loaded_whole(checkpoint: Checkpoint, lacking: Collection[str]) -> None:
    """Refuse a model that needs one of the `lacking` tensors, which transformers did not find and drew at random.

    A model may be saved without a part that it is not used for: a pooler, a whole tower, or an embedding model's head.
    """
    role = checkpoint.architecture.role
    spare = set()
    if Role.VISION not in map(role, checkpoint):
        spare.add(Role.VISION)
    is_for_embeddings = checkpoint.folder is not None and (checkpoint.folder / SENTENCE_MODULES).is_file()
    if is_for_embeddings or not checkpoint.config.get("architectures"):
        spare.add(Role.HEAD)
    reads_pooler = _POOLING_CLASS.search(str(checkpoint.config.get("architectures"))) is not None

    def changes_the_output(name: str) -> bool:
        if is_buffer(name) or _FOR_PRETRAINING.search(name):
            return False
        if "pooler" in name:
            return reads_pooler
        return role(re.sub(r"\.bias$", ".weight", name)) not in spare

    if needed := sorted(filter(changes_the_output, lacking)):
        raise _incomplete(checkpoint.label, needed)


def _incomplete(label: str, missing: list[str]) -> ValueError:
    return ValueError(
        f"{label} lacks {first_few(missing, 2)}, or has another shape there than its config gives, so no runtime would "
        "run it rightly. Download or save the model again."
    )


def check_no_adapter_files(names: Collection[str], label: str) -> None:
    """Refuse a folder or a hub repository whose files, `names`, include a PEFT adapter."""
    adapter = next(filter(is_adapter_weights, names), None)
    if adapter is None or ADAPTER_CONFIG not in names:
        return
    if CONFIG not in names:
        raise _adapter_error(label, adapter)
    # transformers applies the adapter if peft is installed, and ignores it if not.
    raise ValueError(
        f"{label} holds both a model and an adapter ({adapter}), so it is unclear which is meant. For the model alone, "
        f"use a folder without {ADAPTER_CONFIG}. Or merge the two: {_HOW_TO_MERGE}"
    )


def _check_no_adapter_tensors(checkpoint: Checkpoint) -> None:
    for path in checkpoint.files:
        if is_adapter_weights(path.name):
            raise _adapter_error(checkpoint.label, path.name)
    for name in checkpoint:
        lora = _LORA_WEIGHT.fullmatch(name)
        # A model with code of its own may keep adapters inside it, as Phi-4-multimodal does.
        is_built_in = lora and "auto_map" in checkpoint.config and f"{lora[1]}.base_layer.weight" in checkpoint
        if name.startswith("base_model.model.") or (lora and not is_built_in):
            raise _adapter_error(checkpoint.label, name)


def _adapter_error(label: str, evidence: str) -> ValueError:
    return ValueError(
        f"{label} is a LoRA or other PEFT adapter ({evidence}), not a whole model. "
        f"Merge it into its base model first: {_HOW_TO_MERGE}"
    )


def _check_all_shards_were_read(checkpoint: Checkpoint) -> None:
    if not checkpoint.files:
        return
    first = checkpoint.files[0]
    names = {path.name for path in checkpoint.files}
    if is_index(first.name):
        single = first.with_name("model.safetensors")
        if single.is_file() and single.name not in names:
            raise ValueError(
                f"{first.parent} has both {single.name}, which transformers loads, and the shards of {first.name}. "
                "Remove whichever is stale."
            )
        return
    count = _shard_count(first)
    if len(names) < count:
        raise ValueError(f"{first} is only one of a model's {count} shards. Give the folder that has them all.")


def _shard_count(path: Path) -> int:
    """Return how many shards the file's model has, going by its name or by an index beside it."""
    if shard := _SHARD.fullmatch(path.name):
        return int(shard[2])
    count = 1
    for index in path.parent.glob(f"*{path.suffix}.index.json"):
        if is_index(index.name):
            shards = shards_of(index)
            if path.name in shards:
                count = len(shards)
    return count


def _check_side_file(folder: Path, name: str) -> None:
    path = folder / name
    if path.suffix == ".json":
        if is_loader_file(name):
            read_json_object(path)
        else:
            read_json(path)
        return
    with path.open("rb") as file:
        head = file.read(64)
    check_not_a_stand_in(head, path, may_start_with_a_tag=True)
    if not head and (is_loader_file(name) or is_weights(name)):
        raise ValueError(f"{path} is empty. Download it again.")
    is_sentencepiece = is_loader_file(name) and head[:1] == head[2:3] == b"\n" and path.suffix in (".model", ".spm")
    if is_sentencepiece and _ends_early(path):
        raise ValueError(f"{path} is cut short. Download it again.")
    if path.suffix == ".safetensors":
        read_safetensors(path)
    elif path.suffix == ".jinja" or name in ("vocab.txt", "merges.txt"):
        try:
            path.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise ValueError(f"{path} is cut short or is not UTF-8. Download it again, or save it as UTF-8.") from None


def _ends_early(sentencepiece_model: Path) -> bool:
    """It is a protobuf: fields of a tag byte, a varint length and a body. The pieces come first, then the settings."""
    content = sentencepiece_model.read_bytes()
    position = 0
    tag = 0
    while position < len(content):
        tag = content[position]
        length = 0
        if tag & 0x87 != 2:  # Not such a field, so nothing can be told.
            return False
        for size, byte in enumerate(content[position + 1 : position + 6], 1):
            length |= (byte & 0x7F) << (7 * (size - 1))
            if byte < 0x80:
                break
        else:
            return True
        position += 1 + size + length
    ends_among_the_pieces = tag == content[0]
    return position > len(content) or ends_among_the_pieces

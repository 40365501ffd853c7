"""A model's folder as the converter may see it.

For some families it asks transformers to trust the model's code. So the view has no code, nor a setting that names any.
"""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.folder import INDEX_SUFFIX, USUAL
from fewbits._checkpoints.local_paths import settings_without_paths
from fewbits._checkpoints.model_card import read_card
from fewbits._checkpoints.model_files import side_files
from fewbits._file_names import CONFIG, MODEL_CARD, QUANTIZER_CONFIGS, SENTENCE_MODULES, is_settings_file, is_weights
from fewbits._files import read_json_object
from fewbits._targets.copying import copy_file

#: These name classes in the model's code or in another repository's, or another config that may.
_NAMING_CODE = ("auto_map", "custom_pipelines", "configuration_files")
#: The converter knows Granite's layers only by the names that transformers 4 saved.
_GRANITE_LAYERS = {"full_attention": "attention", "linear_attention": "mamba"}


class View(NamedTuple):
    folder: Path
    #: Whether the model names a tokenizer class of its own, which the view does not have.
    lacks_tokenizer_code: bool


@contextmanager
def view_of(source: Checkpoint, private: Iterable[str | os.PathLike[str]]) -> Iterator[View]:
    """Yield a folder of links to the weights, and copies of what an export may publish of the other files."""
    # The gguf package is slow to import.
    from fewbits._targets.gguf.origin import model_name

    folder = source.folder
    if folder is None:
        raise ValueError(f"llama.cpp's converter reads a whole folder, so give the one that holds {source.label}")
    source = replace(source, private_paths=tuple(Path(os.path.expanduser(name)).absolute() for name in private))
    quantizer_configs = [name for name in QUANTIZER_CONFIGS if (folder / name).is_file()]
    with tempfile.TemporaryDirectory(prefix="fewbits-") as temporary:
        # The converter names the model after its folder.
        view = Path(temporary, model_name(source) or "model")
        view.mkdir()
        for name, path in _weights_of(source, folder).items():
            _link(path, view / name)
        for name in (CONFIG, *quantizer_configs, *side_files(source)):
            _add_side_file(folder / name, view / name)
        (view / MODEL_CARD).write_text(_card_of(source), encoding="utf-8")
        yield View(view, _has_tokenizer_code(folder))


def _has_tokenizer_code(folder: Path) -> bool:
    for name in (CONFIG, "tokenizer_config.json"):
        classes = read_json_object(folder / name).get("auto_map") if (folder / name).is_file() else None
        if isinstance(classes, list) or (isinstance(classes, dict) and "AutoTokenizer" in classes):
            return True
    return False


def _weights_of(source: Checkpoint, folder: Path) -> dict[str, Path]:
    """Give the files by the names that the converter looks for, which are transformers' own."""
    files = {path.relative_to(folder).as_posix(): path for path in source.files}
    if not files or source.files[0].name in USUAL:
        return files
    first, *others = files
    if first.endswith(INDEX_SUFFIX):
        return {USUAL[0]: files[first]} | {name: files[name] for name in others}
    if first.endswith(".safetensors"):
        return {f"model-{number:05}.safetensors": path for number, path in enumerate(source.files)}
    raise ValueError(f"llama.cpp's converter reads safetensors and pytorch_model.bin, and {source.label} has {first}")


def _add_side_file(path: Path, place: Path) -> None:
    if path.suffix == ".py":
        return
    place.parent.mkdir(parents=True, exist_ok=True)
    if is_settings_file(path.name) and path.name != SENTENCE_MODULES:
        settings = _without_code(settings_without_paths(read_json_object(path)))
        if settings.get("model_type") == "granitemoehybrid" and isinstance(settings.get("layer_types"), list):
            settings["layer_types"] = [_GRANITE_LAYERS.get(str(kind), kind) for kind in settings["layer_types"]]
        place.write_text(json.dumps(settings), encoding="utf-8")
    elif is_weights(path.name):
        _link(path, place)
    else:
        copy_file(path, place)


def _without_code(settings: Any) -> Any:
    if isinstance(settings, list):
        return [_without_code(each) for each in settings]
    if isinstance(settings, dict):
        return {key: _without_code(value) for key, value in settings.items() if key not in _NAMING_CODE}
    return settings


def _card_of(source: Checkpoint) -> str:
    """The converter takes the licence and the base models from it, and tells a reranker by its text."""
    import yaml

    from fewbits._targets.gguf.origin import origin_fields

    card = read_card(source)
    return f"---\n{yaml.safe_dump(origin_fields(source, card))}---\n{card.text}"


def _link(path: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        place.symlink_to(path.resolve())
    except OSError:  # On Windows that takes a privilege.
        place.hardlink_to(path.resolve())

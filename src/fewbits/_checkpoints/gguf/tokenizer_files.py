"""A folder's tokenizer as transformers builds it, which is not always what its tokenizer.json says."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.copying import copy_file, side_files
from fewbits._file_names import is_loader_file
from fewbits._files import read_json_object
from fewbits._words import cause_of

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def load_tokenizer(source: Checkpoint, folder: Path, settings: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """With the names of its special tokens, under the keys of `settings`, which is tokenizer_config.json."""
    # Where transformers is absent or cannot load it, the files decide.
    with suppress(Exception):
        return _from_transformers(source, folder)
    if not (folder / "tokenizer.json").is_file():
        raise FileNotFoundError(
            f"gguf needs the model's tokenizer.json, which {source.label} lacks. With the [torch] extra, other forms "
            "that transformers loads will do."
        )
    described = json.dumps(read_json_object(folder / "tokenizer.json"))
    try:
        tokenizer = Tokenizer.from_str(described)
    except Exception as error:  # It raises nothing narrower.
        raise ValueError(f"the tokenizer.json of {source.label} is damaged: {cause_of(error)}") from None
    listed = settings.get("added_tokens_decoder") or {
        number: {"content": text} for text, number in optional_json(folder / "added_tokens.json").items()
    }
    for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
        tokenizer.add_tokens([AddedToken(token["content"], **{flag: token[flag] for flag in _FLAGS if flag in token})])
    return tokenizer, settings


def _from_transformers(source: Checkpoint, folder: Path) -> tuple[Tokenizer, dict[str, Any]]:
    import transformers

    from fewbits._architectures import meta_model

    with tempfile.TemporaryDirectory() as clean, meta_model.quietly():
        for name in filter(is_loader_file, side_files(source)):
            copy_file(folder / name, Path(clean, name))
        config = meta_model.parsed_config(source.config)
        loaded = transformers.AutoTokenizer.from_pretrained(clean, config=config, trust_remote_code=False)
    # With no files to go by, transformers makes a tokenizer of nothing but special tokens.
    if loaded.backend_tokenizer.get_vocab_size(with_added_tokens=False) <= len(loaded.all_special_tokens):
        raise FileNotFoundError
    return loaded.backend_tokenizer, loaded.special_tokens_map

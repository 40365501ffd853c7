"""The `fewbits quantize` commands that the advice prints."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from fewbits._text.names import GivenText, names_in

#: What `quantize` takes if it is given no other.
_USUAL_SAMPLES = 16
_USUAL_SEQ_LEN = 512
#: The end of a GGUF's name that is not its model's: the type, the part of a split, and the suffix.
_GGUF_ENDING = re.compile(r"([-._](b?f16|f32|i?q\d\w*))?(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
#: The names that transformers gives the weights of every model.
_FILE_OF_A_FOLDER = re.compile(r"(model\.safetensors|pytorch_model\.bin)(\.index\.json)?")


def quantize_command(source: str, flags: Sequence[str], name: str, suffix: str) -> str:
    """Return the command for a POSIX shell. Those for one source and the same `flags` differ only from `-f` on."""
    model = _model_name(source)
    output = f"{model}-{name}{suffix}"
    if output.lower() == Path(source).name.lower():  # Some file systems ignore case.
        output = f"{model}-fewbits-{name}{suffix}"
    if source.startswith("-"):
        source = f"./{source}"
    return shlex.join(["fewbits", "quantize", source, *flags, "-f", name, "-o", output])


def selection_flags(include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    flags = []
    for glob in include:
        flags += flag("--include", glob)
    for glob in exclude:
        flags += flag("--exclude", glob)
    return flags


def text_flags(text: GivenText, samples: int, seq_len: int, seed: int) -> list[str]:
    """Strings and rows that were given in Python have no name, so FILE stands for them."""
    flags = []
    for name in names_in(text) or ["FILE"]:
        flags += flag("--text", name)
    if samples != _USUAL_SAMPLES:
        flags += flag("--samples", samples)
    if seq_len != _USUAL_SEQ_LEN:
        flags += flag("--seq-len", seq_len)
    if seed:
        flags += flag("--seed", seed)
    return flags


def flag(option: str, value: str | os.PathLike[str] | int) -> list[str]:
    """A value that starts with a dash would be read as another option, unless it is joined to its own."""
    word = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    return [f"{option}={word}"] if word.startswith("-") else [option, word]


def _model_name(source: str) -> str:
    path = os.path.expanduser(source)
    if not os.path.exists(path):
        path = source.partition("@")[0]  # A hub id, without its revision.
    place = Path(os.path.abspath(path))
    if _FILE_OF_A_FOLDER.fullmatch(place.name):
        place = place.parent
    name = _GGUF_ENDING.sub("", place.name).removesuffix(".safetensors")
    return re.sub(r"[^\w.-]+", "_", name).strip("-.") or "model"

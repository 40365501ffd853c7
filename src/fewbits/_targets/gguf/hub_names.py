"""The names of a ladder's files, which the hub and llama.cpp's `-hf REPO:TAG` parse.

llama.cpp takes the first file in whose name the tag is followed by a dot or a hyphen. It finds a projector by the word
"mmproj", and never takes a file with that word, or with "imatrix", for a model.
"""

import math
import re

from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.local_paths import hub_id_in, name_of
from fewbits._checkpoints.model_card import hub_id_of
from fewbits._targets.gguf import presets

_TYPE_WORDS = (*presets.MIXES, *presets.SINGLE_TYPES, *presets.SHORT_NAMES, "f32", "f16", "bf16", "fp32", "fp16")
#: What the source's name says of its own form, which is not true of the rungs.
_FORM = re.compile(
    rf"(^|[-._])({'|'.join(sorted(_TYPE_WORDS, key=len, reverse=True))}|gguf|\d{{5}}-of-\d{{5}})(?=[-.]|$)",
    re.IGNORECASE,
)
#: llama.cpp looks for these in lower case.
_NOT_A_MODEL = re.compile(r"mmproj|imatrix|mtp-|eagle3-|dflash-|dspark-")
_UNSAFE = re.compile(r"[^\w.-]+", re.ASCII)
_SAYS_NOTHING = ("", "model", "ggml-model")
_UNITS = {"GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}


def base_name(source: Checkpoint) -> str:
    """Return what all the names start with."""
    names = [name_of(hub_id_of(source) or hub_id_in(str(source.folder)) or source.label)]
    if source.gguf is not None:
        names.append(name_of(str(source.gguf.get("general.name") or "model")))
    for name in names:
        plain = _FORM.sub("", _UNSAFE.sub("-", name)).strip("-._")
        if plain.lower() not in _SAYS_NOTHING:
            return _NOT_A_MODEL.sub(lambda word: word[0].upper(), f"{plain}-").removesuffix("-")
    return "model"


def tag_of_name(name: str) -> str:
    """Spell a preset or a type as llama-quantize does."""
    return presets.INTEGER_TYPES.get(name, name).upper()


def tag_of_size(nbytes: int) -> str:
    """Spell a limit without a decimal point, which would end the tag. It is rounded up, by less than one per cent."""
    for unit, size in _UNITS.items():
        if nbytes % size == 0 or nbytes >= 100 * size:
            return f"{math.ceil(nbytes / size)}{unit}"
    raise AssertionError(nbytes)


def tag_of_mix(label: str, size_tag: str) -> str:
    """The hub reads the nearest preset from it, yet `-hf` does not take it for that preset's own file."""
    return f"{label}_{size_tag}"


def command_from_hub(command: str, tag: str, *, skips_projector: bool) -> str:
    """`command` serves a local file, and ends in the option that names it. `-hf` also loads any projector."""
    from_hub = f"{command.removesuffix(' -m')} -hf OWNER/REPOSITORY:{tag}"
    return f"{from_hub} --no-mmproj" if skips_projector else from_hub


def rung_name(base: str, tag: str) -> str:
    return f"{base}-{tag}.gguf"


def projector_name(base: str, float_type: str) -> str:
    return f"mmproj-{base}-{float_type.upper()}.gguf"


def imatrix_name(base: str) -> str:
    return f"{base}-imatrix.gguf"

"""The command that would make an export again."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.local_paths import cut_to, name_of
from fewbits._checkpoints.model_card import hub_id_of
from fewbits._formats import FloatType, Scheme
from fewbits._planning import Plan
from fewbits._planning.request import BitBudget, Request, SizeBudget
from fewbits._targets.presets import SchemePreset
from fewbits._targets.provenance import LONGEST_RECIPE
from fewbits._targets.spelling import spelling_in_export
from fewbits._targets.target import Target
from fewbits._text.names import public_names
from fewbits._words import printable

_DEFAULTS = {"effort": "default", "samples": 16, "seq_len": 512, "seed": 0}


def recipe_of(source: Checkpoint, requests: Sequence[Request], kind: type[Target], options: Mapping[str, Any]) -> str:
    """`options` are those of `export` that bear on the weights or the score. Files go by their names alone."""
    model = f"{hub_id}@{source.revision}" if (hub_id := hub_id_of(source)) else name_of(source.label)
    asked = [word for request in requests for word in _words_for(request, kind)]
    words = ["fewbits", "quantize", model, *(word for word in asked if word != "--pure")]
    if "--pure" in asked:
        words.append("--pure")
    memories = [request.memory for request in requests if isinstance(request, SizeBudget) and request.memory]
    if memories:
        words += ["--context", str(memories[0].tokens)]
    words += ["--target", kind.name]
    for option, value in options.items():
        if option in ("text", "eval_text") and value is not None:
            value = public_names(value)
        elif option == "imatrix" and value is not None:
            value = name_of(value)
        if value == _DEFAULTS.get(option):
            continue
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{option.replace('_', '-')}", str(each)]
    return cut_to(printable(shlex.join([*words, "-o", "OUT"])), LONGEST_RECIPE)


def _words_for(request: Request, kind: type[Target]) -> tuple[str, ...]:
    if isinstance(request, BitBudget):
        return "--bits", str(request.bits)
    if isinstance(request, SizeBudget):
        is_preset = isinstance(request.limit, str)
        return "-f" if is_preset else "--size", str(request.limit)
    if isinstance(request, FloatType):
        return "-f", "bf16" if request.name == "bfloat16" else "f16"
    if isinstance(request, SchemePreset):
        return "-f", request.name
    if isinstance(request, Plan):
        return "--plan", "PLAN"
    assert isinstance(request, Scheme)
    spelling = spelling_in_export(request)
    # Alone, these two kinds of name would ask for something else.
    if spelling in kind.presets:
        return "-f", spelling, "--pure"
    if spelling in kind.aliases:
        return "-f", f"{spelling}:scale={request.scale}"
    return "-f", spelling

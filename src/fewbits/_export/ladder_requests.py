"""Reading the arguments of a ladder: several names or sizes, each of which gets a GGUF."""

import os
from typing import Any

from fewbits._formats import FloatType, Scheme
from fewbits._planning import Plan
from fewbits._planning.request import Request, SizeBudget, request_from
from fewbits._targets.gguf import hub_names
from fewbits._targets.gguf.presets import SHORT_NAMES
from fewbits._targets.gguf.target import GgufTarget
from fewbits._targets.presets import SchemePreset
from fewbits._targets.registry import TARGETS, target_named
from fewbits._targets.target import Target

_WHAT_IT_IS = "several -f or --size make a folder of GGUFs"


def asks_for_ladder(schemes: object, sizes: object) -> bool:
    return isinstance(schemes, list | tuple) or isinstance(sizes, list | tuple)


def ladder_target(name: str | None, path: str | os.PathLike[str]) -> type[Target]:
    if name is not None and target_named(name) is not GgufTarget:
        raise ValueError(f"{_WHAT_IT_IS}, and the target is {name}. Make one export for each.")
    if os.fspath(path).lower().endswith(GgufTarget.suffix):
        raise ValueError(f"{_WHAT_IT_IS}, so give an output that does not end in .gguf")
    return GgufTarget


def ladder_requests(schemes: Any, bits: float | None, sizes: Any, *, pure: bool) -> tuple[Request, ...]:
    """Return the names first, and then the sizes. Refuse two that would give the same file, or get the same name."""
    if bits is not None or any(isinstance(each, Plan) for each in _listed(schemes)):
        raise ValueError(f"{_WHAT_IT_IS}, which takes neither --bits nor a plan")
    given: list[tuple[object, Request]] = []
    for scheme in _listed(schemes):
        _check_is_for_gguf(scheme)
        given.append((scheme, request_from(scheme, None, None, GgufTarget, pure=pure)))
    for size in _listed(sizes):
        given.append((size, request_from(None, None, size, GgufTarget, pure=pure)))
    if not given:
        raise ValueError("a ladder needs at least one scheme or size")

    spellings: dict[str, object] = {}
    for spelling, request in given:
        tag = tag_of(request)
        if tag in spellings:
            raise ValueError(f"{spellings[tag]} and {spelling} would both be the file for {tag}. Leave one out.")
        spellings[tag] = spelling
    return tuple(request for _, request in given)


def tag_of(request: Request) -> str:
    """The file of a size also gets the name of the nearest preset, once its types are chosen."""
    if isinstance(request, FloatType):
        return "BF16" if request.name == "bfloat16" else "F16"
    if isinstance(request, Scheme):
        return hub_names.tag_of_name(request.format.name)
    assert isinstance(request, SizeBudget)
    if isinstance(request.limit, str):
        return hub_names.tag_of_name(SHORT_NAMES.get(request.limit, request.limit))
    return hub_names.tag_of_size(request.limit)


def _listed(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _check_is_for_gguf(scheme: object) -> None:
    word = str(scheme).strip().lower()
    for other in TARGETS.values():
        is_its_preset = isinstance(other.presets.get(word), SchemePreset)
        is_its_format = word in other.formats and word not in GgufTarget.formats
        if is_its_preset or is_its_format:
            raise ValueError(f"{_WHAT_IT_IS}, and {scheme} is for {other.name}. Make one export for each.")

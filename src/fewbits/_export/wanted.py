"""What an export is asked for: a scheme, a conversion, a plan or a budget, and the target that is to hold it."""

import os
from typing import Any, NamedTuple

from fewbits._analysis.planning import check_budget
from fewbits._formats import FORMATS, FloatType, Scheme, as_scheme
from fewbits._planning import Plan
from fewbits._targets.registry import TARGETS, target_named
from fewbits._targets.target import Target, why_scheme_unsupported
from fewbits._words import bytes_in, closest_to


class Budget(NamedTuple):
    """The most bits a value, as a mean over the tensors that are quantized."""

    bits: float


class Size(NamedTuple):
    """The most bytes of the whole output, or the name of a preset that stands for them."""

    limit: int | str


Wanted = Scheme | FloatType | Plan | Budget | Size


def target_for(name: str | None, path: str | os.PathLike[str], scheme_or_plan: object) -> type[Target]:
    if name is None and os.fspath(path).lower().endswith(".gguf"):
        name = "gguf"
    if name is None and isinstance(scheme_or_plan, Plan):
        name = scheme_or_plan.target
    return target_named("compressed-tensors" if name is None else name)


def wanted_from(scheme_or_plan: Any, bits: float | None, size: int | str | None, kind: type[Target]) -> Wanted:
    if sum(each is not None for each in (scheme_or_plan, bits, size)) != 1:
        raise TypeError("export takes one of a scheme, a plan, bits= and size=")
    if size is not None:
        return Size(bytes_in(size, "size"))
    if bits is not None:
        check_budget("bits", bits)
        return Budget(bits)
    if isinstance(scheme_or_plan, Plan):
        return scheme_or_plan
    if isinstance(scheme_or_plan, str) and (word := scheme_or_plan.strip().lower()).partition(":")[0] not in FORMATS:
        if word in kind.presets or word in kind.conversions:
            return Size(word) if word in kind.presets else kind.conversions[word]
        if other := next((each for each in TARGETS.values() if word in (*each.presets, *each.conversions)), None):
            raise ValueError(f"{word} is for {other.name}: give --target {other.name}, or an output that ends in .gguf")
    try:
        scheme = as_scheme(scheme_or_plan)
    except ValueError as error:
        if not str(error).startswith("unknown format"):
            raise
        raise _unknown_format(scheme_or_plan, kind) from None
    if objection := why_scheme_unsupported(kind, scheme):
        hint = ". For GGUF, give an output that ends in .gguf" if scheme.format._is_ggml else ""
        raise ValueError(objection + hint)
    return scheme


def _unknown_format(spelling: str, kind: type[Target]) -> ValueError:
    name = spelling.partition(":")[0]
    valid = [*kind.formats, *kind.conversions, *kind.presets]
    unknown = f"unknown format or preset {name!r}" if kind.presets else f"unknown format {name!r}"
    if meant := closest_to(name.strip().lower(), valid):
        return ValueError(f"{unknown}; did you mean {meant}? 'fewbits formats' lists the formats")
    return ValueError(f"{unknown}; {kind.name} takes {', '.join(valid)}")


def check_rules_apply(wanted: Wanted, *, has_text: bool, has_imatrix: bool) -> None:
    """Refuse a scale rule or a rounding that calibration, or the search under an imatrix, would set aside."""
    if isinstance(wanted, Plan):
        schemes = [as_scheme(scheme) for scheme in set(wanted.schemes.values()) if scheme]
    else:
        schemes = [wanted] if isinstance(wanted, Scheme) else []
    for scheme in sorted(schemes, key=str):
        if has_text and scheme.rounding != scheme.format.default_rounding:
            raise ValueError(f"--text decides how values are rounded: leave out rounding={scheme.rounding}, or --text")
        usual_rule = Scheme(scheme.format, rounding=scheme.rounding).scale
        if (has_text or has_imatrix) and scheme.scale not in (usual_rule, "search"):
            option = "--text" if has_text else "--imatrix"
            raise ValueError(f"{option} searches for each scale: leave out scale={scheme.scale}, or {option}")


def label_of(wanted: Wanted) -> str | None:
    """The name that the user gave to the whole file, if llama-quantize has the same."""
    if isinstance(wanted, Size) and isinstance(wanted.limit, str):
        return wanted.limit
    return wanted.format.name if isinstance(wanted, Scheme) and wanted.format._is_ggml else None

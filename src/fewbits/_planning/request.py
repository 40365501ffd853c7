"""What the planner is asked for: one scheme, a preset, a conversion, a finished plan, or a budget."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fewbits._formats import FORMATS, FloatType, Scheme
from fewbits._planning.activations import ActivationOptions
from fewbits._planning.plan import Plan
from fewbits._targets.memory import ContextMemory
from fewbits._targets.presets import SchemePreset, SizePreset
from fewbits._targets.registry import TARGETS
from fewbits._targets.spelling import searching_by_default, spelling_in_export
from fewbits._targets.target import Target
from fewbits._words import bytes_in, closest_to


@dataclass(frozen=True)
class BitBudget:
    """The most bits a value, scales counted, as a mean over the tensors that are quantized."""

    bits: float

    def __post_init__(self) -> None:
        _check_finite("bits", self.bits)


@dataclass(frozen=True)
class SizeBudget:
    """The most bytes of the whole output, or the name of a preset that stands for them."""

    limit: int | str
    #: What the runtime needs beside the output, if the limit counts that too.
    memory: ContextMemory | None = None

    @property
    def output_limit(self) -> int | None:
        """The most bytes of the output itself. A preset is no promise of bytes."""
        if isinstance(self.limit, str):
            return None
        return self.limit - self.memory.nbytes if self.memory else self.limit


@dataclass(frozen=True)
class KlBudget:
    """The most predicted KL."""

    kl: float
    #: The part of it that rounded activations cause, whatever the weights get.
    of_activations: float = 0.0

    def __post_init__(self) -> None:
        _check_finite("max_kl", self.kl)


Budget = BitBudget | SizeBudget | KlBudget
Request = Scheme | SchemePreset | FloatType | Plan | Budget


class Selection(NamedTuple):
    """Which tensors a request applies to, and what else limits their schemes."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    #: By glob: the type that its weights get, whatever the request.
    tensor_types: Mapping[str, Scheme | FloatType] = {}
    activations: ActivationOptions = ActivationOptions()
    #: Calibration moves the weights, so their scales need some headroom.
    calibrates: bool = False
    #: The weights that an imatrix covers.
    in_imatrix: Collection[str] = ()
    #: `resolved_globs` fills these in: each tensor's other names, and `tensor_types` by the names of the weights.
    aliases: Mapping[str, Sequence[str]] = {}
    pinned: Mapping[str, Scheme | FloatType] = {}

    def names(self, name: str) -> bool:
        """Tell whether this very weight was asked for. If it cannot be quantized, that is then an error."""
        return name in self.pinned or name in self.include


def request_from(
    scheme_or_plan: Any, bits: float | None, size: int | str | None, kind: type[Target], *, pure: bool = False
) -> Request:
    """Read `export`'s arguments."""
    if [scheme_or_plan is None, bits is None, size is None].count(False) != 1:
        raise TypeError("export takes one of a scheme, a plan, bits= and size=")
    if pure:
        _check_can_be_pure(scheme_or_plan, kind)
    if size is not None:
        return SizeBudget(bytes_in(size, "size"))
    if bits is not None:
        return BitBudget(bits)
    if isinstance(scheme_or_plan, Plan):
        return scheme_or_plan

    word = str(scheme_or_plan).strip().lower()
    # A `Scheme` is one type, even where a mix has the same name.
    preset = kind.presets.get(word) if isinstance(scheme_or_plan, str) else None
    if isinstance(preset, SchemePreset):
        return preset
    if isinstance(preset, SizePreset):
        return _scheme_for(preset.pure_type, kind) if pure else SizeBudget(word)
    # A `Scheme` is spelled without its default rule, even if that was named. An alias would lose the rule.
    if isinstance(scheme_or_plan, Scheme) and scheme_or_plan._has_named_rule:
        return _type_named(scheme_or_plan, kind)
    return _type_named(kind.aliases.get(word, scheme_or_plan), kind)


def tensor_types_from(given: Mapping[str, str | Scheme] | None, kind: type[Target]) -> dict[str, Scheme | FloatType]:
    """Read the `tensor_types` of `export` or `plan`."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(glob, str) for glob in given):
        raise TypeError("tensor_types must map globs to schemes, as {'*.down_proj': 'int8'} does")
    types = {}
    for glob, spelling in given.items():
        word = str(spelling).strip().lower()
        preset = kind.presets.get(word)
        if isinstance(preset, SchemePreset):
            weights = spelling_in_export(preset.weights)
            raise ValueError(f"--tensor-type takes a scheme, such as {weights}, and {spelling} names a whole model")
        if preset is not None and word not in kind.formats:
            raise ValueError(f"--tensor-type takes one type, such as q4_k, and {spelling} is a mix of them")
        types[glob] = _type_named(spelling, kind)
    return types


def _check_can_be_pure(scheme_or_plan: object, kind: type[Target]) -> None:
    if scheme_or_plan is None or isinstance(scheme_or_plan, Plan):
        raise ValueError("--pure gives every projection the type that -f names, so it takes no --size, --bits or plan")
    if not any(isinstance(preset, SizePreset) for preset in kind.presets.values()):
        raise ValueError(
            f"--pure is for GGUF: in {kind.name} no name is a mix. Leave it out, or give an output that ends in .gguf"
        )


def _type_named(spelling: Any, kind: type[Target]) -> Scheme | FloatType:
    word = str(spelling).strip().lower()
    if word in kind.conversions:
        return kind.conversions[word]
    name = word.partition(":")[0].strip()
    if name not in FORMATS:
        _refuse_preset_or_conversion(name, kind)
    return _scheme_for(spelling, kind)


def _refuse_preset_or_conversion(name: str, kind: type[Target]) -> None:
    """Explain a name that some target knows, though it is no format."""
    if name in kind.presets or name in kind.conversions:
        raise ValueError(f"{name.upper()} takes no options: those are for the schemes that 'fewbits formats' lists")
    for other in TARGETS.values():
        if name in other.presets or name in other.conversions:
            if other.suffix or kind.suffix:
                output = f"ends in {other.suffix}" if other.suffix else f"does not end in {kind.suffix}"
                way_out = f"give one that {output} and no --target"
            else:
                way_out = f"give --target {other.name}"
            raise ValueError(
                f"{name.upper()} is for {other.name}, and this output is {kind.name}: {way_out}, "
                "or another name from 'fewbits formats'"
            )


def _scheme_for(spelling: Any, kind: type[Target]) -> Scheme:
    try:
        scheme = searching_by_default(spelling)
    except ValueError as error:
        if not str(error).startswith("unknown format"):
            raise
        raise _unknown_format(spelling, kind) from None
    if reason := kind.why_scheme_unsupported(scheme):
        hint = ". For GGUF, give an output that ends in .gguf" if scheme.format._is_ggml else ""
        raise ValueError(reason + hint)
    return scheme


def _unknown_format(spelling: str, kind: type[Target]) -> ValueError:
    name = spelling.partition(":")[0]
    valid = list(dict.fromkeys([*kind.formats, *kind.conversions, *kind.presets]))
    unknown = f"unknown format or preset {name!r}"
    if meant := closest_to(name.strip().lower(), valid):
        shown = meant.upper() if meant in kind.presets else meant
        return ValueError(f"{unknown}; did you mean {shown}? 'fewbits formats' lists them")
    return ValueError(f"{unknown}; {kind.name} takes {', '.join(kind.formats)}, and the presets of 'fewbits formats'")


def _check_finite(name: str, budget: object) -> None:
    if not isinstance(budget, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(budget).__name__}")
    if not math.isfinite(budget):
        raise ValueError(f"{name} must be finite, not {budget}")

"""A format with the choices that quantizing needs, and the one way to spell it."""

import operator
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from fewbits._environment import getenv
from fewbits._formats.numbers import BFLOAT16, E8M0, FLOAT16, Integer
from fewbits._formats.table import AFFINE_BLOCKS, ALIASES, FORMATS, MX4_E3M0, TILE, TILED, Format
from fewbits._words import closest_to

FBGEMM_RULES = ("nearest", "floor", "even", "stochastic", "ceil")
ROUNDINGS = ("half_even", "half_away", "half_zero", "stochastic")
_OPTIONS = ("scale", "rounding", "block", "scale_fits", "scale_type")
_AFFINE_SCALE_TYPES = {each.name: each for each in (BFLOAT16, FLOAT16)}
#: Of valid words, in an error. A longer one gives way to a suggestion, if there is one.
_LONGEST_LIST = 10
_LONGEST_BLOCK = 1 << 16
_MX4_VARIABLE = "MX4_QUANT_ROUNDING_MODE"
_MX4_KEY = _MX4_VARIABLE.encode()


@dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """A format, a rule for choosing scales, and a rounding for elements.

    `Scheme("mxfp4:scale=even")` and `Scheme("mxfp4", scale="even")` are equal. Aliases, defaults and the environment
    are resolved here, once, so `str(scheme)` means the same on every machine.
    """

    format: Format
    scale: str
    rounding: str

    def __init__(
        self,
        format: "str | Format | Scheme",
        *,
        scale: str | None = None,
        rounding: str | None = None,
        block: int | str | None = None,
    ) -> None:
        options: dict[str, Any] = {}
        inherits_rule = isinstance(format, Scheme) and format._has_named_rule
        if isinstance(format, str | Scheme):
            format, options = _parse(str(format))
        elif not isinstance(format, Format):
            raise TypeError(f"a scheme is a string such as 'mxfp4', or a Scheme, not {type(format).__name__}")
        for key, value in (("scale", scale), ("rounding", rounding), ("block", block)):
            if value is not None:
                _set_option(options, key, value)

        format = _with_block(format, options.get("block", format.block))
        if "scale_fits" in options:
            format = _with_scales_that_fit(format, options["scale_fits"])
        if "scale_type" in options:
            format = _with_scale_type(format, options["scale_type"])
        rounding = one_of(options.get("rounding", format.default_rounding), ROUNDINGS, "rounding")
        if format.block == TILED and rounding == "stochastic":
            raise ValueError(f"block={TILED} takes no rounding=stochastic")
        if format._has_records and rounding != format.default_rounding:
            raise ValueError(f"{format.name} rounds to the nearest value, and takes no rounding={rounding}")
        scale = options.get("scale")
        if scale is None:
            scale = _rule_from_environment() if format.follows_fbgemm else _default_scale(format, rounding)
        scale = one_of(scale, scale_rules(format), f"{format.name} scale rule")

        object.__setattr__(self, "format", format)
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "rounding", rounding)
        object.__setattr__(self, "_spelling", _spell(format, scale, rounding))
        object.__setattr__(self, "_is_rule_named", inherits_rule or "scale" in options)

    def __str__(self) -> str:
        spelling: str = self.__dict__["_spelling"]
        return spelling

    def __repr__(self) -> str:
        return f"Scheme({str(self)!r})"

    def __hash__(self) -> int:
        return hash(self.__dict__["_spelling"])

    def __reduce__(self) -> tuple[type["Scheme"], tuple[str]]:
        return Scheme, (str(self),)

    @property
    def _has_named_rule(self) -> bool:
        """Whether the scale rule was asked for. An export has other defaults than an array, but keeps such a rule."""
        is_named: bool = self.__dict__["_is_rule_named"]
        return is_named

    @property
    def _is_random(self) -> bool:
        return "stochastic" in (self.scale, self.rounding)

    @property
    def _by_rows(self) -> "Scheme":
        """Where rows of a matrix share scales: the scheme that holds the same codes, with a copy in each row."""
        block = {TILED: str(TILE), "tensor": "row"}.get(str(self.format.block))
        return self if block is None else Scheme(self.format, scale=self.scale, rounding=self.rounding, block=block)

    @property
    def _untiled(self) -> "Scheme":
        """For estimates: the error of FP8 hardly depends on which values share a scale."""
        return self._by_rows if self.format.block == TILED else self

    @property
    def _first_rule(self) -> str:
        """The scale rule, or the one that a search starts from."""
        return _default_scale(self.format, self.rounding) if self.scale == "search" else self.scale


def as_scheme(scheme: str | Scheme | Format) -> Scheme:
    """`Scheme(scheme)`, quickly for a spelling that was seen before."""
    if isinstance(scheme, str):
        return _cached_scheme(scheme, getenv(_MX4_KEY))
    return scheme if isinstance(scheme, Scheme) else Scheme(scheme)


def scale_rules(format: Format) -> tuple[str, ...]:
    if format.scale_type == E8M0:
        return (*FBGEMM_RULES, "rceil", "search")
    return ("search",) if format._is_ggml else (format.default_scale, "search")


def _rule_from_environment() -> str:
    value = os.environ.get(_MX4_VARIABLE, "")
    return one_of(value, FBGEMM_RULES, _MX4_VARIABLE) if value.strip() else FORMATS["mx4"].default_scale


@lru_cache(maxsize=512)
def _cached_scheme(spelling: str, _environment: object) -> Scheme:
    return Scheme(spelling)


def _parse(spelling: str) -> tuple[Format, dict[str, Any]]:
    name, colon, listed = spelling.partition(":")
    name = one_of(name, [*FORMATS, *ALIASES], "format")
    options: dict[str, Any] = {}
    for option in listed.split(",") if colon else ():
        key, equals, value = option.partition("=")
        if not equals:
            raise ValueError(
                f"{option!r} in scheme {spelling!r} is not option=value; valid options: {', '.join(_OPTIONS)}"
            )
        _set_option(options, one_of(key, _OPTIONS, "scheme option"), value)
    return FORMATS[ALIASES.get(name, name)], options


def _set_option(options: dict[str, Any], key: str, value: object) -> None:
    if key in options:
        raise ValueError(f"the scheme option {key!r} is given twice")
    options[key] = value


def one_of(word: object, valid: Collection[str], what: str) -> str:
    if not isinstance(word, str):
        raise TypeError(f"the {what} must be a string, not {type(word).__name__}")
    if (cleaned := word.strip().lower()) not in valid:
        if len(valid) > _LONGEST_LIST and (meant := closest_to(cleaned, valid)):
            raise ValueError(f"unknown {what} {word!r}; did you mean {meant}?")
        raise ValueError(f"unknown {what} {word!r}; valid ones: {', '.join(valid)}")
    return cleaned


@lru_cache(maxsize=512)
def _table_row(format: Format) -> Format:
    row = MX4_E3M0 if format.name == MX4_E3M0.name else FORMATS[one_of(format.name, FORMATS, "format")]
    plain = replace(format, scales_fit_bfloat16=False)._with_block(row.block)
    if format.has_biases and format.scale_type == FLOAT16:
        plain = replace(plain, scale_type=row.scale_type)
    if plain != row:
        raise ValueError(f"this Format differs from {row.name} in more than its block, so no scheme can name it")
    return row


def _with_scales_that_fit(format: Format, dtype: str) -> Format:
    one_of(dtype, ("bfloat16",), "scale_fits")
    if not isinstance(format.element, Integer) or format.scale_type == E8M0 or format._has_records:
        raise ValueError(f"scale_fits is for int4, int8, uint4 and uint8, not for {format.name}")
    return replace(format, scales_fit_bfloat16=True)


def _with_scale_type(format: Format, dtype: str) -> Format:
    if not format.has_biases:
        raise ValueError(f"scale_type is for mlx2 to mlx8, not for {format.name}")
    return replace(format, scale_type=_AFFINE_SCALE_TYPES[one_of(dtype, _AFFINE_SCALE_TYPES, "scale_type")])


def _with_affine_block(format: Format, block: Any) -> Format:
    spelled = block.strip() if isinstance(block, str) else str(operator.index(block))
    if spelled not in map(str, AFFINE_BLOCKS):
        raise ValueError(f"block={block!r} does not suit {format.name}: use 32, 64 or 128")
    return format._with_block(int(spelled))


def _with_block(format: Format, block: Any) -> Format:
    row = replace(_table_row(format), scales_fit_bfloat16=format.scales_fit_bfloat16)
    if row.has_biases:
        return _with_affine_block(format, block)
    if row._is_ggml and str(block).strip() != str(row.block):
        raise ValueError(f"block={block!r} does not suit {row.name}, whose blocks always have {row.block} values")
    multiple = row._whole_bytes
    if isinstance(block, str):
        digits = block.strip().lower()
        if digits in ("row", "tensor") or (digits == TILED and row.name == "fp8_e4m3"):
            return row._with_block(digits)
        length = int(digits) if digits.isdecimal() and len(digits) < 10 else 0
    else:
        length = operator.index(block)
    if not 0 < length <= _LONGEST_BLOCK or length % multiple:
        kind = "a whole number" if multiple == 1 else f"a multiple of {multiple}"
        raise ValueError(
            f"block={block!r} does not suit {row.name}: use row, tensor or {kind} from {multiple} to {_LONGEST_BLOCK}"
        )
    return row._with_block(length)


def _default_scale(format: Format, rounding: str) -> str:
    # Clipping would bias stochastic rounding.
    if rounding == "stochastic" and format.scale_type == E8M0 and not format.follows_fbgemm:
        return "rceil"
    return format.default_scale


def _spell(format: Format, scale: str, rounding: str) -> str:
    options = []
    # Without its rule, a spelling of mx4 would depend on the reader's environment.
    if format.follows_fbgemm or scale != _default_scale(format, rounding):
        options.append(f"scale={scale}")
    if rounding != format.default_rounding:
        options.append(f"rounding={rounding}")
    if format.block != _table_row(format).block:
        options.append(f"block={format.block}")
    if format.scales_fit_bfloat16:
        options.append("scale_fits=bfloat16")
    if format.has_biases and format.scale_type != _table_row(format).scale_type:
        options.append(f"scale_type={format.scale_type.name}")
    return f"{format.name}:{','.join(options)}" if options else format.name

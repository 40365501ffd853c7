"""Formats and schemes: plain values that say what the bits mean."""

from fewbits._formats.float_types import FLOAT_TYPES, FloatType
from fewbits._formats.numbers import E4M3, E8M0, FLOAT16, FLOAT32, Codebook, Integer, Minifloat, PowerOfTwo
from fewbits._formats.records import RECORDS
from fewbits._formats.scheme import (
    ROUNDINGS,
    Scheme,
    as_scheme,
    one_of,
    scale_rules,
)
from fewbits._formats.table import ALIASES, FORMATS, MX4_E3M0, TILE, TILED, Format

__all__ = [
    "ALIASES",
    "E4M3",
    "E8M0",
    "FLOAT16",
    "FLOAT32",
    "FLOAT_TYPES",
    "FORMATS",
    "MX4_E3M0",
    "RECORDS",
    "ROUNDINGS",
    "TILE",
    "TILED",
    "Codebook",
    "FloatType",
    "Format",
    "Integer",
    "Minifloat",
    "PowerOfTwo",
    "Scheme",
    "as_scheme",
    "one_of",
    "scale_rules",
]

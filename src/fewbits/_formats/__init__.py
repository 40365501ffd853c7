"""Formats and schemes: plain values that say what the bits mean."""

from fewbits._formats.activations import ACTIVATIONS, FP8_CACHE, ActivationScheme, activations_named, check_pair
from fewbits._formats.float_types import FLOAT_TYPES, FloatType
from fewbits._formats.numbers import (
    BFLOAT16,
    E4M3,
    E8M0,
    FLOAT16,
    FLOAT32,
    Codebook,
    Integer,
    Lattice,
    Minifloat,
    PowerOfTwo,
)
from fewbits._formats.records import RECORDS
from fewbits._formats.scheme import (
    ROUNDINGS,
    Scheme,
    as_scheme,
    one_of,
    scale_rules,
)
from fewbits._formats.table import AFFINE_BLOCKS, ALIASES, FORMATS, MX4_E3M0, TILE, TILED, Format

__all__ = [
    "ACTIVATIONS",
    "AFFINE_BLOCKS",
    "ALIASES",
    "BFLOAT16",
    "E4M3",
    "E8M0",
    "FLOAT16",
    "FLOAT32",
    "FLOAT_TYPES",
    "FORMATS",
    "FP8_CACHE",
    "MX4_E3M0",
    "RECORDS",
    "ROUNDINGS",
    "TILE",
    "TILED",
    "ActivationScheme",
    "Codebook",
    "FloatType",
    "Format",
    "Integer",
    "Lattice",
    "Minifloat",
    "PowerOfTwo",
    "Scheme",
    "activations_named",
    "as_scheme",
    "check_pair",
    "one_of",
    "scale_rules",
]

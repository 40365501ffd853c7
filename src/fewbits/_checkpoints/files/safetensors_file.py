"""Read safetensors files by memory-mapping them.

The safetensors package copies each tensor that it reads, and without torch it cannot read the 8-bit floats.
"""

import math
from pathlib import Path
from typing import Any

from fewbits._checkpoints.files.mapping import LARGEST_HEADER, check_count, check_length, stored_tensor
from fewbits._checkpoints.tensor import Tensor
from fewbits._files import parse_json_object

_MOST_DIMENSIONS = 32

#: For each of safetensors' dtype codes: our name for it, and the bits of one value.
DTYPES = {
    "F64": ("float64", 64),
    "F32": ("float32", 32),
    "F16": ("float16", 16),
    "BF16": ("bfloat16", 16),
    "F8_E4M3": ("float8_e4m3fn", 8),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 8),
    "F8_E5M2": ("float8_e5m2", 8),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 8),
    "F8_E8M0": ("float8_e8m0fnu", 8),
    "F6_E2M3": ("packed float6_e2m3", 6),
    "F6_E3M2": ("packed float6_e3m2", 6),
    "F4": ("packed float4_e2m1", 4),
    "C64": ("complex64", 64),
    "BOOL": ("bool", 8),
    **{f"I{bits}": (f"int{bits}", bits) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits) for bits in (8, 16, 32, 64)},
}
DTYPE_CODES = {dtype: code for code, (dtype, _) in DTYPES.items()}


def read_safetensors(path: Path) -> list[Tensor]:
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        check_length(path, file_size, 8 + header_size)
        if header_size > LARGEST_HEADER:
            raise ValueError(f"{path} has a header of {header_size:,} bytes; the limit is {LARGEST_HEADER:,}")
        content = file.read(header_size)
    check_count(path, content.count(b'"data_offsets"'))
    header = parse_json_object(content, f"the header of {path}")
    header.pop("__metadata__", None)

    tensors = []
    extents = []
    for name, entry in header.items():
        dtype, shape, begin, end = _checked_entry(entry, f"{path} is damaged: its header's entry for {name}")
        tensors.append(stored_tensor(name, path, 8 + header_size + begin, shape, dtype))
        extents.append((begin, end, name))
    covered = 0
    for begin, end, name in sorted(extents):
        if begin < covered and begin < end:
            raise ValueError(f"{path} is damaged: the bytes of {name} overlap another tensor's")
        covered = max(covered, end)
    check_length(path, file_size, 8 + header_size + covered)
    return tensors


def _checked_entry(entry: Any, where: str) -> tuple[str, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]} if len(shape) <= _MOST_DIMENSIONS:
            if not all(type(number) is int and 0 <= number < 1 << 63 for number in (*shape, begin, end)):
                raise ValueError(f"{where} has a shape or offset that is not a count")
        case _:
            raise ValueError(f"{where} lacks a valid dtype, shape or data_offsets")
    if code not in DTYPES:
        raise ValueError(f"{where} has the unknown dtype {code}")
    dtype, bits = DTYPES[code]
    if math.prod(shape) * bits != 8 * (end - begin):
        raise ValueError(f"{where} gives {end - begin} bytes to {code} values of shape {shape}")
    return dtype, tuple(shape), begin, end

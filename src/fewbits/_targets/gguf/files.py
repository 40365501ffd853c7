"""The files of a GGUF whose tensors' types are settled: the keys that describe them, and where a split one is cut."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import gguf

from fewbits._architectures import GGUF_FILE
from fewbits._checkpoints.files.gguf.header import Place, names_of_split, split_names, type_bytes
from fewbits._checkpoints.files.gguf.read import PLAIN_TYPES
from fewbits._targets.gguf.header import header_bytes, key_writer, packed_keys, padded
from fewbits._targets.target import Output

_FILE_TYPES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
#: The labels that a mix can get, with about the bits a value that llama-quantize gives projections under each.
_BITS_OF_MIX = {
    "Q2_K": 2.9,
    "Q3_K_S": 3.45,
    "Q3_K_M": 3.8,
    "Q3_K_L": 4.15,
    "Q4_K_S": 4.55,
    "Q4_K_M": 4.8,
    "Q5_K_S": 5.5,
    "Q5_K_M": 5.65,
    "Q6_K": 6.55,
    "Q8_0": 8.5,
}
#: The further labels of a mix that has lattice types.
_BITS_OF_LATTICE_MIX = {
    "IQ1_S": 1.7,
    "IQ1_M": 1.85,
    "IQ2_XXS": 2.15,
    "IQ2_XS": 2.35,
    "IQ2_S": 2.5,
    "IQ2_M": 2.7,
    "IQ3_XXS": 3.05,
    "IQ3_XS": 3.25,
    "IQ3_M": 3.6,
}
#: A mix goes by the name of its commonest type if their bits a value are as close as this.
_SAME_BITS = 0.1


class File(NamedTuple):
    name: str
    header: bytes
    #: The offsets count from the end of the header.
    places: dict[str, Place]
    size: int


def check_name(name: str) -> None:
    if split_names(name) != [name]:
        raise ValueError(
            f"{name} is the name of one part of a split GGUF. Leave the numbers out: --shard-size adds them."
        )


def files_for(
    output: Output, model_keys: Mapping[str, bytes], shapes: Mapping[str, tuple[int, ...]], types: Mapping[str, str]
) -> list[File]:
    places = {name: Place(Path(), 0, shape, types[name]) for name, shape in shapes.items()}
    keys = {**model_keys, **_quantization_keys(output, places)}
    limit = output.shard_size or math.inf
    if (whole := _file(output.name, keys, places)).size <= limit:
        return [whole]
    shards: list[dict[str, Place]] = [{}]
    size = len(header_bytes(keys | _split_keys(0, 1, 1), {}))
    for name, place in places.items():
        needed = len(header_bytes({}, {name: place})) + padded(type_bytes(place.shape, place.type_name))
        if size + needed > limit and (shards[-1] or len(shards) == 1):
            shards.append({})
            size = len(header_bytes(_split_keys(0, 1, 1), {}))
        shards[-1][name] = place
        size += needed
    names = names_of_split(output.name.removesuffix(".gguf"), len(shards))
    return [
        _file(name, ({} if number else keys) | _split_keys(number, len(shards), len(places)), shard)
        for number, (name, shard) in enumerate(zip(names, shards, strict=True))
    ]


def nearest_label(shapes: Mapping[str, tuple[int, ...]], types: Mapping[str, str]) -> str:
    """Return the name of llama-quantize's that is closest to these types."""
    label = _label_of({name: Place(Path(), 0, shape, types[name]) for name, shape in shapes.items()})
    return _FILE_TYPES.get(label, label)


def _quantization_keys(output: Output, places: Mapping[str, Place]) -> dict[str, bytes]:
    writer = key_writer()
    label = (output.label or _label_of(places)).upper()
    file_type = "ALL_F32" if label == "F32" else f"MOSTLY_{_FILE_TYPES.get(label, label)}"
    writer.add_file_type(gguf.LlamaFileType.__members__.get(file_type, gguf.LlamaFileType.GUESSED))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    if (imatrix := output.imatrix) is not None:
        writer.add_string("quantize.imatrix.file", imatrix.name)
        writer.add_string("quantize.imatrix.dataset", imatrix.dataset)
        writer.add_uint32("quantize.imatrix.entries_count", len(imatrix.entries))
        if imatrix.chunks:
            writer.add_uint32("quantize.imatrix.chunks_count", imatrix.chunks)
    # Otherwise CUDA rounds these tensors' inputs to four bits too, on the GPUs that can.
    fp4 = [name for name, place in places.items() if place.type_name in ("MXFP4", "NVFP4")]
    writer.add_array("general.tensor_extra.name", fp4)
    writer.add_array("general.tensor_extra.prec_a4", [False] * len(fp4))
    return packed_keys(writer)


def _label_of(places: Mapping[str, Place]) -> str:
    """People read the label as a size. It goes by the quantized projections, if there are any."""
    matrices = {name: place for name, place in places.items() if len(place.shape) > 1 and all(place.shape)}
    projections = [place for name, place in matrices.items() if GGUF_FILE.role(name).is_projection]
    quantized = [place for place in projections if place.type_name not in PLAIN_TYPES]
    values = Counter[str]()
    sizes = Counter[str]()
    for place in quantized or projections or matrices.values():
        values[place.type_name] += math.prod(place.shape)
        sizes[place.type_name] += type_bytes(place.shape, place.type_name)
    commonest = max(values, key=values.__getitem__, default="F32")
    if not quantized:
        return commonest
    bits = 8 * sizes.total() / values.total()
    if abs(bits - 8 * sizes[commonest] / values[commonest]) <= _SAME_BITS:
        return commonest
    has_lattices = any(type_name.startswith(("IQ1", "IQ2", "IQ3")) for type_name in values)
    mixes = _BITS_OF_MIX | _BITS_OF_LATTICE_MIX if has_lattices else _BITS_OF_MIX
    return min(mixes, key=lambda label: abs(mixes[label] - bits))


def _split_keys(number: int, count: int, tensors: int) -> dict[str, bytes]:
    writer = key_writer()
    writer.add_uint16("split.no", number)
    writer.add_uint16("split.count", count)
    writer.add_int32("split.tensors.count", tensors)
    return packed_keys(writer)


def _file(name: str, keys: Mapping[str, bytes], places: Mapping[str, Place]) -> File:
    end = 0
    placed = {}
    for tensor, place in places.items():
        placed[tensor] = place._replace(offset=end)
        end += padded(type_bytes(place.shape, place.type_name))
    header = header_bytes(keys, placed)
    return File(name, header, placed, len(header) + end)

"""One GGUF file for llama.cpp's Llama architecture."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.contents import Entry, Place
from fewbits._checkpoints.gguf import blocks
from fewbits._checkpoints.gguf.llama import Llama
from fewbits._checkpoints.gguf.read import as_in_transformers, read_gguf
from fewbits._checkpoints.gguf.tokenizer import describe_tokenizer
from fewbits._ops import Quantized

_KEPT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_MAGIC = b"GGUF"


class Gguf:
    is_folder = False

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Refuses whatever llama.cpp would not run as transformers does."""
        self.tensors = {tensor.name: tensor for tensor in checkpoint.tensors}
        self.llama, self.writer = Llama(checkpoint), gguf.GGUFWriter(None, "llama")
        self.notes = self.llama.notes
        self.names = self.llama.shapes.keys()
        if odd := next(
            (self.tensors[name] for name in self.names if self.tensors[name].dtype not in _KEPT_TYPES), None
        ):
            raise ValueError(f"{odd.name} has the dtype {odd.dtype}; gguf takes {', '.join(_KEPT_TYPES)}")
        self.writer.add_name(Path(checkpoint.label).absolute().name)
        self.llama.describe(self.writer)
        describe_tokenizer(self.writer, checkpoint, self.llama.vocabulary)

    def lay_out(self, entries: Sequence[Entry], path: Path) -> dict[str, Place]:
        """Write all but the tensors' rows and the first four bytes."""
        writer, end, counts = self.writer, 0, Counter[str]()

        def add(name: str, shape: tuple[int, ...], type_name: str) -> int:
            nonlocal end
            kind = gguf.GGMLQuantizationType[type_name]
            block, record = gguf.GGML_QUANT_SIZES[kind]
            offset, size = end, math.prod(shape) // block * record
            writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)
            end += writer.ggml_pad(size, writer.data_alignment)
            return offset

        small = [(add(name, values.shape, "F32"), values) for name, values in self.llama.extra_tensors.items()]
        offsets = {}
        for entry in entries:
            tensor, name = self.tensors[entry.name], str(blocks.gguf_name(entry.name))
            type_name = _KEPT_TYPES[tensor.dtype if len(tensor.shape) > 1 else "float32"]
            if entry.scheme is not None:
                type_name = blocks.LAYOUTS[entry.scheme.format.name].type_name
                counts[type_name] += math.prod(tensor.shape)
            offsets[entry.name] = add(name, tensor.shape, type_name)
            if entry.tensor_scale is not None:
                small.append((add(f"{name.removesuffix('weight')}scale", (1,), "F32"), np.array([entry.tensor_scale])))
        commonest = max(counts, key=counts.__getitem__, default="BF16")
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{commonest}{'_MOE' * (commonest == 'MXFP4')}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()

        start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
        with path.open("r+b") as file:
            file.write(bytes(len(_MAGIC)))
            file.truncate(start + end)
            for offset, values in small:
                file.seek(start + offset)
                file.write(values.astype("<f4").tobytes())
        heads = {name: self.llama.head if blocks.is_rotated(name) else 0 for name in offsets}
        return {
            name: Place(str(path), [start + offset], partial(_encode, heads[name]), heads[name] or 1)
            for name, offset in offsets.items()
        }

    @staticmethod
    def read(path: Path) -> Checkpoint:
        return as_in_transformers(read_gguf(path, "the export"))

    def complete(self, path: Path) -> None:
        with path.open("r+b") as file:
            file.write(_MAGIC)


def _encode(head: int, rows: Array | Quantized) -> list[NDArray[Any]]:
    if isinstance(rows, Quantized):
        data: NDArray[Any] = blocks.to_records(rows)
    else:
        data = rows.data if rows.data.ndim > 1 else rows.converted(np.float32)
    return [blocks.reordered(data, head, to_gguf=True) if head else data]

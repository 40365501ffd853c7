"""One GGUF file for llama.cpp's Llama architecture."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from fewbits._arrays import Array, item_bytes
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.contents import Slot
from fewbits._checkpoints.gguf import blocks
from fewbits._checkpoints.gguf.llama import Llama
from fewbits._checkpoints.gguf.names import gguf_names, is_permuted, permuted, with_names_of
from fewbits._checkpoints.gguf.read import read_gguf
from fewbits._checkpoints.gguf.tokenizer import describe_tokenizer
from fewbits._checkpoints.target import Loading
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import Scheme
from fewbits._ops import Quantized
from fewbits._ops.quantized import stored_bytes

_KEPT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_MAGIC = b"GGUF"


class GgufWriter:
    def __init__(self, source: Checkpoint) -> None:
        """Refuses whatever llama.cpp would not run as transformers does."""
        self.llama = Llama(source)
        self.notes, self.names = self.llama.notes, gguf_names(self.llama.family.architecture, self.llama.shapes)
        if odd := next((source[name] for name in self.names if source[name].dtype not in _KEPT_TYPES), None):
            raise ValueError(f"{odd.name} has the dtype {odd.dtype}; gguf takes {', '.join(_KEPT_TYPES)}")
        self.writer = gguf.GGUFWriter(None, self.llama.family.architecture)
        self.writer.add_name(Path(source.label).absolute().name)
        self.llama.describe(self.writer)
        describe_tokenizer(self.writer, source, self.llama.vocabulary)

    def arrange(self, checkpoint: Checkpoint, schemes: Mapping[str, Scheme]) -> tuple[Checkpoint, dict[str, Scheme]]:
        """Without what llama.cpp would refuse: stored buffers, and a copy of a tied head."""
        unwanted = frozenset(checkpoint.keys() - self.names.keys())
        return checkpoint.view(_without, unwanted), {name: schemes[name] for name in schemes if name not in unwanted}

    def nbytes(self, tensor: Tensor) -> int:
        if tensor.encoding is not None:
            return stored_bytes(tensor.shape, 1, tensor.encoding.scheme)
        return int(math.prod(tensor.shape) * item_bytes(_kept_dtype(tensor)))

    def rehearse(self, checkpoint: Checkpoint) -> None:
        """llama.cpp is no dependency, so its loader's rules are in `Llama`."""

    def lay_out(self, checkpoint: Checkpoint, path: Path) -> dict[str, Slot]:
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
        for tensor in checkpoint.tensors:
            name, encoding = self.names[tensor.name], tensor.encoding
            type_name = _KEPT_TYPES[_kept_dtype(tensor)]
            if encoding is not None:
                type_name = blocks.BLOCK_TYPES[encoding.scheme.format.name].type_name
                counts[type_name] += math.prod(tensor.shape)
            offsets[tensor.name] = add(name, tensor.shape, type_name)
            if encoding is not None and encoding.tensor_scale is not None:
                offset = add(f"{name.removesuffix('weight')}scale", (1,), "F32")
                small.append((offset, np.array([encoding.tensor_scale])))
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
        heads = {name: self.llama.head * is_permuted(self.llama.family, self.names[name]) for name in offsets}
        return {
            name: Slot(str(path), [start + offset], partial(_to_bytes, heads[name]), heads[name] or 1)
            for name, offset in offsets.items()
        }

    def read(self, path: Path) -> Checkpoint:
        written = read_gguf(path, "the export")
        written.reopen = (read_gguf, path, written.label)
        return with_names_of(written, self.names)

    def check_loading(self, path: Path) -> Loading:
        return Loading(False, "fewbits does not run llama.cpp")

    def complete(self, path: Path) -> None:
        with path.open("r+b") as file:
            file.write(_MAGIC)


def _without(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    return [tensor for tensor in checkpoint.tensors if tensor.name not in names]


def _kept_dtype(tensor: Tensor) -> str:
    """llama.cpp wants vectors in float32."""
    return tensor.dtype if len(tensor.shape) > 1 else "float32"


def _to_bytes(head: int, rows: Array | Quantized) -> list[NDArray[Any]]:
    """`head` is the size of an attention head if the rows are to be permuted, and otherwise 0."""
    if isinstance(rows, Quantized):
        data: NDArray[Any] = blocks.to_records(rows)
    else:
        data = rows.data if rows.data.ndim > 1 else rows.converted(np.float32)
    return [permuted(data, head, to_gguf=True) if head else data]

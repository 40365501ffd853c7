"""Writing an imatrix in the GGUF form, which llama-quantize reads and llama-imatrix merges."""

from pathlib import Path

import gguf
import numpy as np

from fewbits._checkpoints.files.gguf.imatrix import COUNTS_SUFFIX, SUMS_SUFFIX, Imatrix
from fewbits._files import writing_to


def write_imatrix(imatrix: Imatrix, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "")
    # An imatrix names no architecture.
    writer.kv_data[0].clear()
    writer.add_type("imatrix")
    # llama-quantize refuses a file without these three, and gguf-py writes no empty list.
    writer.add_array("imatrix.datasets", [imatrix.dataset or "unknown"])
    writer.add_uint32("imatrix.chunk_count", imatrix.chunks)
    writer.add_uint32("imatrix.chunk_size", imatrix.chunk_size)
    for name in sorted(imatrix.entries):
        counts = imatrix.counts[name].reshape(-1, 1).astype(np.float32)
        means = imatrix.entries[name].reshape(len(counts), -1)
        writer.add_tensor(name + SUMS_SUFFIX, (means * counts).astype(np.float32))
        writer.add_tensor(name + COUNTS_SUFFIX, counts)
    with writing_to(path):
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()

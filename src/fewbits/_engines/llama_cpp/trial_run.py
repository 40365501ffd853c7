"""Which llama.cpp is installed, and whether it takes a file, at the least cost. It runs in llama.cpp's process."""

import ctypes
from typing import Literal

import numpy as np

from fewbits._engines.llama_cpp.gguf_file import GgufFile

#: "tensors": it finds each one, with its shape. "graph": it also builds the forward pass. Neither reads a weight.
#: "tokens": it also runs two tokens.
Depth = Literal["tensors", "graph", "tokens"]
_TOKENS = 2


def installed_version() -> str:
    from fewbits._engines.llama_cpp.model import version

    return version()


def has_gpu() -> bool:
    from fewbits._engines.llama_cpp.model import llama_cpp

    return bool(llama_cpp.llama_supports_gpu_offload())


def try_file(file: GgufFile, depth: Depth) -> None:
    """Raise LlamaCppError, or abort, if llama.cpp does not get that far. No GPU is used, and nothing is repacked."""
    from fewbits._engines.llama_cpp.model import context_for, llama_cpp, loaded_model

    no_devices = (ctypes.c_void_p * 1)()
    runs = depth == "tokens"
    with loaded_model(
        file.path,
        file.label,
        devices=ctypes.addressof(no_devices),
        n_gpu_layers=0,
        use_extra_bufts=False,
        load_mtp=True,
        # Mapping a file makes llama.cpp read all of it ahead.
        load_mode=llama_cpp.LLAMA_LOAD_MODE_MMAP if runs else llama_cpp.LLAMA_LOAD_MODE_NONE,
        no_alloc=not runs,
    ) as model:
        if depth == "tensors":
            return
        with context_for(model, _TOKENS, embeddings=file.embeds) as context:
            if not runs:
                return
            tokens = np.arange(_TOKENS)[None]
            if llama_cpp.llama_model_has_encoder(model.pointer):
                context.encode(tokens)
            if llama_cpp.llama_model_has_decoder(model.pointer):
                context.decode(tokens)

"""Asking llama.cpp what it would allocate for a context. It reads no weight. Call this in its process.

Its memory breakdown is C++, which the binding cannot reach, so the same figures are taken from its log.
"""

import ctypes
import math
import re

from fewbits._engines.llama_cpp.gguf_file import GgufFile
from fewbits._engines.llama_cpp.process import LlamaCppError
from fewbits._targets.memory import BATCH, SERVER_SLOTS, ContextMemory

_MIB = r" size = +(\d+\.\d\d) MiB"
#: A KV cache that is only measured has a buffer of size 0, and states its own size on the next line.
_CACHE = re.compile(rf"(?:llama_kv_cache:|(?:RS|state) buffer){_MIB}")
_COMPUTE = re.compile(rf"compute buffer{_MIB}")
_OUTPUT = re.compile(rf"output buffer{_MIB}")
_OTHER_BUFFER = re.compile(rf"\b(?!KV|RS|state|compute|output)\w+ buffer{_MIB}")
#: llama.cpp's `--batch-size`.
_LOGICAL_BATCH = 2048


def memory_in_llama_cpp(file: GgufFile, tokens: int) -> ContextMemory:
    """Take the larger needs of llama-server, and of the programs that run one sequence. No GPU is used."""
    from fewbits._engines.llama_cpp.model import context_for, llama_cpp, loaded_model, logged, version

    no_devices = (ctypes.c_void_p * 1)()
    caches = []
    buffers = []
    with loaded_model(
        file.path,
        file.label,
        devices=ctypes.addressof(no_devices),
        n_gpu_layers=0,
        use_extra_bufts=False,
        load_mode=llama_cpp.LLAMA_LOAD_MODE_NONE,
        no_alloc=True,
    ) as model:
        # The programs keep only a window for sliding layers, though the library's default is the whole context.
        settings = {"n_batch": _LOGICAL_BATCH, "n_ubatch": BATCH, "swa_full": False, "kv_unified": True}
        # A batch cannot be shared among more slots than it has tokens.
        length = max(tokens, SERVER_SLOTS)
        for slots in (SERVER_SLOTS, 1):
            with logged() as lines, context_for(model, length, n_seq_max=slots, **settings) as context:
                has_cache = bool(llama_cpp.llama_get_memory(context.pointer))
            log = "".join(lines)
            if not _is_understood(log, has_cache):
                raise LlamaCppError(f"fewbits cannot follow what {version()} says that it allocates")
            caches.append(_bytes_in(log, _CACHE))
            buffers.append(_bytes_in(log, _COMPUTE) + _bytes_in(log, _OUTPUT))
    return ContextMemory(tokens, max(caches), max(buffers))


def _is_understood(log: str, has_cache: bool) -> bool:
    """A later llama.cpp may word its log otherwise, and what was missed would not be counted."""
    if _OTHER_BUFFER.search(log) or not _COMPUTE.search(log) or not _OUTPUT.search(log):
        return False
    if "KV buffer" in log and "llama_kv_cache: size" not in log:
        return False
    return not has_cache or _CACHE.search(log) is not None


def _bytes_in(log: str, pattern: re.Pattern[str]) -> int:
    """Add up the sizes, each as the most that rounds to its two decimals."""
    return sum(math.ceil((float(size) + 0.005) * 2**20) for size in pattern.findall(log))

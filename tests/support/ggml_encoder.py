"""ggml's own encoder, from the tests' build of llama.cpp."""

import ctypes
from functools import cache

import gguf
import numpy as np

from tests.support import LLAMA_CPP

TYPES = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs"]
LATTICES = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"]


def kind_of(name):
    return gguf.GGMLQuantizationType[name.upper()]


@cache
def library():
    return ctypes.CDLL(str(min((LLAMA_CPP / "bin").glob("libggml-base.*"))))


def ggml_encoded(matrix, name, importance=None):
    matrix, (block, size) = np.ascontiguousarray(matrix, np.float32), gguf.GGML_QUANT_SIZES[kind_of(name)]
    records = np.empty((len(matrix), matrix.shape[1] // block * size), np.uint8)
    importance = None if importance is None else np.ascontiguousarray(importance, np.float32)
    source, destination, weights = (
        None if array is None else ctypes.c_void_p(array.ctypes.data) for array in (matrix, records, importance)
    )
    library().ggml_quantize_chunk(
        kind_of(name).value, source, destination, *map(ctypes.c_int64, (0, *matrix.shape)), weights
    )
    return records


def ggml_round_trip(matrix, name, importance=None):
    return gguf.dequantize(ggml_encoded(matrix, name, importance), kind_of(name))

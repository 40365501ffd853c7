"""Load a GGUF with llama.cpp's library, and print the tokens at which it stops generating.

Its programs log from a thread of their own, and on a busy machine lose their last lines. The library logs at once.
Arguments: the folder of the library, and the GGUF.
"""

import ctypes
import json
import os
import sys
from pathlib import Path


class ModelParameters(ctypes.Structure):
    """Room enough for llama_model_params, which is only handed back."""

    _fields_ = [("words", ctypes.c_uint64 * 64)]


def function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((f"llama_{name}", library))


folder, path = sys.argv[1:]
library = ctypes.CDLL(Path(folder, "libllama.dylib" if sys.platform == "darwin" else "libllama.so"))
pointer, token = ctypes.c_void_p, ctypes.c_int32

parameters = function("model_default_params", ModelParameters)()
model = function("model_load_from_file", pointer, ctypes.c_char_p, ModelParameters)(os.fsencode(path), parameters)
assert model, "llama.cpp did not load it"
vocabulary = function("model_get_vocab", pointer, pointer)(model)
size = function("vocab_n_tokens", token, pointer)(vocabulary)
is_end = function("vocab_is_eog", ctypes.c_bool, pointer, token)
text_of = function("vocab_get_text", ctypes.c_char_p, pointer, token)
print(json.dumps([text_of(vocabulary, number).decode() for number in range(size) if is_end(vocabulary, number)]))

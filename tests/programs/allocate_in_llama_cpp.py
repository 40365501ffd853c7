"""Print the bytes that llama.cpp allocates for contexts, beside the weights.

The input is JSON: a list of a GGUF, the tokens and the slots. A GGUF without tensors stands for a model of
any size, whose buffers llama.cpp then only measures. The figures come from its memory breakdown, which is C++.
"""

import ctypes
import json
import sys

import llama_cpp

library = llama_cpp.llama_cpp._lib


class GgufOptions(ctypes.Structure):
    _fields_ = [("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p)]


class Breakdown(ctypes.Structure):
    """A std::map of libstdc++'s. It is too large for registers, so it is returned through a pointer, as C++ does."""

    _fields_ = [("header", ctypes.c_void_p * 3), ("first", ctypes.c_void_p), ("last", ctypes.c_void_p)]
    _fields_ += [("size", ctypes.c_size_t)]


class Node(ctypes.Structure):
    _fields_ = [("links", ctypes.c_void_p * 4), ("buffer_type", ctypes.c_void_p)]
    _fields_ += [(name, ctypes.c_size_t) for name in ("model", "context", "compute")]


def function(name, result, *arguments):
    return ctypes.CFUNCTYPE(result, *arguments)((name, library))


def load(path):
    parameters = llama_cpp.llama_model_default_params()
    parameters.use_extra_bufts = False
    read = function("gguf_init_from_file", ctypes.c_void_p, ctypes.c_char_p, GgufOptions)
    keys = read(path.encode(), GgufOptions(True, None))
    if function("gguf_get_n_tensors", ctypes.c_int64, ctypes.c_void_p)(keys):
        return llama_cpp.llama_model_load_from_file(path.encode(), parameters)
    parameters.no_alloc = True
    # It cannot skip a draft layer's tensors here. The context still leaves that layer out.
    parameters.load_mtp = True
    return llama_cpp.llama_model_init_from_user(keys, leave_unset, None, parameters)


@llama_cpp.llama_model_set_tensor_data_t
def leave_unset(tensor, _):
    pass


def allocated(model, tokens, slots):
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_ctx = tokens
    parameters.n_seq_max = slots
    # The defaults of llama.cpp's programs, where they differ from the library's.
    parameters.kv_unified = slots > 1
    parameters.swa_full = False
    context = llama_cpp.llama_init_from_model(model, parameters)
    assert context, "llama.cpp made no context"
    breakdown = function("_Z26llama_get_memory_breakdownPK13llama_context", Breakdown, ctypes.c_void_p)(context)
    nodes = [Node.from_address(address) for address in {breakdown.first, breakdown.last}]
    assert len(nodes) == breakdown.size
    output = 4 * slots * llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    sizes = {"cache": sum(node.context for node in nodes), "buffers": output + sum(node.compute for node in nodes)}
    llama_cpp.llama_free(context)
    return sizes


models = {}
results = []
for path, tokens, slots in json.load(sys.stdin):
    if path not in models:
        models[path] = load(path)
        assert models[path], f"llama.cpp did not load {path}"
    results.append(allocated(models[path], tokens, slots))
print(json.dumps(results))

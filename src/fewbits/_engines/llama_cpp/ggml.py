"""The part of ggml's C interface that holds and runs a graph. llama-cpp-python has no bindings for it."""

import ctypes
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from fewbits._engines.llama_cpp.model import llama_cpp, version
from fewbits._engines.llama_cpp.process import INSTALL, missing_from_binding

#: A tensor's flags.
OUTPUT = 2
COMPUTE = 16
#: The use of a buffer that holds a model's weights.
WEIGHTS = 1
#: Kinds of device.
CPU = 0
GPU = 1
INTEGRATED_GPU = 2
ACCELERATOR = 3


class Tensor(ctypes.Structure):
    pass


Tensor._fields_ = [
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", c_void_p * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", c_char * 64),
]


class ContextParameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_LIBRARIES = [
    llama_cpp._ctypes_extensions.load_shared_library(name, llama_cpp.llama_cpp._base_path)
    for name in ("ggml-base", "ggml")
]


def _function(name: str, result: Any, *arguments: Any) -> Any:
    for library in _LIBRARIES:
        if hasattr(library, f"ggml_{name}"):
            return ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library))
    raise missing_from_binding(f"ggml_{name}")


init = _function("init", c_void_p, ContextParameters)
free = _function("free", None, c_void_p)
tensor_overhead = _function("tensor_overhead", c_size_t)
new_tensor = _function("new_tensor", c_void_p, c_void_p, c_int32, c_int32, POINTER(c_int64))
view_1d = _function("view_1d", c_void_p, c_void_p, c_void_p, c_int64, c_size_t)
nbytes = _function("nbytes", c_size_t, c_void_p)
get_name = _function("get_name", c_void_p, c_void_p)
op_name = _function("op_name", c_char_p, c_int32)

graph_overhead = _function("graph_overhead_custom", c_size_t, c_size_t, c_bool)
new_graph = _function("new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
add_to_graph = _function("build_forward_expand", None, c_void_p, c_void_p)

device_count = _function("backend_dev_count", c_size_t)
device = _function("backend_dev_get", c_void_p, c_size_t)
device_kind = _function("backend_dev_type", c_int32, c_void_p)
device_registry = _function("backend_dev_backend_reg", c_void_p, c_void_p)
registry_function = _function("backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
new_backend = _function("backend_dev_init", c_void_p, c_void_p, c_char_p)
free_backend = _function("backend_free", None, c_void_p)

buffer_from_memory = _function("backend_cpu_buffer_from_ptr", c_void_p, c_void_p, c_size_t)
free_buffer = _function("backend_buffer_free", None, c_void_p)
buffer_usage = _function("backend_buffer_get_usage", c_int32, c_void_p)
set_buffer_usage = _function("backend_buffer_set_usage", None, c_void_p, c_int32)
place_tensor = _function("backend_tensor_alloc", c_int32, c_void_p, c_void_p, c_void_p)
read_tensor = _function("backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)

new_scheduler = _function("backend_sched_new", c_void_p, c_void_p, c_void_p, c_int32, c_size_t, c_bool, c_bool)
free_scheduler = _function("backend_sched_free", None, c_void_p)
allocate_graph = _function("backend_sched_alloc_graph", c_bool, c_void_p, c_void_p)
compute_graph = _function("backend_sched_graph_compute", c_int32, c_void_p, c_void_p)


def tensor_at(address: int) -> Tensor:
    return Tensor.from_address(address)


def _check_layout() -> None:
    """The name is the last field that we read, so any change before it moves it."""
    probe = Tensor()
    if get_name(ctypes.addressof(probe)) != ctypes.addressof(probe) + Tensor.name.offset:
        raise ImportError(f"fewbits cannot read the tensors of {version()}. Install one that it knows with: {INSTALL}")


_check_layout()

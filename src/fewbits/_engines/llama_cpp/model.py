"""A model and a context of llama.cpp's, through llama-cpp-python's plain bindings."""

import ctypes
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewbits._engines.llama_cpp.process import INSTALL, LlamaCppError, UnknownArchitectureError, missing_from_binding
from fewbits._kernels.cpu.pool import num_threads
from fewbits._version import is_recent_llama_binding
from fewbits._words import cause_of

try:
    import llama_cpp as llama_cpp
except (ImportError, RuntimeError, OSError, AttributeError) as error:  # It loads its library as it is imported.
    raise ImportError(f"llama.cpp cannot be loaded: {cause_of(error)}. Install it with: {INSTALL}") from None

_BINDING_VERSION = getattr(llama_cpp, "__version__", "0")
if not is_recent_llama_binding(_BINDING_VERSION):
    raise ImportError(f"llama-cpp-python {_BINDING_VERSION} is too old for fewbits. Update it with: {INSTALL}")

_ERROR_LEVEL = 4
_UNKNOWN_ARCHITECTURE = re.compile(r"unknown model architecture: '(.*)'")
#: What llama.cpp has logged as errors since the last call that may fail.
_errors: list[str] = []
#: Lists that get all that it logs.
_listeners: list[list[str]] = []


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())
    for lines in _listeners:
        lines.append(text.decode(errors="replace"))


llama_cpp.llama_log_set(_log, None)
llama_cpp.llama_backend_init()


@contextmanager
def logged() -> Iterator[list[str]]:
    """Collect what llama.cpp logs meanwhile, at every level."""
    _listeners.append([])
    try:
        yield _listeners[-1]
    finally:
        _listeners.pop()


def version() -> str:
    return f"llama.cpp {llama_cpp.llama_version().decode()} (llama-cpp-python {_BINDING_VERSION})"


def _failure(what: str) -> LlamaCppError:
    """The first error is the cause, and each later one is a caller that passes it on."""
    cause = re.sub(r"^(\w+: )?(error loading model: )?", "", _errors[0]) if _errors else "it gave no cause"
    return LlamaCppError(f"{what}: {cause}")


class Model:
    def __init__(self, pointer: int, label: str) -> None:
        self.pointer = pointer
        self.label = label
        self.vocabulary = llama_cpp.llama_model_get_vocab(pointer)
        self.vocabulary_size: int = llama_cpp.llama_vocab_n_tokens(self.vocabulary)

    def setting(self, name: str) -> str:
        """Return the value of one of the architecture's keys, such as `block_count`, or "" if the file lacks it."""
        return self._key(f"{self._key('general.architecture')}.{name}")

    def _key(self, name: str) -> str:
        value = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_meta_val_str(self.pointer, name.encode(), value, len(value))
        return value.value.decode(errors="replace")


@contextmanager
def loaded_model(path: Path, label: str, **settings: Any) -> Iterator[Model]:
    """`settings` are fields of `llama_model_params`. By default all layers go to any GPU."""
    parameters = _with_settings(llama_cpp.llama_model_default_params(), settings)
    _errors.clear()
    pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters)
    if not pointer:
        if unknown := _UNKNOWN_ARCHITECTURE.search("\n".join(_errors)):
            raise UnknownArchitectureError(f"{label} has the architecture {unknown[1]}, which {version()} lacks")
        raise _failure(f"llama.cpp cannot load {label}")
    try:
        yield Model(pointer, label)
    finally:
        llama_cpp.llama_model_free(pointer)


class Context:
    def __init__(self, pointer: int, model: Model) -> None:
        self.pointer = pointer
        self.model = model

    def clear(self) -> None:
        """Forget every sequence."""
        if memory := llama_cpp.llama_get_memory(self.pointer):
            llama_cpp.llama_memory_clear(memory, True)

    def decode(self, tokens: NDArray[Any], first_position: int = 0, outputs: NDArray[np.bool_] | bool = True) -> None:
        """Run `tokens`, which is [sequences, length]. `outputs` says at which of them logits are wanted."""
        self._run(llama_cpp.llama_decode, tokens, first_position, outputs)

    def encode(self, tokens: NDArray[Any]) -> None:
        """Run the encoder of a model that has one, such as T5."""
        self._run(llama_cpp.llama_encode, tokens, 0, True)

    def logits(self, count: int) -> NDArray[np.float32]:
        """Return a view of the logits of the last batch's `count` outputs. The next batch overwrites it."""
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.pointer), (count, self.model.vocabulary_size))

    def embeddings(self, count: int) -> NDArray[np.float32]:
        """As `logits`, for a context that gives each token's embedding."""
        width = llama_cpp.llama_model_n_embd_out(self.model.pointer)
        return np.ctypeslib.as_array(llama_cpp.llama_get_embeddings(self.pointer), (count, width))

    def _run(self, function: Any, tokens: NDArray[Any], first_position: int, outputs: NDArray[np.bool_] | bool) -> None:
        indices: NDArray[np.int32] = np.indices(tokens.shape, np.int32)
        sequences = indices[0]
        positions = indices[1]
        addresses = sequences.ctypes.data + sequences.itemsize * np.arange(tokens.size, dtype=np.uintp)
        fields: dict[str, NDArray[Any]] = {
            "token": np.ascontiguousarray(tokens, np.int32),
            "pos": positions + np.int32(first_position),
            "n_seq_id": np.ones(tokens.size, np.int32),
            "seq_id": addresses,
            "logits": np.full(tokens.shape, outputs, np.int8),
        }
        batch = llama_cpp.llama_batch(n_tokens=tokens.size)
        for name, values in fields.items():
            setattr(batch, name, ctypes.cast(values.ctypes.data, type(getattr(batch, name))))
        _errors.clear()
        if function(self.pointer, batch) != 0:
            raise _failure(f"llama.cpp cannot run {self.model.label}")
        llama_cpp.llama_synchronize(self.pointer)


@contextmanager
def context_for(model: Model, length: int, sequences: int = 1, **settings: Any) -> Iterator[Context]:
    """Make room for `sequences` of `length` tokens, in one batch. `settings` are fields of `llama_context_params`."""
    tokens = length * sequences
    usual = {
        "n_ctx": tokens,
        "n_batch": tokens,
        "n_ubatch": tokens,
        "n_seq_max": sequences,
        "n_threads": num_threads(),
        "n_threads_batch": num_threads(),
    }
    parameters = _with_settings(llama_cpp.llama_context_default_params(), usual | settings)
    _errors.clear()
    pointer = llama_cpp.llama_init_from_model(model.pointer, parameters)
    if not pointer:
        raise _failure(f"llama.cpp cannot run {model.label}")
    try:
        yield Context(pointer, model)
    finally:
        llama_cpp.llama_free(pointer)


def _with_settings(parameters: Any, settings: dict[str, Any]) -> Any:
    for name, value in settings.items():
        # A structure takes any attribute, also one that llama.cpp has since renamed.
        if not hasattr(parameters, name):
            raise missing_from_binding(name)
        setattr(parameters, name, value)
    return parameters

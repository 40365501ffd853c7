"""Filling parts of a weightless transformers model from a `Checkpoint`, and emptying them again."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from fewbits._architectures import Architecture, expert_of, meta_model
from fewbits._arrays import as_floats_or_widened
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.experts import stacked, stacks_of_parts
from fewbits._checkpoints.matrices import transposed_back, untransposed_name
from fewbits._engines.memory import release_freed_memory, says_out_of_memory
from fewbits._words import first_few


class Location(NamedTuple):
    """Where a stored tensor lies in the model: it is a parameter, or some rows of one expert in a stack."""

    parameter: str
    expert: int | None = None
    rows: slice = slice(None)
    is_transposed: bool = False

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        """Return a view of the parameter, or of its gradient, in the stored tensor's shape."""
        matrix = whole if self.expert is None else whole[self.expert]
        if self.is_transposed:
            matrix = matrix.T
        return matrix if self.expert is None else matrix[self.rows]


def weightless_model(config: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Any:
    """Build a model with its parameters on the meta device. Its buffers, such as rotary tables, are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return None if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = meta_model.model_class(config)._from_config(config, dtype=dtype)
    for module in model.modules():
        module._buffers.update({name: buffer.to(device) for name, buffer in module.named_buffers(recurse=False)})
    return model.eval().requires_grad_(False)


class Weights:
    """A key is the model's name for a parameter or buffer. A name is the checkpoint's, for a stored tensor."""

    def __init__(
        self,
        model: Any,
        checkpoint: Checkpoint,
        architecture: Architecture,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model = model
        self._given = checkpoint
        self._experts = architecture.experts
        # Our view fills a stack an expert at a time, where transformers' merging holds it three times over.
        stacks = meta_model.destinations(model, stacks_of_parts(checkpoint, self._experts))
        self._checkpoint = stacked(transposed_back(checkpoint), self._experts, stacks)
        self._destinations = meta_model.destinations(model, self._checkpoint)
        #: Set for a model that is held whole.
        self.keep_loaded = False
        rules = meta_model.conversions_of(model)
        self._settings = LoadStateDictConfig(dtype=dtype, device_map={"": device}, weight_mapping=rules)
        #: For each parameter or buffer, the stored tensors that make it, under the names that transformers is given.
        self.sources: dict[str, dict[str, Tensor]] = {}
        for name, destination in self._destinations.items():
            self.sources.setdefault(destination.key, {})[name] = self._checkpoint[name]
        # Either of two tied weights may be the one that is stored.
        for tied, source in model.all_tied_weights_keys.items():
            self._borrow_source(source, lender=tied)
        for tied, source in model.all_tied_weights_keys.items():
            self._borrow_source(tied, lender=source)
        # No text reaches a tower, so it is never loaded. But a model's `device` is that of its first parameter.
        for key, parameter in list(model.named_parameters()):
            if architecture.tower_of(key):
                self.set(key, torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape))

    def location(self, name: str) -> Location | None:
        """Return None if the model does not use the tensor."""
        untransposed = untransposed_name(name)
        if untransposed in self._destinations:
            return Location(self._destinations[untransposed].key, is_transposed=untransposed != name)
        stack = self._experts.stack_of(name)
        expert = expert_of(name)
        if stack is None or expert is None or stack not in self._destinations:
            return None
        height = self._given[name].shape[0]
        first_row = height * self._experts.part_names(stack, expert).index(name)
        rows = slice(first_row, first_row + height)
        return Location(self._destinations[stack].key, expert, rows, self._experts.is_held_transposed)

    def is_converted(self, name: str) -> bool:
        """Tell whether transformers does more to this tensor, as it loads it, than rename it."""
        loaded_as = untransposed_name(name)
        if loaded_as not in self._destinations:
            loaded_as = str(self._experts.stack_of(name))
        return self._destinations[loaded_as].is_converted

    def load(self, keys: Collection[str]) -> None:
        """Fill these parameters and stored buffers."""
        state = {name: _Lazy(tensor) for key in keys for name, tensor in self.sources.get(key, {}).items()}
        with meta_model.quietly():
            report = convert_and_load_state_dict_in_model(self.model, state, self._settings)[0]
        # transformers notes whatever goes wrong as it merges or splits a tensor, and goes on without it.
        for key, cause in report.conversion_errors.items():
            if says_out_of_memory(cause):
                raise MemoryError(f"while loading {key}")
        for key, found, wanted in report.mismatched_keys:
            raise ValueError(f"config.json gives {key} the shape {tuple(wanted)}, but it is stored as {tuple(found)}")
        parameters = self._parameters_among(keys)
        lacking = [key for key, parameter in parameters.items() if parameter.is_meta]
        if lacking:
            raise ValueError(f"{self._given.label} lacks {first_few(lacking)}")
        for parameter in parameters.values():
            parameter.requires_grad_(False)

    def set(self, key: str, values: torch.Tensor) -> None:
        module, _, attribute = key.rpartition(".")
        self.model.get_submodule(module)._parameters[attribute] = nn.Parameter(values, requires_grad=False)

    @contextmanager
    def loaded(self, keys: Collection[str]) -> Iterator[None]:
        try:
            self.load(keys)
            yield
        finally:
            self.unload(keys)

    def unload(self, keys: Collection[str]) -> None:
        if not self.keep_loaded:
            self._move_to_meta(keys)
        release_freed_memory()

    def _move_to_meta(self, keys: Collection[str]) -> None:
        for key, parameter in self._parameters_among(keys).items():
            self.set(key, torch.empty_like(parameter, device="meta"))

    def _parameters_among(self, keys: Collection[str]) -> dict[str, nn.Parameter]:
        parameters = {}
        for key in keys:
            module, _, attribute = key.rpartition(".")
            held = getattr(self.model.get_submodule(module), attribute)
            if isinstance(held, nn.Parameter):
                parameters[key] = held
        return parameters

    def _borrow_source(self, key: str, lender: str) -> None:
        """If nothing is stored for the key, fill it from the one tensor that is stored for the lender."""
        stored = list(self.sources.get(lender, {}).values())
        if key not in self.sources and len(stored) == 1:
            self.sources[key] = {key: stored[0]}


@dataclass
class _Lazy:
    """transformers reads a stored tensor by indexing it with `...`."""

    tensor: Tensor

    def __getitem__(self, _: Any) -> torch.Tensor:
        return as_torch(self.tensor)


def as_torch(tensor: Tensor) -> torch.Tensor:
    """Copy a tensor, into float32 if it is floating. It is read a slab at a time, so only the copy takes memory."""
    if not tensor.dtype.startswith(("float", "bfloat")):
        return torch.tensor(tensor.read().data, device="cpu")
    result = torch.empty(tensor.shape or (1,), device="cpu")
    for start, stop in tensor.slabs().bounds:
        data, dtype, _ = as_floats_or_widened(tensor.rows(start, stop))
        native = data.astype(data.dtype.newbyteorder("="), copy=False)
        # Torch takes no bfloat16 from NumPy, so the bits cross as integers.
        with warnings.catch_warnings(action="ignore"):  # That a mapped file is not writable.
            words = torch.from_numpy(native.view(f"i{data.itemsize}"))
        result[start:stop] = words.view(getattr(torch, dtype))
    return result.view(tensor.shape)

"""Finding a model's weights and their input axes, and running its layers with other weights or inputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

from fewbits._engines.modules.structures import Batch


class Weight(NamedTuple):
    name: str
    #: The module whose call uses it, and that module's name.
    layer: str
    owner: nn.Module
    attribute: str

    @property
    def value(self) -> torch.Tensor:
        value: torch.Tensor = self.owner._parameters[self.attribute]  # type: ignore[assignment]
        return value


def weights_of(model: nn.Module) -> list[Weight]:
    """List every parameter, once for each module that holds it."""
    modules = dict(model.named_modules())
    weights = []
    for name, module in modules.items():
        parent = name.rpartition(".")[0]
        # Attention reads its out_proj's weight without calling it.
        is_never_called = name and type(modules[parent]).forward is nn.MultiheadAttention.forward
        layer = parent if is_never_called else name
        for attribute, _ in module.named_parameters(recurse=False):
            weights.append(Weight(f"{name}.{attribute}".lstrip("."), layer, module, attribute))
    return weights


def known_axis(weight: Weight, guess: int | None) -> int | None:
    """Return the weight's input axis where its module's type tells it, and otherwise `guess`."""
    owner = weight.owner
    if weight.value.ndim < 2:
        return guess
    if isinstance(owner, _ConvNd):
        if owner.transposed:
            return 0
        is_depthwise = weight.value.shape[1] <= 1
        return None if is_depthwise else 1
    if type(owner).__name__ == "Conv1D" and weight.value.ndim == 2:  # GPT-2's linear layer, in transformers.
        return 0
    return 1 if isinstance(owner, nn.Linear) else guess


@contextmanager
def replaced(values: Mapping[Weight, torch.Tensor]) -> Iterator[None]:
    """Only the owning module sees each new value, so a weight tied to it stays as it is."""
    with ExitStack() as stack:
        for weight, value in values.items():
            stack.callback(setattr, weight.owner, weight.attribute, weight.value)
            setattr(weight.owner, weight.attribute, nn.Parameter(value, requires_grad=False))
        yield


def with_activations(layer: nn.Module, batch: Batch, change: Callable[[torch.Tensor, int], torch.Tensor]) -> Batch:
    """Return the batch with `change(tensor, axis)` applied to the layer's activations, and not to masks or states."""
    # Arguments go by their position, and keywords by their name.
    given: dict[Any, Any] = {**dict(enumerate(batch.arguments)), **batch.keywords}
    axis = -1 - len(layer.kernel_size) if isinstance(layer, _ConvNd) else -1
    # A tensor that is passed twice, as to self-attention, must still be one tensor.
    changed: dict[int, Any] = {}
    for key in _activation_keys(layer, list(given)):
        value = given[key]
        if isinstance(value, nn.utils.rnn.PackedSequence):
            given[key] = value._replace(data=change(value.data, -1))
        elif isinstance(value, torch.Tensor) and value.is_floating_point():
            if id(value) not in changed:
                changed[id(value)] = change(value, axis)
            given[key] = changed[id(value)]
    arguments = tuple(given[position] for position in range(len(batch.arguments)))
    keywords = {name: given[name] for name in batch.keywords}
    return Batch(arguments, keywords)


def _activation_keys(layer: nn.Module, keys: list[int | str]) -> list[int | str]:
    """Pick, from the positions and names of a layer's arguments, those of its activations."""
    if isinstance(layer, nn.MultiheadAttention):
        activations: list[int | str] = [0, 1, 2, "query", "key", "value"]
        return [key for key in activations if key in keys]
    is_leaf = next(layer.children(), None) is None
    if not is_leaf and not isinstance(layer, nn.Linear | _ConvNd):
        # It holds a table, such as position embeddings, beside the modules that do the work.
        return []
    if "input" in keys:
        return ["input"]
    return keys[:2] if isinstance(layer, nn.Bilinear) else keys[:1]

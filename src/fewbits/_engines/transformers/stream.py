"""Running a causal language model one decoder layer at a time, so that it need not fit in memory.

The model's own forward pass still does all that lies outside the layers. Run with stand-ins for them, it shows what
each layer is called with; run with a stand-in that returns the last hidden states, it turns those into logits.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fewbits._architectures import Architecture, meta_model
from fewbits._checkpoints import Checkpoint
from fewbits._engines.memory import LOGITS, check_memory
from fewbits._engines.precision import memory_errors, running
from fewbits._engines.transformers.hidden_states import (
    Call,
    HiddenStates,
    Layer,
    StopForward,
    Wrapper,
    first_tensor,
    forward_replaced,
    wrapper_like,
)
from fewbits._engines.transformers.scratch import Activations, Scratch
from fewbits._engines.transformers.weights import Location, Weights, as_torch, weightless_model
from fewbits._engines.transformers.whole_model import WholeModel

#: The fewest positions whose logits are taken at a time, however large the vocabulary.
_FEWEST_POSITIONS = 128


class _Trace(NamedTuple):
    """What each layer got and gave, in the order that they ran in the model's own forward pass."""

    numbers: list[int]
    inputs: list[torch.Tensor]
    calls: list[Call]
    outputs: list[torch.Tensor]


class LayerStream:
    """It computes in float32, whatever the checkpoint holds."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, config: Any, device: torch.device) -> None:
        self.architecture = architecture
        self.config = config
        self.device = device
        #: The layers that the model passes over when it gets only text, such as those that attend to a picture.
        self._unreached: set[str] = set()
        #: For each layer, how it returns its output.
        self._wrappers: list[Wrapper] = []
        self._build(checkpoint)
        with running(device):
            self.is_streamed = self._layers_run_apart()
        if not self.is_streamed:
            self._join_layers()

    def of(self, checkpoint: Checkpoint, config: Any = None) -> "LayerStream":
        """Return the same model with other weights, and with another config if one is given."""
        twin = copy.copy(self)
        if config is not None:
            twin.config = config
        twin._build(checkpoint)
        if not self.is_streamed:
            twin._join_layers()
        return twin

    def __len__(self) -> int:
        return len(self._layers)

    def layers(self, numbers: Iterable[int] | None = None) -> Iterator[Layer]:
        """Yield each layer, with its weights loaded until the next is asked for."""
        if numbers is None:
            numbers = range(len(self))
        for number in numbers:
            layer = self._layers[number]
            with self.weights.loaded(layer.keys):
                yield layer

    def reload(self, layer: Layer) -> None:
        """Undo whatever was done to a loaded layer's weights."""
        self.weights.unload(layer.keys)
        self.weights.load(layer.keys)

    def start(self, batches: Sequence[torch.Tensor], scratch: Scratch) -> HiddenStates:
        """Embed the tokens."""
        hidden = Activations(scratch)
        calls_by_batch: list[list[Call]] = []
        with self.embedding():
            for batch, tokens in enumerate(batches):
                hidden[batch], calls = self._embed(tokens.to(self.device))
                if calls_by_batch:
                    _share_equal_tensors(calls, calls_by_batch[-1])
                calls_by_batch.append(calls)
        return HiddenStates(batches, hidden, calls_by_batch)

    @contextmanager
    def embedding(self) -> Iterator[None]:
        """Within this, `embedding_gradient` works."""
        with self.weights.loaded(self._embedding_keys):
            yield

    def embedding_gradient(self, tokens: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """Return the embedding's gradient, as a sparse tensor, from that at the first layer's input."""
        table = self.model.get_input_embeddings()
        table.sparse = True
        table.padding_idx = None
        with torch.enable_grad():
            table.weight.requires_grad_()
            embedded, _ = self._embed(tokens.to(self.device))
            table_gradient: torch.Tensor = torch.autograd.grad(embedded, table.weight, gradient)[0]
        table.weight.requires_grad_(False)
        return table_gradient

    def locations(self, layer: Layer, names: Iterable[str]) -> dict[str, Location]:
        """Locate those of the named tensors that this loaded layer holds just as they are stored."""
        keys = set(layer.keys)
        locations = {}
        for name in names:
            location = self.weights.location(name)
            if location is not None and location.parameter in keys and self._is_as_stored(name, location):
                locations[name] = location
        return locations

    def module_at(self, location: Location) -> nn.Module:
        module: nn.Module = self.model.get_submodule(location.parameter.rpartition(".")[0])
        return module

    def weight_at(self, location: Location) -> torch.Tensor:
        """Return a view of a loaded weight, in its stored shape."""
        return location.within(self.model.get_parameter_or_buffer(location.parameter).detach())

    @contextmanager
    def head(self, lender: "LayerStream | None" = None) -> Iterator[None]:
        """Within this, `logits` works. A lender whose head is loaded, and is the same tensor, shares it."""
        keys = self._head_keys
        if lender is not None and all(self.weights.sources.get(key) == lender.weights.sources.get(key) for key in keys):
            for key in keys:
                self.weights.set(key, lender.model.get_parameter(key))
        else:
            self.weights.load(keys)
        # The model embeds tokens whose result the stand-ins then drop, so a table of zeros that takes no memory serves.
        for key in self._embedding_keys:
            self.weights.set(key, torch.zeros(()).expand(self.model.get_parameter(key).shape))
        try:
            yield
        finally:
            self.weights.unload([*keys, *self._embedding_keys])

    def chunks(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        """Split the last layer's output into a few positions of one sample at a time."""
        vocabulary = self.config.get_text_config().vocab_size
        positions = max(_FEWEST_POSITIONS, LOGITS // vocabulary)
        samples = hidden.split(1, self._batch_axis)
        return [chunk for sample in samples for chunk in sample.split(positions, self._batch_axis + 1)]

    def positions_in(self, chunk: torch.Tensor) -> int:
        return chunk.shape[self._batch_axis + 1]

    def logits(self, chunk: torch.Tensor) -> torch.Tensor:
        """Return [positions, vocabulary], after the final norm, the head, and any scaling or capping."""
        tokens = torch.zeros(1, self.positions_in(chunk), dtype=torch.int64)
        if not self.is_streamed:
            with self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: (chunk,)):
                return self._forward(tokens[:, :1])[0]

        def return_chunk(layer: Layer, *_: Any, **__: Any) -> Any:
            return self._wrappers[layer.number](chunk)

        with self._standing_in(return_chunk):
            return self._forward(tokens)[0]

    def head_inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return [tokens, width], after the final norm."""
        if not self.is_streamed:  # Its one layer ends at the head.
            return hidden.flatten(0, -2)
        inputs: list[torch.Tensor] = []

        def stop(_: nn.Module, arguments: tuple[torch.Tensor]) -> None:
            inputs.append(arguments[0].flatten(0, -2))
            raise StopForward

        for chunk in self.chunks(hidden):
            with self.model.get_output_embeddings().register_forward_pre_hook(stop), suppress(StopForward):
                self.logits(chunk)
        return torch.cat(inputs) if inputs else hidden.flatten(0, -2)

    def _build(self, checkpoint: Checkpoint) -> None:
        """Make the model, find its layers, embedding and head, and load the little that lies outside those."""
        self.checkpoint = checkpoint
        with meta_model.quietly():
            self.model = weightless_model(copy.deepcopy(self.config), self.device)
            self.weights = Weights(self.model, checkpoint, self.architecture, self.device)
        modules = {
            name: module for name, module in self.model.named_modules() if not self.architecture.tower_of(f"{name}.")
        }

        layers = _decoder_layers(self.model, modules)
        keys_by_layer = {name: list(module.state_dict(prefix=f"{name}.")) for name, module in layers.items()}
        self._layer_names = [name for name in layers if name not in self._unreached]
        self._layers = [
            Layer(number, layers[name], keys_by_layer[name]) for number, name in enumerate(self._layer_names)
        ]

        head = self.model.get_output_embeddings()
        if head is None:
            raise ValueError("it has no head that predicts tokens")
        self._embedding_keys = _weight_keys(self.model.get_input_embeddings(), modules)
        self._head_keys = _weight_keys(head, modules)
        #: The stored tensors that are the embedding and the head. If they are tied, these are the same.
        self.embedding_name = self._stored_name(self._embedding_keys)
        self.head_name = self._stored_name(self._head_keys)

        loaded_later = {*self._embedding_keys, *self._head_keys}.union(*keys_by_layer.values())
        others = [key for key in self.model.state_dict() if key not in loaded_later]
        self.weights.load([key for key in others if not self.architecture.tower_of(key)])

    def _stored_name(self, keys: list[str]) -> str:
        stored = [tensor.name for key in keys for tensor in self.weights.sources.get(key, {}).values()]
        return stored[0] if len(stored) == 1 else ""

    def _is_as_stored(self, name: str, location: Location) -> bool:
        if not self.weights.is_converted(name):
            return True
        return torch.equal(self.weight_at(location).cpu(), as_torch(self.checkpoint[name]))

    def _layers_run_apart(self) -> bool:
        """Tell whether each layer gets just the last one's output, and what it would get with stand-ins before it."""
        tokens = torch.arange(1, 6)[None]
        length = tokens.shape[1]
        try:
            trace, expected_logits = self._traced_forward(tokens)
            reached = {self._layer_names[number] for number in trace.numbers}
            if 0 < len(reached) < len(self._layers):
                self._unreached |= set(self._layer_names) - reached
                self._wrappers.clear()
                self._build(self.checkpoint)
                return self._layers_run_apart()

            last_output = trace.outputs[-1]
            if length not in last_output.shape:
                return False
            self._batch_axis = last_output.shape.index(length) - 1
            # Try it, to compare.
            self.is_streamed = True
            with memory_errors():
                stand_in_calls = self.start([tokens], Scratch(1 << 30)).calls[0]
                with self.head():
                    logits = self.logits(last_output)
        except (TypeError, AttributeError, IndexError, RuntimeError):
            return False
        return (
            trace.numbers == [layer.number for layer in self._layers]
            and _are_equal(trace.inputs[1:], trace.outputs[:-1])
            and _are_equal(_tensors_in(trace.calls), _tensors_in(stand_in_calls))
            and _are_equal([logits], [expected_logits])
        )

    def _traced_forward(self, tokens: torch.Tensor) -> tuple[_Trace, torch.Tensor]:
        """Run the model's own forward pass on one sample, loading each part as it is reached. Return its logits too."""
        trace = _Trace([], [], [], [])

        def run_layer(layer: Layer, hidden: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
            trace.numbers.append(layer.number)
            trace.inputs.append(hidden.clone())
            trace.calls.append(Call(arguments, keywords))
            with self.weights.loaded(layer.keys):
                output = type(layer.module).forward(layer.module, hidden, *arguments, **keywords)
            trace.outputs.append(first_tensor(output).clone())
            self._wrappers.append(wrapper_like(output))
            return output

        def load_head(*_: Any) -> None:
            self.weights.unload(self._embedding_keys)
            self.weights.load(self._head_keys)

        with (
            memory_errors(),
            self.weights.loaded(self._embedding_keys),
            self._standing_in(run_layer),
            self.model.get_output_embeddings().register_forward_pre_hook(load_head),
        ):
            logits = self._forward(tokens)[0]
        self.weights.unload(self._head_keys)
        return trace, logits

    def _join_layers(self) -> None:
        """For a model whose layers cannot be run apart, make all before the head one layer, which stays loaded."""
        unloaded_values = sum(parameter.numel() for parameter in self.model.parameters() if parameter.is_meta)
        check_memory(4 * unloaded_values, self.device)
        keys = [key for layer in self._layers for key in layer.keys]
        self.weights.load([*self._embedding_keys, *self._head_keys, *keys])
        self.weights.keep_loaded = True
        whole = WholeModel(self.model, [layer.module for layer in self._layers])
        self._layers = [Layer(0, whole, keys)]
        self._embedding_keys = []
        self._head_keys = []
        self._batch_axis = 0

    def _embed(self, tokens: torch.Tensor) -> tuple[torch.Tensor, list[Call]]:
        """Return the first layer's input, and what else each layer is called with."""
        if not self.is_streamed:
            return self.model.get_input_embeddings()(tokens), [Call((tokens,), {})]
        inputs: list[torch.Tensor] = []
        calls: list[Call] = []

        def record(layer: Layer, hidden: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
            inputs.append(hidden)
            calls.append(Call(arguments, keywords))
            if len(calls) == len(self._layers):
                raise StopForward
            return self._wrappers[layer.number](hidden)

        with self._standing_in(record), suppress(StopForward):
            self._forward(tokens)
        return inputs[0].float(), calls

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(input_ids=tokens, use_cache=False).logits
        return logits

    @contextmanager
    def _standing_in(self, stand_in: Callable[..., Any]) -> Iterator[None]:
        """Within this, the model calls `stand_in` in place of each layer, with that layer and its arguments."""
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(forward_replaced(layer.module, partial(stand_in, layer)))
            yield


def _decoder_layers(model: Any, modules: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the largest list of modules by name. One outside the decoder, such as a resampler's, comes second."""
    in_decoder = set(model.get_decoder().modules())

    def rank(name: str) -> tuple[bool, int]:
        return modules[name] in in_decoder, sum(parameter.numel() for parameter in modules[name].parameters())

    lists = {name: module for name, module in modules.items() if isinstance(module, nn.ModuleList)}
    if not lists:
        return {}
    best = max(lists, key=rank)
    return {f"{best}.{number}": module for number, module in enumerate(lists[best])}


def _weight_keys(wanted: nn.Module, modules: Mapping[str, nn.Module]) -> list[str]:
    return [f"{name}.weight" for name, module in modules.items() if module is wanted]


def _tensors_in(calls: list[Call]) -> list[torch.Tensor]:
    """Leave out those in a mapping: layers fill that for one another, which works a layer at a time too."""
    values = [value for call in calls for value in (*call.arguments, *call.keywords.values())]
    leaves = tree_leaves(values, is_leaf=lambda value: isinstance(value, Mapping))
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def _are_equal(firsts: list[torch.Tensor], seconds: list[torch.Tensor]) -> bool:
    """NaN counts as equal to NaN."""
    if len(firsts) != len(seconds):
        return False
    return all(
        first.shape == second.shape and first.isclose(second, rtol=0, atol=0, equal_nan=True).all()
        for first, second in zip(firsts, seconds, strict=True)
    )


def _share_equal_tensors(calls: list[Call], earlier_calls: list[Call]) -> None:
    """Masks and positions are mostly the same for every batch, and a mask has the square of a sample's length."""
    pairs = zip(_tensors_in(calls), _tensors_in(earlier_calls), strict=False)
    # All the layers get the same few tensors.
    distinct_pairs = {id(tensor): (tensor, earlier) for tensor, earlier in pairs}
    for tensor, earlier in distinct_pairs.values():
        if tensor.dtype == earlier.dtype and torch.equal(tensor, earlier):
            tensor.data = earlier

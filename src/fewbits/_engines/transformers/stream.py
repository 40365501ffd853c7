"""Running a causal language model one decoder layer at a time, so that it need not fit in memory.

The model's own forward pass still does all that lies outside the layers. Run with stand-ins for them, it shows what
each layer is called with; run with a stand-in that returns the last hidden states, it turns those into logits.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fewbits._architectures import Architecture, meta_model
from fewbits._checkpoints import Checkpoint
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
from fewbits._engines.transformers.memory import LOGITS, check_memory
from fewbits._engines.transformers.products import memory_errors, running
from fewbits._engines.transformers.scratch import Activations, Scratch
from fewbits._engines.transformers.weights import Location, Weights, as_torch, weightless_model
from fewbits._engines.transformers.whole_model import WholeModel


class LayerStream:
    """It computes in float32, whatever the checkpoint holds."""

    def __init__(self, checkpoint: Checkpoint, architecture: Architecture, config: Any, device: torch.device) -> None:
        self.architecture, self.config, self.device = architecture, config, device
        #: The layers that the model passes over when it gets only text, such as those that attend to a picture.
        self._unreached: set[str] = set()
        self._build(checkpoint)
        self._wrappers: list[Wrapper] = []
        with running(device):
            self.is_streamed = self._layers_run_apart()
        if not self.is_streamed:
            self._join_layers()

    def of(self, checkpoint: Checkpoint) -> "LayerStream":
        """The same model with other weights."""
        twin = copy.copy(self)
        twin._build(checkpoint)
        if not self.is_streamed:
            twin._join_layers()
        return twin

    def __len__(self) -> int:
        return len(self._layers)

    def layers(self, numbers: Iterable[int] | None = None) -> Iterator[Layer]:
        """Each layer, with its weights loaded until the next is asked for."""
        for layer in self._layers if numbers is None else map(self._layers.__getitem__, numbers):
            with self.weights.loaded(layer.keys):
                yield layer

    def start(self, batches: Sequence[torch.Tensor], scratch: Scratch) -> HiddenStates:
        """Embed the tokens."""
        hidden, calls = Activations(scratch), list[list[Call]]()
        with self.embedding():
            for batch, tokens in enumerate(batches):
                hidden[batch], layer_calls = self._embed(tokens.to(self.device))
                _share_equal_tensors(layer_calls, calls[-1] if calls else [])
                calls.append(layer_calls)
        return HiddenStates(batches, hidden, calls)

    @contextmanager
    def embedding(self) -> Iterator[None]:
        """Within this, `embedding_gradient` works."""
        with self.weights.loaded(self._embedding_keys):
            yield

    def embedding_gradient(self, tokens: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        """The embedding's, as a sparse tensor, from that at the first layer's input."""
        table = self.model.get_input_embeddings()
        table.sparse, table.padding_idx = True, None
        with torch.enable_grad():
            table.weight.requires_grad_()
            found: torch.Tensor = torch.autograd.grad(self._embed(tokens.to(self.device))[0], table.weight, gradient)[0]
        table.weight.requires_grad_(False)
        return found

    def locations(self, layer: Layer, names: Iterable[str]) -> dict[str, Location]:
        """Those of the named tensors that this loaded layer holds just as they are stored."""
        keys, found = set(layer.keys), {}
        for name in names:
            if (location := self.weights.location(name)) and location.parameter in keys:
                held = location.within(self.model.get_parameter_or_buffer(location.parameter))
                if not self.weights.is_converted(name) or torch.equal(held.cpu(), as_torch(self.checkpoint[name])):
                    found[name] = location
        return found

    def module_at(self, location: Location) -> nn.Module:
        module: nn.Module = self.model.get_submodule(location.parameter.rpartition(".")[0])
        return module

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
        """The last layer's output, a sample and a few positions at a time."""
        vocabulary = self.config.get_text_config().vocab_size
        samples = hidden.split(1, self._batch_axis)
        return [chunk for each in samples for chunk in each.split(max(128, LOGITS // vocabulary), self._batch_axis + 1)]

    def logits(self, chunk: torch.Tensor) -> torch.Tensor:
        """[positions, vocabulary], after the final norm, the head, and any scaling or capping."""
        tokens = torch.zeros(1, chunk.shape[self._batch_axis + 1], dtype=torch.int64)
        if not self.is_streamed:
            with self.model.get_output_embeddings().register_forward_pre_hook(lambda *_: (chunk,)):
                return self._forward(tokens[:, :1])[0]
        with self._standing_in(lambda layer, *_, **__: self._wrappers[layer.number](chunk)):
            return self._forward(tokens)[0]

    def head_inputs(self, hidden: torch.Tensor) -> torch.Tensor:
        """[tokens, width], after the final norm."""
        given: list[torch.Tensor] = []

        def stop(_: nn.Module, arguments: tuple[torch.Tensor]) -> None:
            given.append(arguments[0].flatten(0, -2))
            raise StopForward

        for chunk in self.chunks(hidden) if self.is_streamed else ():
            with self.model.get_output_embeddings().register_forward_pre_hook(stop), suppress(StopForward):
                self.logits(chunk)
        return torch.cat(given) if given else hidden.flatten(0, -2)

    def _build(self, checkpoint: Checkpoint) -> None:
        with meta_model.quietly():
            self.checkpoint, self.model = checkpoint, weightless_model(copy.deepcopy(self.config), self.device)
            self.weights = Weights(self.model, checkpoint, self.architecture, self.device)
        modules = {
            name: each for name, each in self.model.named_modules() if not self.architecture.tower_of(f"{name}.")
        }
        found = _decoder_layers(self.model, modules)
        keys = {name: list(module.state_dict(prefix=f"{name}.")) for name, module in found.items()}
        reached = [name for name in found if name not in self._unreached]
        self._layers = [Layer(number, found[name], keys[name]) for number, name in enumerate(reached)]
        self._layer_names = reached
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if head is None:
            raise ValueError("it has no head that predicts tokens")
        self._embedding_keys, self._head_keys = (
            [f"{name}.weight" for name, module in modules.items() if module is end] for end in (embedding, head)
        )
        #: The stored tensors that are the embedding and the head. If they are tied, these are the same.
        self.embedding_name, self.head_name = map(self._stored_name, (self._embedding_keys, self._head_keys))
        later = {*self._embedding_keys, *self._head_keys, *itertools.chain(*keys.values())}
        self.weights.load([k for k in self.model.state_dict() if k not in later and not self.architecture.tower_of(k)])

    def _stored_name(self, keys: list[str]) -> str:
        stored = [tensor.name for key in keys for tensor in self.weights.sources.get(key, {}).values()]
        return stored[0] if len(stored) == 1 else ""

    def _layers_run_apart(self) -> bool:
        """Whether each layer gets just the last one's output, and what it would get with stand-ins before it."""
        tokens, inputs, outputs, calls = torch.arange(1, 6)[None], [], [], list[Call]()

        def run(layer: Layer, hidden: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
            inputs.append((layer.number, hidden.clone()))
            calls.append(Call(arguments, keywords))
            with self.weights.loaded(layer.keys):
                result = type(layer.module).forward(layer.module, hidden, *arguments, **keywords)
            outputs.append(first_tensor(result).clone())
            self._wrappers.append(wrapper_like(result))
            return result

        def load_head(*_: Any) -> None:
            self.weights.unload(self._embedding_keys)
            self.weights.load(self._head_keys)

        try:
            with (
                memory_errors(),
                self.weights.loaded(self._embedding_keys),
                self._standing_in(run),
                self.model.get_output_embeddings().register_forward_pre_hook(load_head),
            ):
                expected = self._forward(tokens)[0]
            self.weights.unload(self._head_keys)
            ran = {self._layer_names[number] for number, _ in inputs}
            if 0 < len(ran) < len(self._layers):
                self._unreached |= set(self._layer_names) - ran
                self._wrappers.clear()
                self._build(self.checkpoint)
                return self._layers_run_apart()
            if tokens.shape[1] not in outputs[-1].shape:
                return False
            self._batch_axis = outputs[-1].shape.index(tokens.shape[1]) - 1
            self.is_streamed = True
            with memory_errors():
                stand_in_calls = self.start([tokens], Scratch(1 << 30))._calls[0]
                with self.head():
                    logits = self.logits(outputs[-1])
        except (TypeError, AttributeError, IndexError, RuntimeError):
            return False
        return (
            [number for number, _ in inputs] == [layer.number for layer in self._layers]
            and _are_equal([hidden for _, hidden in inputs[1:]], outputs[:-1])
            and _are_equal(_tensors_in(calls), _tensors_in(stand_in_calls))
            and _are_equal([logits], [expected])
        )

    def _join_layers(self) -> None:
        """For a model whose layers cannot be run apart: all of it before the head is one layer, and stays loaded."""
        check_memory(4 * sum(each.numel() for each in self.model.parameters() if each.is_meta), self.device)
        self.weights.load([*self._embedding_keys, *self._head_keys, *(k for layer in self._layers for k in layer.keys)])
        keys = [key for layer in self._layers for key in layer.keys]
        self._layers = [Layer(0, WholeModel(self.model, [layer.module for layer in self._layers]), keys)]
        self._embedding_keys, self._head_keys, self._batch_axis = [], [], 0
        self.weights.keep_loaded = True

    def _embed(self, tokens: torch.Tensor) -> tuple[torch.Tensor, list[Call]]:
        if not self.is_streamed:
            return self.model.get_input_embeddings()(tokens), [Call((tokens,), {})]
        embedded, calls = [], list[Call]()

        def record(layer: Layer, hidden: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
            embedded.append(hidden)
            calls.append(Call(arguments, keywords))
            if len(calls) == len(self._layers):
                raise StopForward
            return self._wrappers[layer.number](hidden)

        with self._standing_in(record), suppress(StopForward):
            self._forward(tokens)
        return embedded[0].float(), calls

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(input_ids=tokens, use_cache=False).logits
        return logits

    @contextmanager
    def _standing_in(self, stand_in: Callable[..., Any]) -> Iterator[None]:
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


def _tensors_in(calls: list[Call]) -> list[torch.Tensor]:
    """Not those in a mapping: layers fill that for one another, which works a layer at a time too."""
    values = [value for call in calls for value in (*call.arguments, *call.keywords.values())]
    return [leaf for leaf in tree_leaves(values, lambda value: isinstance(value, Mapping)) if torch.is_tensor(leaf)]


def _are_equal(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a.shape == b.shape and a.isclose(b, 0, 0, True).all() for a, b in pairs)


def _share_equal_tensors(calls: list[Call], earlier: list[Call]) -> None:
    """Masks and positions are mostly the same for every batch, and a mask has the square of a sample's length."""
    pairs = {id(ours): (ours, theirs) for ours, theirs in zip(_tensors_in(calls), _tensors_in(earlier), strict=False)}
    for ours, theirs in pairs.values():
        if ours.dtype == theirs.dtype and torch.equal(ours, theirs):
            ours.data = theirs

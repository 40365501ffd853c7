"""Building a model's data-flow graph, by following tensors through one forward pass."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fewbits._engines.modules.structures import arrays_in

_NOWHERE: frozenset[int] = frozenset()


class DataFlow(TorchFunctionMode):
    """Nodes are calls of innermost modules, and of those that join several branches, as a residual block does."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: list[dict[str, Any]] = []
        self.edges: list[list[int]] = []
        #: For each tensor, the nodes whose outputs it was made from.
        self._sources: Any = WeakIdKeyDictionary()
        self._calls: Counter[str] = Counter()
        #: For each module that is running, how many nodes there were when it was entered.
        self._nodes_at_entry: list[int] = []
        self._is_following = True

    @contextmanager
    def following(self, model: nn.Module) -> Iterator[None]:
        with self, ExitStack() as stack:
            for name, module in model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(self._enter))
                stack.enter_context(module.register_forward_hook(partial(self._leave, name)))
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_following = self._is_following
        self._is_following = False
        try:
            yield
        finally:
            self._is_following = was_following

    def graph(self) -> dict[str, Any]:
        return {"nodes": self.nodes, "edges": self.edges}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        written = arguments[0] if function is torch.Tensor.__setitem__ else result
        if self._is_following and isinstance(written, torch.Tensor | tuple | list):
            sources = self._sources_of((arguments, keywords))
            for _, tensor in arrays_in(written):
                self._sources[tensor] = sources
        return result

    def _sources_of(self, value: Any) -> frozenset[int]:
        return _NOWHERE.union(*(self._sources.get(tensor, _NOWHERE) for _, tensor in arrays_in(value)))

    def _enter(self, module: nn.Module, arguments: Any) -> None:
        if self._is_following:
            self._nodes_at_entry.append(len(self.nodes))

    def _leave(self, name: str, module: nn.Module, arguments: Any, output: Any) -> None:
        if not self._is_following:
            return
        call = self._calls[name]
        self._calls[name] += 1
        is_innermost = self._nodes_at_entry.pop() == len(self.nodes)
        joins_branches = any(len(self._sources_of(tensor)) > 1 for _, tensor in arrays_in(output))
        is_whole_model = name == ""
        if not (is_innermost or joins_branches or is_whole_model):
            return
        # An operation that torch cannot see, such as one in NumPy, must not break the chain.
        sources = self._sources_of((arguments, output) if is_innermost else output)
        node = len(self.nodes)
        self.nodes.append({"name": name, "call": call})
        self.edges += [[source, node] for source in sorted(sources)]
        for _, tensor in arrays_in(output):
            self._sources[tensor] = frozenset([node])

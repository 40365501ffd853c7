"""Running a caller's model with hooks, and leaving it unchanged afterwards."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from fewbits._engines.modules.structures import Batch, private_copy
from fewbits._ops.torch_threads import torchs_threads

#: Called with a module's name, which of its calls this is, its arguments and its output.
Observer = Callable[[str, int, Batch, Any], None]

#: Stock layers only read their weights. Large ones are therefore not copied, which would double a model's memory.
_READ_ONLY_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding)
_LARGE = 1 << 16
_COPIED_TYPES = {torch.Tensor, nn.Parameter, dict, OrderedDict, list, set}


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, without gradients, on copies of all that a forward pass or a hook may change.

    Each module's attribute dictionary is set aside whole, and put back whatever happens.
    """
    originals = [(module, module.__dict__) for module in model.modules()]
    if any(isinstance(module, torch.jit.ScriptModule) for module, _ in originals):
        raise TypeError("a TorchScript module cannot be watched; pass the model that it was made from")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise ValueError("the model has lazy parameters; run it once first")
    copies: dict[int, Any] = {}
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    with torch.inference_mode(False), torch.no_grad(), torchs_threads():
        try:
            # That path skips a transformer layer's modules, and hands the rest nested tensors.
            torch.backends.mha.set_fastpath_enabled(False)
            for module, attributes in originals:
                object.__setattr__(module, "__dict__", _working_copy(attributes, _only_reads(module), copies))
            _set_eval(model)
            yield
        finally:
            torch.backends.mha.set_fastpath_enabled(had_fast_path)
            for module, attributes in originals:
                object.__setattr__(module, "__dict__", attributes)


class Watch(ExitStack):
    """While it is entered, `modules` have hooks. Adding them for each pass would cost more than running them."""

    def __init__(self, model: nn.Module, modules: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._model = model
        self._calls: Counter[str] = Counter()
        self._observe: Observer | None = None
        for name, module in modules.items():
            self.enter_context(module.register_forward_hook(partial(self._hook, name), with_kwargs=True))

    def run(self, batch: Batch, observe: Observer) -> None:
        """Run one forward pass on a copy of the batch, and call `observe` as each of the modules returns.

        Torch's generator is put back afterwards, so every pass draws the same numbers.
        """
        arguments, keywords = private_copy(batch)
        self._calls.clear()
        self._observe = observe
        with torch.random.fork_rng(devices=[]):
            self._model(*arguments, **keywords)
        self._observe = None

    def _hook(self, name: str, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
        # Another model may share the module.
        if self._observe is not None:
            call = self._calls[name]
            self._calls[name] += 1
            self._observe(name, call, Batch(arguments, keywords), output)


def run(model: nn.Module, batch: Batch, modules: Mapping[str, nn.Module], observe: Observer) -> None:
    with Watch(model, modules) as watch:
        watch.run(batch, observe)


def _set_eval(model: nn.Module) -> None:
    try:
        model.eval()
    except NotImplementedError:  # An exported program, whose mode is fixed.
        return


def _only_reads(module: nn.Module) -> bool:
    has_hooks = module._forward_pre_hooks or module._forward_hooks
    return type(module) in _READ_ONLY_LAYERS and not has_hooks and getattr(module, "max_norm", None) is None


def _working_copy(value: Any, is_read_only: bool, copies: dict[int, Any]) -> Any:
    """Copy tensors and plain containers. `copies` keeps what was shared, such as tied weights, shared."""
    kind = type(value)
    if kind not in _COPIED_TYPES:
        return value
    if id(value) in copies:
        return copies[id(value)]

    if kind in (torch.Tensor, nn.Parameter):
        data = value.detach()
        if not is_read_only or value.numel() < _LARGE:
            data = data.clone()
        copies[id(value)] = nn.Parameter(data, requires_grad=False) if kind is nn.Parameter else data
        return copies[id(value)]

    # It is noted before it is filled, since a container may hold itself.
    container = value.copy()
    copies[id(value)] = container
    if kind is not set:
        keys = range(len(value)) if kind is list else value.keys()
        for key in keys:
            container[key] = _working_copy(value[key], is_read_only, copies)
    return container

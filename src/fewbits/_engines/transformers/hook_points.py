"""Seeing and changing what a layer's projections get, and what its attention caches."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits._checkpoints.runtime_rounding import CACHE_SCALES, KEY_PROJECTIONS, is_cache
from fewbits._engines.transformers.experts import Change, ChangedExperts, first_stack
from fewbits._engines.transformers.hidden_states import Layer, forward_replaced
from fewbits._engines.transformers.stream import LayerStream


class HookPoint(NamedTuple):
    """Where some sites lie in the model. All the experts of a stack share one."""

    module: nn.Module
    #: "weight" for a linear layer's input; else the name of a stack of experts, or of a scale of the cache.
    part: str


def hook_points_in(stream: LayerStream, layer: Layer, sites: Iterable[str]) -> dict[HookPoint, list[str]]:
    """Those of the sites that lie in this layer."""
    keys, taps = set(layer.keys), dict[HookPoint, list[str]]()
    for site in sites:
        owner, _, scale = site.rpartition(".")
        names = [stream.architecture.experts.stack_of(site) or site, site]
        names = [f"{owner}.{each}.weight" for each in KEY_PROJECTIONS] if is_cache(site) else names
        location = next(filter(None, map(stream.weights.location, names)), None)
        if location is None or location.parameter not in keys:
            continue
        tap = HookPoint(stream.module_at(location), location.parameter.rpartition(".")[2])
        if is_cache(site):
            tap = HookPoint(stream.model.get_submodule(location.parameter.rsplit(".", 2)[0]), scale)
        taps.setdefault(tap, []).append(site)
    return taps


@contextmanager
def hooked(stream: LayerStream, changes: Mapping[HookPoint, Change]) -> Iterator[None]:
    """Within this, whatever passes a tap goes through its change."""
    by_module: dict[nn.Module, dict[str, Change]] = {}
    for (module, part), change in changes.items():
        by_module.setdefault(module, {})[part] = change
    with ExitStack() as hooks:
        for module, parts in by_module.items():
            if "weight" in parts:
                hooks.enter_context(module.register_forward_pre_hook(partial(_change_input, parts["weight"])))
            elif parts.keys() & CACHE_SCALES:
                cache = _Cache(*(parts.get(scale, _same) for scale in CACHE_SCALES))
                hooks.enter_context(module.register_forward_pre_hook(cache.lend, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(cache.check))
            else:
                at_input, at_down = (parts.get(stack, _same) for stack in (first_stack(module), "down_proj"))
                experts = ChangedExperts(module, stream.architecture.experts.is_held_transposed, at_input, at_down)
                hooks.enter_context(forward_replaced(module, experts))
        yield


def peaks_at(stream: LayerStream, taps: Iterable[HookPoint], run: Callable[[], object]) -> dict[HookPoint, float]:
    """The largest magnitude that passes each tap during `run`, for those that something passes."""
    peaks: dict[HookPoint, float] = {}

    def watch(tap: HookPoint, values: torch.Tensor) -> torch.Tensor:
        if values.numel():
            peaks[tap] = max(peaks.get(tap, 0.0), *(abs(float(end)) for end in values.aminmax()))
        return values

    with hooked(stream, {tap: partial(watch, tap) for tap in taps}):
        run()
    return peaks


class _Cache:
    """Stands in for an attention's cache, and keeps nothing."""

    def __init__(self, at_keys: Change, at_values: Change) -> None:
        self._at_keys, self._at_values, self._is_used = at_keys, at_values, False

    def lend(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        name = "cache" if "cache" in inspect.signature(type(module).forward).parameters else "past_key_values"
        return arguments, keywords | {name: self}

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._is_used = True
        return self._at_keys(keys), self._at_values(values)

    def check(self, module: nn.Module, *_: Any) -> None:
        if not self._is_used and not getattr(module, "is_kv_shared_layer", False):
            raise ValueError(f"fewbits cannot round the cache of {type(module).__name__} as a runtime would")


def _change_input(change: Change, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return change(arguments[0]), *arguments[1:]


def _same(values: torch.Tensor) -> torch.Tensor:
    return values

"""Seeing and changing what a layer's projections get, and what its attention caches."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from fewbits._checkpoints.runtime_rounding import CACHE_SCALES, KEY_PROJECTIONS, is_cache
from fewbits._engines.transformers.experts import HookedExperts, Transform, first_stack
from fewbits._engines.transformers.hidden_states import Layer, forward_replaced
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Location


class HookPoint(NamedTuple):
    """Where some sites lie in the model. All the experts of a stack share one."""

    module: nn.Module
    #: "weight" for a linear layer's input; else the name of a stack of experts, or of a scale of the cache.
    part: str


def hook_points_in(stream: LayerStream, layer: Layer, sites: Iterable[str]) -> dict[HookPoint, list[str]]:
    """Return the sites that lie in this layer, by their hook point."""
    keys = set(layer.keys)
    sites_at: dict[HookPoint, list[str]] = {}
    for site in sites:
        location = _location_of(stream, site)
        if location is None or location.parameter not in keys:
            continue
        module_name, _, attribute = location.parameter.rpartition(".")
        if is_cache(site):
            attention = stream.model.get_submodule(module_name.rpartition(".")[0])
            point = HookPoint(attention, site.rpartition(".")[2])
        else:
            point = HookPoint(stream.module_at(location), attribute)
        sites_at.setdefault(point, []).append(site)
    return sites_at


def _location_of(stream: LayerStream, site: str) -> Location | None:
    """Find the site's weight. For a cache, that is the weight that makes its keys."""
    if is_cache(site):
        attention = site.rpartition(".")[0]
        names = [f"{attention}.{projection}.weight" for projection in KEY_PROJECTIONS]
    else:
        names = [stream.architecture.experts.stack_of(site) or site, site]
    for name in names:
        if location := stream.weights.location(name):
            return location
    return None


@contextmanager
def hooked(stream: LayerStream, transforms: Mapping[HookPoint, Transform]) -> Iterator[None]:
    """Within this, whatever passes a hook point goes through its transform."""
    by_module: dict[nn.Module, dict[str, Transform]] = {}
    for point, transform in transforms.items():
        by_module.setdefault(point.module, {})[point.part] = transform
    with ExitStack() as hooks:
        for module, by_part in by_module.items():
            if "weight" in by_part:
                hooks.enter_context(module.register_forward_pre_hook(partial(_transform_input, by_part["weight"])))
            elif by_part.keys() & CACHE_SCALES:
                at_keys, at_values = (by_part.get(scale, _unchanged) for scale in CACHE_SCALES)
                cache = _HookedCache(at_keys, at_values)
                hooks.enter_context(module.register_forward_pre_hook(cache.lend, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(cache.check_used))
            else:
                at_input = by_part.get(first_stack(module), _unchanged)
                at_down = by_part.get("down_proj", _unchanged)
                experts = HookedExperts(module, stream.architecture.experts.is_held_transposed, at_input, at_down)
                hooks.enter_context(forward_replaced(module, experts))
        yield


def peaks_at(stream: LayerStream, points: Iterable[HookPoint], run: Callable[[], object]) -> dict[HookPoint, float]:
    """Return the largest magnitude that passes each hook point during `run`, for those that something passes."""
    peaks: dict[HookPoint, float] = {}

    def watch(point: HookPoint, values: torch.Tensor) -> torch.Tensor:
        if values.numel():
            peaks[point] = max(peaks.get(point, 0.0), largest_magnitude(values))
        return values

    with hooked(stream, {point: partial(watch, point) for point in points}):
        run()
    return peaks


def largest_magnitude(values: torch.Tensor) -> float:
    """Unlike `abs().max()`, this makes no copy."""
    lowest, highest = values.aminmax()
    return max(abs(float(lowest)), abs(float(highest)))


class _HookedCache:
    """Stands in for an attention's cache, and keeps nothing."""

    def __init__(self, at_keys: Transform, at_values: Transform) -> None:
        self._at_keys = at_keys
        self._at_values = at_values
        self._is_used = False

    def lend(self, module: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        parameters = inspect.signature(type(module).forward).parameters
        name = "cache" if "cache" in parameters else "past_key_values"
        return arguments, keywords | {name: self}

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self._is_used = True
        return self._at_keys(keys), self._at_values(values)

    def check_used(self, module: nn.Module, *_: Any) -> None:
        if not self._is_used and not getattr(module, "is_kv_shared_layer", False):
            raise ValueError(f"fewbits cannot round the cache of {type(module).__name__} as a runtime would")


def _transform_input(transform: Transform, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return transform(arguments[0]), *arguments[1:]


def _unchanged(values: torch.Tensor) -> torch.Tensor:
    return values

"""Quantizing activations and the KV cache as vLLM does."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import ml_dtypes
import numpy as np
import torch

from fewbits._checkpoints.runtime_rounding import ActivationQuantizer
from fewbits._engines.transformers.experts import Transform
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.hook_points import HookPoint, hook_points_in, hooked
from fewbits._engines.transformers.stream import LayerStream
from fewbits._formats import ActivationScheme, Integer
from fewbits._ops import fake_quantize

#: Other text reaches further than the calibration text did. Floats lose next to nothing by leaving room for that.
_HEADROOM = 1.25


def static_quantizer(scheme: ActivationScheme, peak: float) -> ActivationQuantizer:
    """Choose a scale for values that reached `peak`. Runtimes may cast it to the model's dtype: bfloat16 holds it."""
    headroom = 1 if scheme.is_integer else _HEADROOM
    scale = np.array([max(peak * headroom / scheme.reach, 2.0**-24)], np.float32)
    return ActivationQuantizer(scheme, scale.astype(ml_dtypes.bfloat16).astype(np.float32))


def fake_quantize_activations(quantizer: ActivationQuantizer, values: torch.Tensor) -> torch.Tensor:
    """`values` are a projection's inputs, as [..., width], or a cache's, as [batch, heads, tokens, size]."""
    if quantizer.input_factors is not None:
        factors = torch.tensor(quantizer.input_factors, device=values.device)
        scaled = fake_quantize_activations(quantizer._replace(input_factors=None), values * factors)
        return torch.where(factors == 0, values, scaled / factors).to(values.dtype)

    scheme = quantizer.scheme.rounding
    if quantizer.scale is None or scheme.format.has_tensor_scale:
        return cast(torch.Tensor, fake_quantize(values, scheme, tensor_scale=quantizer.scale))

    is_by_head = quantizer.scale.size > 1
    scale = torch.tensor(quantizer.scale, device=values.device).view((-1, 1, 1) if is_by_head else ())
    steps = values.float() / scale
    element = scheme.format.element
    if isinstance(element, Integer):
        rounded = steps.round_().clamp_(element.min, element.max)
    else:
        rounded = steps.clamp_(-element.max, element.max).to(torch.float8_e4m3fn).float()
    return rounded.mul_(scale).to(values.dtype)


def quantizer_hooks(
    sites_at: Mapping[HookPoint, list[str]], quantizers: Mapping[str, ActivationQuantizer]
) -> dict[HookPoint, Transform]:
    """Where a hook point has several sites, as experts do, the largest scale serves them all."""
    hooks: dict[HookPoint, Transform] = {}
    for point, sites in sites_at.items():
        widest = max((quantizers[site] for site in sites), key=_largest_scale)
        hooks[point] = partial(fake_quantize_activations, widest)
    return hooks


def rounding_in(
    stream: LayerStream, layer: Layer, quantizers: Mapping[str, ActivationQuantizer]
) -> AbstractContextManager[None]:
    """Within this, the layer quantizes its activations at those of the sites that lie in it."""
    sites_at = hook_points_in(stream, layer, quantizers)
    return hooked(stream, quantizer_hooks(sites_at, quantizers))


def _largest_scale(quantizer: ActivationQuantizer) -> float:
    return 0.0 if quantizer.scale is None else float(quantizer.scale.max())

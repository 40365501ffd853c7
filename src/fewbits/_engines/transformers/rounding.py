"""Rounding activations and the KV cache as vLLM does."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import cast

import ml_dtypes
import numpy as np
import torch

from fewbits._checkpoints.runtime_rounding import Rounded
from fewbits._engines.transformers.experts import Change
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.hook_points import HookPoint, hook_points_in, hooked
from fewbits._engines.transformers.stream import LayerStream
from fewbits._formats import ActivationScheme, Integer
from fewbits._ops import fake_quantize

#: Other text reaches further than the calibration text did. Floats lose next to nothing by leaving room for that.
_HEADROOM = 1.25


def static_quantizer(scheme: ActivationScheme, peak: float) -> Rounded:
    """For values that reached `peak`. Runtimes may cast the scale to the model's dtype, so a bfloat16 holds it."""
    room = 1 if scheme.is_integer else _HEADROOM
    scale = np.array([max(peak * room / scheme.reach, 2.0**-24)], np.float32)
    return Rounded(scheme, scale.astype(ml_dtypes.bfloat16).astype(np.float32))


def rounded(how: Rounded, values: torch.Tensor) -> torch.Tensor:
    """Activations as [..., width], or a cache's [batch, heads, tokens, size]."""
    if how.input_factors is not None:
        factors = torch.tensor(how.input_factors, device=values.device)
        scaled = rounded(how._replace(input_factors=None), values * factors)
        return torch.where(factors == 0, values, scaled / factors).to(values.dtype)
    scheme, element = how.scheme.rounding, how.scheme.rounding.format.element
    if how.scale is None or scheme.format.has_tensor_scale:
        return cast(torch.Tensor, fake_quantize(values, scheme, tensor_scale=how.scale))
    scale = torch.tensor(how.scale, device=values.device).view((-1, 1, 1) if how.scale.size > 1 else ())
    steps = values.float() / scale
    if isinstance(element, Integer):
        result = steps.round_().clamp_(element.min, element.max)
    else:
        result = steps.clamp_(-element.max, element.max).to(torch.float8_e4m3fn).float()
    return result.mul_(scale).to(values.dtype)


def rounders(taps: Mapping[HookPoint, list[str]], sites: Mapping[str, Rounded]) -> dict[HookPoint, Change]:
    """Where a tap has several sites, as experts do, the largest scale serves them all."""

    def size(how: Rounded) -> float:
        return 0.0 if how.scale is None else float(how.scale.max())

    return {tap: partial(rounded, max((sites[site] for site in own), key=size)) for tap, own in taps.items()}


def rounding_in(stream: LayerStream, layer: Layer, sites: Mapping[str, Rounded]) -> AbstractContextManager[None]:
    return hooked(stream, rounders(hook_points_in(stream, layer, sites), sites))

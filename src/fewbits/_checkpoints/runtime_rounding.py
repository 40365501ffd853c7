"""What a runtime rounds while it runs, and the tensors in which compressed-tensors stores the scales for that.

A site is one such place. A linear layer's input goes by the name of its weight, and an attention's cached keys and
values by the names of their scales.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import Architecture, Role
from fewbits._arrays import Array
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.tensor import Tensor
from fewbits._formats import ActivationScheme

#: By site.
ActivationSchemes = Mapping[str, ActivationScheme]
CACHE_SCALES = ("k_scale", "v_scale")
#: Runtimes look for the cache's scales in an attention module that has one of these. For latent attention, as
#: in DeepSeek, vLLM does not find them, and goes on with scales of 1.
KEY_PROJECTIONS = ("k_proj", "qkv_proj")


class ActivationQuantizer(NamedTuple):
    """One site's scheme and, if that is static, the size of its step. A cache may have one for each head."""

    scheme: ActivationScheme
    scale: NDArray[np.float32] | None = None
    #: What the runtime multiplies each input by before it rounds. Decoding has folded these into the weight.
    input_factors: NDArray[np.float32] | None = None


def is_cache(site: str) -> bool:
    return site.endswith(CACHE_SCALES)


def cache_sites(names: Collection[str], architecture: Architecture) -> list[str]:
    """List the sites of the decoder's layers that write a cache."""
    modules = []
    for module, weight in _key_projections(names):
        is_attention = architecture.role(weight) is Role.ATTENTION
        if is_attention and not architecture.is_in_draft(weight) and module not in architecture.cache_writers:
            modules.append(module)
    return [f"{module}.{scale}" for module in modules for scale in CACHE_SCALES]


def shared_cache_sites(architecture: Architecture) -> dict[str, str]:
    """Map the sites of each layer that reads another's cache to that layer's. vLLM decodes by the reader's scales."""
    pairs = architecture.cache_writers.items()
    return {f"{reader}.{scale}": f"{writer}.{scale}" for reader, writer in pairs for scale in CACHE_SCALES}


def draft_cache_sites(names: Collection[str], architecture: Architecture) -> list[str]:
    """List a draft model's sites, by the names of vLLM's own parameters. Some loaders, as GLM-4.5's, take no other."""
    modules = [module for module, weight in _key_projections(names) if architecture.is_in_draft(weight)]
    return [f"{module}.attn.{scale}" for module in modules for scale in CACHE_SCALES]


def _key_projections(names: Collection[str]) -> list[tuple[str, str]]:
    """List each key projection's attention module, and its weight."""
    ends = tuple(f".{projection}.weight" for projection in KEY_PROJECTIONS)
    return [(name.rsplit(".", 2)[0], name) for name in names if name.endswith(ends)]


def scale_name(site: str, scheme: ActivationScheme) -> str:
    part = "input_global_scale" if scheme.rounding.format.has_tensor_scale else "input_scale"
    return site if is_cache(site) else site.removesuffix("weight") + part


def stored_scale(scheme: ActivationScheme, scale: float) -> Array:
    """Return a site's scale as it is stored. NVFP4's is a divisor."""
    if scheme.rounding.format.has_tensor_scale:
        scale = 1 / scale
    return Array(np.array([scale], np.float32), "float32")


def with_scales_read(rounding: ActivationSchemes, tensors: Mapping[str, Tensor]) -> dict[str, ActivationQuantizer]:
    found = {site: ActivationQuantizer(scheme) for site, scheme in rounding.items()}
    for site, scheme in rounding.items():
        if scheme.is_static:
            stored = tensors[scale_name(site, scheme)].read().converted(np.float32)
            found[site] = ActivationQuantizer(scheme, 1 / stored if scheme.rounding.format.has_tensor_scale else stored)
    return found


def with_room_for_scales(checkpoint: Checkpoint, rounding: ActivationSchemes) -> Checkpoint:
    """Add a tensor for each static scale. It is 1 until calibration replaces it."""
    names = frozenset(scale_name(site, scheme) for site, scheme in rounding.items() if scheme.is_static)
    return checkpoint.view(_with_ones, names) if names else checkpoint


def _with_ones(checkpoint: Checkpoint, names: Collection[str]) -> list[Tensor]:
    ones = [Tensor(name, (1,), "float32", lambda: Array(np.ones(1, np.float32), "float32")) for name in sorted(names)]
    return [*(tensor for tensor in checkpoint.tensors if tensor.name not in names), *ones]

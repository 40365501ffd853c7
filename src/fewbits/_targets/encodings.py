"""From each weight's scheme and largest magnitude to its encoding."""

import hashlib
import math
from collections.abc import Callable, Mapping

from fewbits._checkpoints.tensor import Encoding
from fewbits._formats import FLOAT16, Format, Scheme
from fewbits._ops.options import tensor_scale_for
from fewbits._ops.slabs import Importance
from fewbits._targets.target import Target

#: Calibration moves weights, and tries block scales above absmax's. This leaves both room under the largest scale.
HEADROOM = 1.75
#: So that its reciprocal is a float32 too.
_LEAST_TENSOR_SCALE = 2.0**-126
#: Below this, a float16 scale is a subnormal with fewer than eight bits.
_LEAST_FLOAT16_SCALE = 2.0**-17
_LEAST_E4M3_SCALE = 2.0**-8


def encodings_for(
    schemes: Mapping[str, Scheme],
    largest: Mapping[str, float],
    *,
    target: Target,
    holds_tensor_scale: Callable[[str], bool],
    importance: Mapping[str, Importance],
    seed: int,
    device: str | None,
    calibrating: bool,
) -> dict[str, Encoding]:
    """For those of the weights in `largest` that have a scheme."""
    schemes = {name: schemes[name] for name in largest if name in schemes}
    room, peaks = HEADROOM if calibrating else 1, dict[str, float]()
    for name in schemes:
        peaks[target.fused_group(name)] = max(peaks.get(target.fused_group(name), 0.0), largest[name] * room)
    encodings = {}
    for name, scheme in schemes.items():
        tensor_scale = None
        if scheme.format.has_tensor_scale:
            tensor_scale = max(tensor_scale_for(peaks[target.fused_group(name)], scheme.format), _LEAST_TENSOR_SCALE)
            tensor_scale = tensor_scale if holds_tensor_scale(name) else _no_tensor_scale(name, scheme, largest[name])
        if name in importance:
            scheme = Scheme(scheme.format, scale="search", rounding=scheme.rounding)
        exponent = _exponent(name, scheme, largest[name] * room, target)
        shared = (peaks[target.fused_group(name)] or 1.0) if scheme.format.block == "tensor" else None
        encodings[name] = Encoding(
            scheme, tensor_scale, exponent, seed_for(name, seed), device, importance.get(name), shared
        )
    return encodings


def seed_for(name: str, seed: int) -> int:
    """Give each tensor its own random stream."""
    digest = hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=8, key=seed.to_bytes(8)).digest()
    return int.from_bytes(digest)


def float16_scales_follow(format: Format, largest: float) -> bool:
    """Whether a weight of this largest magnitude keeps the format's precision. It does with any other kind of scale."""
    if format.scale_type != FLOAT16 or not largest:
        return True
    largest_scale = FLOAT16.max * (format.sub_scale_type.max if format.sub_scale_type else 1)
    # A block's minimum is stored as its scale is, and no code multiplies it.
    most = largest_scale if format._is_unsigned else largest_scale * format.element.max
    least = format.element.max * _LEAST_FLOAT16_SCALE / 16
    return least <= largest <= most


def _no_tensor_scale(name: str, scheme: Scheme, largest: float) -> float:
    """1, unless the block scales alone cannot follow the weight."""
    if largest and not _LEAST_E4M3_SCALE <= largest / scheme.format.element.max <= scheme.format.scale_type.max:
        raise ValueError(
            f"{name} reaches {largest:.3g}, which {scheme.format.name} cannot follow without a tensor scale, and this "
            "runtime would not apply one there. Use iq4_nl or mxfp4."
        )
    return 1.0


def _exponent(name: str, scheme: Scheme, largest: float, target: Target) -> int:
    """A power of two that brings a weight within the reach of float16 scales, or 0 if it is there."""
    if scheme.format.scale_type != FLOAT16 or not largest:
        return 0
    if target.widens_scales:
        scale = largest / scheme.format.element.max
        # Loaders decode in the scales' dtype, so the values themselves must fit in a float16 too.
        return 0 if scale >= _LEAST_FLOAT16_SCALE and largest <= FLOAT16.max / 2 else math.frexp(largest)[1] - 10
    if not float16_scales_follow(scheme.format, largest):
        raise ValueError(
            f"{name} reaches {largest:.3g}, which the float16 scales of {scheme.format.name} in {target.name} cannot "
            "follow. Leave it out with --exclude, use mxfp4, or let --size choose its type."
        )
    return 0

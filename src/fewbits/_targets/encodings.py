"""From each weight's scheme and largest magnitude to its encoding."""

import hashlib
import math
from collections.abc import Collection, Mapping

from fewbits._architectures import Role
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
    without_tensor_scale: Collection[str],
    importance: Mapping[str, Importance],
    seed: int,
    device: str | None,
    calibrating: bool,
) -> dict[str, Encoding]:
    """Return the encodings of those of the weights in `largest` that have a scheme."""
    schemes = {name: schemes[name] for name in largest if name in schemes}
    headroom = HEADROOM if calibrating else 1
    groups = {name: target.fused_group(name) for name in schemes}
    group_peaks: dict[str, float] = {}
    for name, group in groups.items():
        group_peaks[group] = max(group_peaks.get(group, 0.0), largest[name] * headroom)

    encodings = {}
    for name, scheme in schemes.items():
        group_peak = group_peaks[groups[name]]
        tensor_scale = None
        if name in without_tensor_scale:
            _check_block_scales_follow(name, scheme, largest[name], target)
            tensor_scale = 1.0
        elif scheme.format.has_tensor_scale:
            tensor_scale = max(tensor_scale_for(group_peak, scheme.format), _LEAST_TENSOR_SCALE)
        if name in importance:
            scheme = Scheme(scheme.format, scale="search", rounding=scheme.rounding)
        exponent = 0
        if target.widens_scales:
            exponent = widening_exponent(scheme, largest[name] * headroom)
        else:
            _check_float16_scales_follow(name, scheme, largest[name] * headroom, target)
        shared_peak = (group_peak or 1.0) if scheme.format.block == "tensor" else None
        guesses = not calibrating and name not in importance and _gains_from_a_guess(name, scheme, target)
        encodings[name] = Encoding(
            scheme, tensor_scale, exponent, seed_for(name, seed), device, importance.get(name), shared_peak, guesses
        )
    return encodings


def _gains_from_a_guess(name: str, scheme: Scheme, target: Target) -> bool:
    """Guessing the columns' importance was measured only for these."""
    is_dense = target.architecture.role(name) in (Role.ATTENTION, Role.MLP)
    return is_dense and scheme.format.has_biases and scheme.scale == "search"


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


def _check_block_scales_follow(name: str, scheme: Scheme, largest: float, target: Target) -> None:
    if largest and not _LEAST_E4M3_SCALE <= largest / scheme.format.element.max <= scheme.format.scale_type.max:
        raise ValueError(
            f"{name} reaches {largest:.3g}, which {scheme.format.name} cannot follow without a tensor scale, and this "
            f"runtime would not apply one there. Use {target.format_without_tensor_scale} or mxfp4."
        )


def widening_exponent(scheme: Scheme, largest: float) -> int:
    """Return the power of two that brings a weight within the reach of float16 scales, or 0 if it is there."""
    if scheme.format.scale_type != FLOAT16 or not largest:
        return 0
    scale = largest / scheme.format.element.max
    # Loaders decode in the scales' dtype, so the values themselves must fit in a float16 too.
    if scale >= _LEAST_FLOAT16_SCALE and largest <= FLOAT16.max / 2:
        return 0
    return math.frexp(largest)[1] - 10


def _check_float16_scales_follow(name: str, scheme: Scheme, largest: float, target: Target) -> None:
    if not float16_scales_follow(scheme.format, largest):
        raise ValueError(
            f"{name} reaches {largest:.3g}, which the float16 scales of {scheme.format.name} in {target.name} cannot "
            "follow. Leave it out with --exclude, use mxfp4, or let --size choose its type."
        )

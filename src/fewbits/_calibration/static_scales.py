"""Choosing the scales that a runtime reads for activations and the KV cache, from the largest values on the text."""

from collections.abc import Mapping

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.runtime_rounding import (
    ActivationQuantizer,
    ActivationSchemes,
    is_cache,
    scale_name,
    shared_cache_sites,
    stored_scale,
    with_scales_read,
)
from fewbits._engines.transformers.activations import quantizer_hooks, static_quantizer
from fewbits._engines.transformers.experts import Transform
from fewbits._engines.transformers.hidden_states import HiddenStates, Layer
from fewbits._engines.transformers.hook_points import HookPoint, hook_points_in, peaks_at
from fewbits._engines.transformers.stream import LayerStream


class StaticScales:
    def __init__(self, stream: LayerStream, schemes: ActivationSchemes, overlay: Overlay) -> None:
        self._stream = stream
        self._schemes = schemes
        self._overlay = overlay

    def quantizers_for(self, layer: Layer, states: HiddenStates) -> dict[HookPoint, Transform]:
        """Return the hooks that quantize the activations of a layer, which must already have its channel scales.

        If any scale is static, this runs the layer once more, and stores the scales.
        """
        sites_at = hook_points_in(self._stream, layer, self._schemes)
        schemes = {point: self._schemes[sites[0]] for point, sites in sites_at.items()}
        quantizers = {point: ActivationQuantizer(scheme) for point, scheme in schemes.items() if not scheme.is_static}

        def run_layer() -> None:
            for batch in states.batches:
                states.run(layer, batch)

        static_points = [point for point, scheme in schemes.items() if scheme.is_static]
        if static_points:
            for point, peak in peaks_at(self._stream, static_points, run_layer).items():
                quantizers[point] = static_quantizer(schemes[point], peak)

        by_site = {site: quantizer for point, quantizer in quantizers.items() for site in sites_at[point]}
        self._store(by_site)
        return quantizer_hooks({point: sites_at[point] for point in quantizers}, by_site)

    def fill_unreached(self, calibrated: Checkpoint) -> list[str]:
        """Give scales to the sites that no text reached, and return those whose scale is a guess.

        A layer that reads another's cache gets that one's. The others get room for the largest value of their kind.
        """
        static = {site: scheme for site, scheme in self._schemes.items() if scheme.is_static}
        reached = {}
        for site, scheme in static.items():
            name = scale_name(site, scheme)
            if calibrated[name] is not self._stream.checkpoint[name]:
                reached[site] = scheme
        quantizers = with_scales_read(reached, calibrated)
        peaks = _peaks_by_kind(quantizers)

        writers = shared_cache_sites(self._stream.architecture)
        guessed = [site for site in static if site not in quantizers and site not in writers]
        for site in guessed:
            quantizers[site] = static_quantizer(static[site], peaks.get(_kind_of(site), 1.0))
        for site, writer in writers.items():
            if site in static:
                quantizers[site] = quantizers[writer]
        self._store({site: quantizer for site, quantizer in quantizers.items() if site not in reached})
        return guessed

    def _store(self, quantizers: Mapping[str, ActivationQuantizer]) -> None:
        for site, quantizer in quantizers.items():
            if quantizer.scale is not None:
                stored = stored_scale(quantizer.scheme, float(quantizer.scale[0]))
                self._overlay.put_values(scale_name(site, quantizer.scheme), stored)


def _peaks_by_kind(quantizers: Mapping[str, ActivationQuantizer]) -> dict[str, float]:
    """Return the largest value that any of these static quantizers holds, for each kind of site."""
    peaks: dict[str, float] = {}
    for site, quantizer in quantizers.items():
        assert quantizer.scale is not None
        kind = _kind_of(site)
        peak = float(quantizer.scale[0]) * quantizer.scheme.reach
        peaks[kind] = max(peaks.get(kind, 0.0), peak)
    return peaks


def _kind_of(site: str) -> str:
    """Tell keys, values and the inputs of projections apart."""
    return site.rpartition(".")[2] if is_cache(site) else "inputs"

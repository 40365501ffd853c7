"""Choosing the scales that a runtime reads for activations and the KV cache, from the largest values on the text."""

from collections.abc import Mapping

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.runtime_rounding import (
    Rounded,
    RuntimeRounding,
    is_cache,
    scale_name,
    shared_cache_sites,
    stored_scale,
    with_scales_read,
)
from fewbits._engines.transformers.experts import Transform
from fewbits._engines.transformers.hidden_states import HiddenStates, Layer
from fewbits._engines.transformers.hook_points import HookPoint, hook_points_in, peaks_at
from fewbits._engines.transformers.rounding import quantizer_hooks, static_quantizer
from fewbits._engines.transformers.stream import LayerStream


class StaticScales:
    def __init__(self, stream: LayerStream, rounding: RuntimeRounding, overlay: Overlay) -> None:
        self._stream, self._rounding, self._overlay = stream, rounding, overlay

    def rounders_for(self, layer: Layer, flow: HiddenStates) -> dict[HookPoint, Transform]:
        """The layer must have its channel scales. If any scale is static, this runs it once more, and stores them."""
        taps = hook_points_in(self._stream, layer, self._rounding)
        schemes = {tap: self._rounding[sites[0]] for tap, sites in taps.items()}
        found = {tap: Rounded(scheme) for tap, scheme in schemes.items() if not scheme.is_static}
        if static := [tap for tap in taps if tap not in found]:
            peaks = peaks_at(self._stream, static, lambda: [flow.run(layer, batch).numel() for batch in flow.batches])
            found |= {tap: static_quantizer(schemes[tap], peak) for tap, peak in peaks.items()}
        by_site = {site: how for tap, how in found.items() for site in taps[tap]}
        self._store(by_site)
        return quantizer_hooks({tap: taps[tap] for tap in found}, by_site)

    def fill_unreached(self, calibrated: Checkpoint) -> list[str]:
        """Give scales to the sites that no text reached, and return those whose scale is a guess.

        A layer that reads another's cache gets that one's. The others get room for the largest value of their kind.
        """
        static = {site: scheme for site, scheme in self._rounding.items() if scheme.is_static}
        names, blank = {site: scale_name(site, scheme) for site, scheme in static.items()}, self._stream.checkpoint
        reached = {site: static[site] for site in static if calibrated[names[site]] is not blank[names[site]]}
        found = with_scales_read(reached, calibrated)
        peaks: dict[str, float] = {}
        for site, how in found.items():
            assert how.scale is not None
            peaks[_kind_of(site)] = max(peaks.get(_kind_of(site), 0.0), float(how.scale[0]) * how.scheme.reach)

        writers = shared_cache_sites(self._stream.architecture)
        guessed = [site for site in static if site not in found and site not in writers]
        found |= {site: static_quantizer(static[site], peaks.get(_kind_of(site), 1.0)) for site in guessed}
        found |= {site: found[writer] for site, writer in writers.items() if site in static}
        self._store({site: how for site, how in found.items() if site not in reached})
        return guessed

    def _store(self, sites: Mapping[str, Rounded]) -> None:
        for site, how in sites.items():
            if how.scale is not None:
                self._overlay.put_values(scale_name(site, how.scheme), stored_scale(how.scheme, float(how.scale[0])))


def _kind_of(site: str) -> str:
    """Tell keys, values and the inputs of projections apart."""
    return site.rpartition(".")[2] if is_cache(site) else "inputs"

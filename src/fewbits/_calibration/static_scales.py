"""Choosing the scales that a runtime reads for activations and the KV cache, from the largest values on the text."""

from collections.abc import Mapping

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.runtime_rounding import Rounded, RuntimeRounding, scale_name, stored_scale, with_scales_read
from fewbits._llm.experts import Change
from fewbits._llm.flow import Flow, Layer
from fewbits._llm.rounding import rounders, static_rounding
from fewbits._llm.stream import LayerStream
from fewbits._llm.taps import Tap, peaks_at, taps_in


class StaticScales:
    def __init__(self, stream: LayerStream, rounding: RuntimeRounding, overlay: Overlay) -> None:
        self._stream, self._rounding, self._overlay = stream, rounding, overlay

    def rounders_for(self, layer: Layer, flow: Flow) -> dict[Tap, Change]:
        """The layer must have its channel scales. If any scale is static, this runs it once more, and stores them."""
        taps = taps_in(self._stream, layer, self._rounding)
        schemes = {tap: self._rounding[sites[0]] for tap, sites in taps.items()}
        found = {tap: Rounded(scheme) for tap, scheme in schemes.items() if not scheme.is_static}
        if static := [tap for tap in taps if tap not in found]:
            peaks = peaks_at(self._stream, static, lambda: [flow.run(layer, batch).numel() for batch in flow.batches])
            found |= {tap: static_rounding(schemes[tap], peak) for tap, peak in peaks.items()}
        by_site = {site: how for tap, how in found.items() for site in taps[tap]}
        self._store(by_site)
        return rounders({tap: taps[tap] for tap in found}, by_site)

    def fill_unreached(self, calibrated: Checkpoint) -> list[str]:
        """Sites that no text reached get scales for the largest value that any other met. Returns them."""
        static = {site: scheme for site, scheme in self._rounding.items() if scheme.is_static}
        names, blank = {site: scale_name(site, scheme) for site, scheme in static.items()}, self._stream.checkpoint
        unreached = [site for site in static if calibrated[names[site]] is blank[names[site]]]
        others = with_scales_read({site: static[site] for site in static.keys() - unreached}, calibrated).values()
        peak = max((float(how.scale[0]) * how.scheme.reach for how in others if how.scale is not None), default=1.0)
        self._store({site: static_rounding(static[site], peak) for site in unreached})
        return unreached

    def _store(self, sites: Mapping[str, Rounded]) -> None:
        for site, (scheme, scale) in sites.items():
            if scale is not None:
                self._overlay.put_values(scale_name(site, scheme), stored_scale(scheme, float(scale[0])))

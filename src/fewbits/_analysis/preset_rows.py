"""The scheme in which `analyze` measures every tensor when it is given the name of a whole file."""

import statistics
from collections.abc import Sequence

from fewbits._formats import FORMATS, Scheme
from fewbits._targets.gguf.presets import fallback_for
from fewbits._targets.presets import SchemePreset
from fewbits._targets.registry import TARGETS


def schemes_of_presets(names: Sequence[str], row_lengths: Sequence[int]) -> list[Scheme]:
    """Return each one's scheme for a model whose projections have such rows.

    For a mix that is the type that llama-quantize gives most of them, unless that is a float.
    """
    presets = {name: preset for target in TARGETS.values() for name, preset in target.presets.items()}
    schemes = []
    for name in names:
        preset = presets[name.strip().lower()]
        if isinstance(preset, SchemePreset):
            schemes.append(preset.scheme_for(row_lengths))
            continue
        type_name = fallback_for(preset.pure_type, statistics.mode(row_lengths or [0]))
        if type_name in FORMATS:
            schemes.append(Scheme(type_name, scale="search"))
    return schemes

"""Whether the actual's quantization_config describes its tensors. fewbits decodes by shapes, but loaders go by that."""

import re

from fewbits._analysis.differences.difference import Difference
from fewbits._analysis.differences.stated_layouts import method_in, misfit, quantizes_weights
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.decoders.quantized_weights import may_be_codes
from fewbits._checkpoints.decoders.stated_rounding import stated_options
from fewbits._checkpoints.decoders.unknown_methods import unknown_method
from fewbits._report.gaps import DIFFERS, NOT_COMPARED
from fewbits._words import first_few

QUANTIZATION = "quantization_config"


def quantization_differences(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    """For an actual that is a model's folder."""
    options = stated_options(actual)
    # This fails a gate under its own name.
    if unknown_method(options):
        return []
    try:
        return _for_decoded(actual) if actual.decoded else _for_plain(reference, actual)
    except (LookupError, TypeError, AttributeError, ArithmeticError, re.error):
        return [Difference(QUANTIZATION, NOT_COMPARED, "it is not laid out as its quant_method has it")]


def _for_plain(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    options = stated_options(actual)
    if not options or not quantizes_weights(options):
        return []
    # So do codes that cannot be decoded.
    if any(map(may_be_codes, actual.tensors)):
        return []
    if stated_options(reference) == options and not reference.decoded:
        return []
    detail = f"it has a loader quantize the weights ({method_in(options) or 'by no method'}), but they are stored plain"
    return [Difference(QUANTIZATION, NOT_COMPARED, detail)]


def _for_decoded(actual: Checkpoint) -> list[Difference]:
    options = stated_options(actual)
    if not options:
        return [Difference(QUANTIZATION, DIFFERS, "the actual has none, so no loader reads its quantized weights")]

    # Only speculative decoding loads a draft, and quantizers often copy it as it was.
    names = [name for name in actual if not actual.architecture.is_in_draft(name)]
    names = [name for name in names if misfit(name, actual, actual.architecture, options)]
    if not names:
        return []

    # A config may use the names that transformers gives the modules, which takes seconds to find out.
    from fewbits._architectures.inspection import inspected

    architecture = inspected(actual.architecture, actual.config, actual)
    by_cause: dict[str, list[str]] = {}
    for name in names:
        if cause := misfit(name, actual, architecture, options):
            by_cause.setdefault(cause, []).append(name.removesuffix(".weight"))
    return [Difference(QUANTIZATION, DIFFERS, f"{cause}: {first_few(own, 1)}") for cause, own in by_cause.items()]

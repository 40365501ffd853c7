"""Whether the actual's runtime rounds activations or the cache, which no stored tensor shows."""

from typing import Any

from fewbits._analysis.differences.difference import Difference
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.decoders.stated_rounding import stated_options, stated_rounding
from fewbits._checkpoints.non_weights import RUNTIME_SCALE
from fewbits._report.gaps import NOT_COMPARED

ACTIVATIONS = "activations"


def activation_differences(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    """They count as not compared, until a KL is measured with them rounded."""
    if _is_onnx(actual):
        return _in_onnx(reference, actual)
    sites = stated_rounding(actual)
    if sites == {}:
        return []
    if stated_options(reference) == stated_options(actual) and _scales(reference) == _scales(actual):
        return []
    if sites is None:
        detail = "its runtime rounds them or the cache, in a way that fewbits cannot imitate"
    else:
        detail = "its runtime rounds them or the cache, which only --max-kl with --text judges"
    return [Difference(ACTIVATIONS, NOT_COMPARED, detail)]


def _scales(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: tensor.read().data.tobytes() for name, tensor in checkpoint.items() if RUNTIME_SCALE.search(name)}


def _is_onnx(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.files) and checkpoint.files[0].suffix.lower() == ".onnx"


def _in_onnx(reference: Checkpoint, actual: Checkpoint) -> list[Difference]:
    from fewbits._checkpoints.files.onnx_file import activation_quantizers

    quantizers = activation_quantizers(actual.files[0])
    if not quantizers or (_is_onnx(reference) and activation_quantizers(reference.files[0]) == quantizers):
        return []
    detail = f"its graph quantizes them ({quantizers[0].operator}), and only --inputs runs it"
    return [Difference(ACTIVATIONS, NOT_COMPARED, detail)]

"""What vLLM 0.33 loads, and the GPUs that it needs for that. `make test-vllm` checks the first in its own loader."""

import re
from collections.abc import Mapping

from fewbits._architectures import Architecture, Role, experts_module_of
from fewbits._checkpoints.checkpoint import Checkpoint
from fewbits._checkpoints.runtime_rounding import ActivationSchemes, is_cache
from fewbits._formats import ACTIVATIONS, TILE, TILED, ActivationScheme, Integer, Scheme
from fewbits._targets.compressed_tensors.config import has_tied_head
from fewbits._targets.layout import Serving

NOT_WHOLE_TILES = f"vLLM fuses only projections of whole tiles, with a multiple of {TILE} rows"
#: Marlin's. Other kernels take more, but not on every GPU.
_GROUPS = (32, 64, 128)
_GPUS = {7.5: "T4, RTX 20", 8.0: "A100, RTX 30", 8.9: "L4, RTX 40, H100", 10.0: "B200, RTX 50"}
#: By format: the least compute capability for such weights, and for matrix units that take such inputs too.
_FOR_WEIGHTS = {"mxfp4": 8.0}
_FOR_INPUTS = {"fp8_e4m3": 8.9, "nvfp4": 10.0, "mxfp4": 10.0, "mxfp8_e4m3": 10.0}
_FOR_FP8_CACHE = 8.0
#: From this compute capability on, it has no kernel for int8 inputs.
_WITHOUT_INT8 = 10.0


def reason_to_keep(architecture: Architecture, name: str, rows: int, scheme: Scheme) -> str | None:
    """Why one weight should stay as it is stored, so that the others can be quantized."""
    rules = architecture.in_vllm
    is_tiled = scheme.format.block == TILED
    if re.search(rules.plain, name):
        return "vLLM builds it only unquantized"
    if rules.reordered and re.search(rules.reordered, name) and (is_tiled or scheme.format.has_zero_points):
        return f"vLLM reorders its rows, which spoils {scheme}"
    return NOT_WHOLE_TILES if is_tiled and rows % TILE and architecture.is_followed_when_fused(name) else None


def why_unsupported(role: Role, scheme: Scheme, *, rounds_inputs: bool) -> str | None:
    """Say why it refuses a scheme for all weights of this role. If transformers takes that, it can be written."""
    format = scheme.format
    if isinstance(format.element, Integer) and isinstance(format.block, int) and format.block not in _GROUPS:
        return f"it takes integers in blocks of 32, 64 or 128, not of {format.block}"
    if format.block == TILED and not rounds_inputs:
        return "it takes FP8 in tiles only with --activations fp8_e4m3:block=128"
    if role is Role.EXPERT and not rounds_inputs and format.name == "fp8_e4m3":
        return "it takes FP8 experts only with --activations"
    if role is Role.EXPERT and not rounds_inputs and format.block == "row":
        return "on some GPUs it takes integer experts only in blocks of 32, 64 or 128, not by row"
    return None


def for_experts(scheme: Scheme, inputs: ActivationScheme) -> tuple[Scheme, ActivationScheme]:
    """The nearest pair that its kernels for experts take."""
    if scheme.format.name == "int8":
        return scheme, ACTIVATIONS["int8"]
    if scheme.format.name == "fp8_e4m3" and scheme.format.block in ("row", "tensor"):
        block = "tensor" if inputs.is_static else "row"
        return Scheme(scheme.format, scale=scheme.scale, rounding=scheme.rounding, block=block), inputs
    return scheme, inputs


def module_of(architecture: Architecture, name: str) -> str:
    """A key that the weights of one of its modules share: fused projections, or all of a layer's experts."""
    if architecture.role(name) is Role.EXPERT:
        return experts_module_of(name) or name
    return architecture.fused_group(name)


def serving(
    checkpoint: Checkpoint,
    architecture: Architecture,
    schemes: Mapping[str, Scheme],
    rounding: ActivationSchemes,
    *,
    has_tokenizer: bool,
) -> Serving:
    if cause := why_model_unsupported(checkpoint, architecture, schemes, rounding):
        return Serving(None, f"vLLM will not load it: {cause}.")
    if not has_tokenizer:
        return Serving(None, "vLLM will not load it: it has no tokenizer. Copy the model's into it.")
    cautions = [] if architecture.in_vllm.is_tested else [f"fewbits was not tested in vLLM on {architecture.name}."]
    if any(scheme.format.name.startswith("mx") and name not in rounding for name, scheme in schemes.items()):
        cautions.append("From compute capability 10.0, vLLM rounds the inputs of MX weights too, which adds error.")
    return Serving("vllm serve", _gpu_in_words(schemes, rounding), tuple(cautions))


def _gpu_in_words(schemes: Mapping[str, Scheme], rounding: ActivationSchemes) -> str:
    inputs = {scheme.rounding.format.name for site, scheme in rounding.items() if not is_cache(site)}
    needs = [7.5]
    needs += [_FOR_WEIGHTS.get(scheme.format.name, 7.5) for scheme in schemes.values()]
    needs += [_FOR_INPUTS.get(format, 7.5) for format in inputs]
    if any(map(is_cache, rounding)):
        needs.append(_FOR_FP8_CACHE)
    if "int8" in inputs:
        # Formats that ask for a newer GPU run on these with their inputs unrounded.
        least = max(need for need in needs if need < _WITHOUT_INT8)
        return f"It needs compute capability {least} ({_GPUS[least]}) or more, but below {_WITHOUT_INT8}."
    least = max(needs)
    return f"Full speed needs compute capability {least} ({_GPUS[least]}) or more."


def why_model_unsupported(
    checkpoint: Checkpoint, architecture: Architecture, schemes: Mapping[str, Scheme], rounding: ActivationSchemes
) -> str | None:
    if "model_type" not in checkpoint.config:
        return "there is no config.json that names its family"
    for name, scheme in schemes.items():
        if cause := why_unsupported(architecture.role(name), scheme, rounds_inputs=name in rounding):
            return cause
    if cause := why_loader_fails(checkpoint, architecture, schemes, rounding):
        return cause
    stacks = [name for name in checkpoint if architecture.experts.parts_in(name)]
    if stacks and not architecture.in_vllm.reads_stacks:
        return f"it does not read experts that are stacked as {stacks[0]} is"
    return None


def why_loader_fails(
    checkpoint: Checkpoint, architecture: Architecture, schemes: Mapping[str, Scheme], rounding: ActivationSchemes
) -> str | None:
    """Say what makes vLLM raise on every GPU, if anything does."""
    rules = architecture.in_vllm
    firsts: dict[str, tuple[str, object]] = {}
    for tensor in (each for each in checkpoint.tensors if len(each.shape) > 1 and not each.name.endswith("bias")):
        name = tensor.name
        scheme = schemes.get(name)
        role = architecture.role(name)
        if architecture.is_unused(name):
            continue
        if scheme and role is Role.EMBEDDING and (has_tied_head(checkpoint, architecture) or not rules.packs_embedding):
            return "it builds this model's embedding only unquantized"
        if scheme and role is Role.HEAD and rules.packs_head is False:
            return "it builds this model's head only unquantized"
        if rules.unknown and re.search(rules.unknown, name):
            return f"it does not know the name {name}; save the source in its original format"
        if scheme and architecture.is_transposed(name):
            return f"it cannot read {name} quantized, since that is stored transposed"
        own = scheme and scheme.format, rounding.get(name)
        first, theirs = firsts.setdefault(module_of(architecture, name), (name, own))
        if own != theirs:
            return f"it fuses {first} and {name}, which are not quantized alike"
    return None

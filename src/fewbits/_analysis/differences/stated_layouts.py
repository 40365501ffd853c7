"""Checking how one weight is stored against what each kind of quantization_config says of it."""

import math
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fewbits._architectures import Architecture, Role
from fewbits._checkpoints import Checkpoint, Tensor
from fewbits._checkpoints.decoders.gptq_awq import AUTO_ROUND
from fewbits._checkpoints.decoders.stated_rounding import matches_target

Options = Mapping[str, Any]

_IGNORED = "it ignores quantized weights"
_UNTARGETED = "it does not target quantized weights"
_LEFT_OUT_KEYS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers", "exclude_modules", "ignore")
_SCALES = re.compile(r"(\w*_)?scale(s|_inv)?")
#: What transformers takes where a config says nothing.
_USUAL_GROUP = 128
_USUAL_TILE = (128, 128)


class _Stored(NamedTuple):
    """A decoded weight."""

    shape: tuple[int, ...]
    role: Role
    #: Its module's names: on disk, in transformers and in vLLM.
    modules: set[str]
    parts: Mapping[str, Tensor]

    @property
    def codes(self) -> Tensor:
        named = (self.parts[part] for part in ("qweight", "weight_packed", "weight") if part in self.parts)
        return next(named, next(tensor for part, tensor in self.parts.items() if not _SCALES.fullmatch(part)))

    @property
    def scale_count(self) -> int:
        """Of each matrix, if it is a stack."""
        scales = next(tensor for part, tensor in self.parts.items() if _is_block_scale(part))
        return -(-math.prod(scales.shape) // math.prod(self.shape[:-2]))

    @property
    def bits(self) -> float:
        """Those that a code takes up, with its share of any padding."""
        return 8 * self.codes.nbytes / math.prod(self.shape)

    def tile_count(self, tile: Iterable[int]) -> int:
        return math.prod(-(-length // size) for length, size in zip(self.shape[-2:], tile, strict=True))


def method_in(options: Options) -> str:
    """Old configs of bitsandbytes and ModelOpt name none."""
    if method := options.get("quant_method"):
        return str(method)
    if options.get("load_in_4bit") or options.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in _of_modelopt(options) else ""


def quantizes_weights(options: Options) -> bool:
    """Some round only the cache, or state only rotations or sparsity."""
    method = method_in(options)
    if method.startswith("modelopt"):
        return bool(_of_modelopt(options).get("quant_algo"))
    if method.startswith("compressed") or not method:
        return bool(_groups(options))
    return True


def misfit(name: str, checkpoint: Checkpoint, architecture: Architecture, options: Options) -> str | None:
    """Return a clause on what the config gets wrong about this tensor, if anything."""
    method = method_in(options)
    role = architecture.role(name)
    is_decoded = name in checkpoint.stored_parts
    if not is_decoded and not (method.startswith("compressed") and _is_plain_linear(checkpoint[name], architecture)):
        return None
    modules = {name.removesuffix(".weight")}
    if name.endswith(".weight"):
        modules |= {architecture.module_name(name), architecture.in_vllm.module_name(name)}
    if not is_decoded:
        is_targeted = not _is_ignored(modules, options) and _groups_for(modules, role, options)
        return "it targets weights that are stored plain" if is_targeted else None

    stored = _Stored(checkpoint[name].shape, role, modules, checkpoint.stored_parts[name])
    if not _is_read_by(method, stored):
        return f"its quant_method, {method or 'unset'}, does not read the layout of"
    if method.startswith("compressed"):
        return _in_compressed_tensors(stored, options)
    if method.startswith("modelopt"):
        options = _of_modelopt(options)
    if any(_is_named(modules, pattern) for key in _LEFT_OUT_KEYS for pattern in options.get(key) or ()):
        return _IGNORED
    if "qweight" in stored.parts:
        return _in_gptq_or_awq(stored, options)
    if method.startswith("bitsandbytes"):
        return _in_bitsandbytes(stored, options)
    if method.startswith("modelopt"):
        return _in_modelopt(stored, options)
    return _in_fp8(stored, options) if method == "fp8" else None


def _is_plain_linear(tensor: Tensor, architecture: Architecture) -> bool:
    """Only those that are surely linear layers which every loader builds."""
    name = tensor.name
    if not name.endswith(".weight") or len(tensor.shape) != 2 or tensor.dtype.startswith("packed"):
        return False
    is_odd = architecture.is_transposed(name) or architecture.is_unused(name)
    return architecture.role(name) in (Role.ATTENTION, Role.MLP) and not is_odd


def _is_read_by(method: str, stored: _Stored) -> bool:
    # These are decoded only under a method that says which of the layouts they have.
    if "qweight" in stored.parts:
        return True
    if "SCB" in stored.parts or "weight.absmax" in stored.parts:
        return method.startswith("bitsandbytes")
    if "weight_packed" in stored.parts:
        return method.startswith("compressed") or method in AUTO_ROUND
    return bool(method) and not method.startswith(("gptq", "awq", "bitsandbytes"))


def _is_block_scale(part: str) -> bool:
    return _SCALES.fullmatch(part) is not None and part != "weight_global_scale"


def _is_named(modules: set[str], pattern: str) -> bool:
    """By its whole name, its last parts, or a module above it."""
    globs = pattern, f"{pattern}.*", f"*.{pattern}"
    return any(fnmatchcase(module, glob) for module in modules for glob in globs)


def _other(setting: str, value: object) -> str:
    return f"its {setting} of {value} does not fit"


def _unless_one_fits(causes: list[str | None]) -> str | None:
    if not causes:
        return _UNTARGETED
    return causes[0] if all(causes) else None


def _in_compressed_tensors(stored: _Stored, options: Options) -> str | None:
    if _is_ignored(stored.modules, options):
        return _IGNORED
    groups = _groups_for(stored.modules, stored.role, options)
    return _unless_one_fits([_in_group(stored, group, options) for group in groups])


def _groups(options: Options) -> list[Options]:
    return [group for group in (options.get("config_groups") or {}).values() if group.get("weights")]


def _is_ignored(modules: set[str], options: Options) -> bool:
    return any(matches_target(target, module) for target in options.get("ignore") or () for module in modules)


def _groups_for(modules: set[str], role: Role, options: Options) -> list[Options]:
    """A target that names a module comes before one that names its class."""
    ignored = options.get("ignore") or ()
    by_name = []
    by_class = []
    for group in _groups(options):
        targets = [target for target in group["targets"] if target not in ignored]
        if any(matches_target(target, module) for target in targets for module in modules):
            by_name.append(group)
        elif any(_may_be_of_class(role, target) for target in targets):
            by_class.append(group)
    return by_name or by_class


def _may_be_of_class(role: Role, target: str) -> bool:
    if not (target.isidentifier() and target[0].isupper()):
        return False
    if "Embedding" in target:
        return role in (Role.EMBEDDING, Role.OTHER)
    if "Linear" in target:
        return role is not Role.EMBEDDING
    return role not in (Role.ATTENTION, Role.MLP)


def _in_group(stored: _Stored, group: Options, options: Options) -> str | None:
    weights = group["weights"]
    is_packed = "weight_packed" in stored.parts
    layout = group.get("format") or options.get("format") or ""
    if layout.endswith("-quantized") and "mxfp6" not in layout and ("pack" in layout) != is_packed:
        return _other("format", layout)

    bits = weights.get("num_bits", 8)
    if stored.codes.dtype == "int32":
        has_bits = stored.codes.shape[-1] == -(-stored.shape[-1] * bits // 32)
    elif stored.codes.dtype == "int8":
        has_bits = bits <= 8  # Narrower integers take a byte each, unless they are packed.
    else:
        has_bits = bits == stored.bits
    if not has_bits:
        return _other("num_bits", bits)

    kind = weights.get("type", "int")
    if (kind == "int") != stored.codes.dtype.startswith("int"):
        return _other("type", kind)

    is_symmetric = weights.get("symmetric", True)
    zero_points = stored.parts.get("weight_zero_point")
    if zero_points is None and not is_symmetric:
        return "it calls for zero points that are not stored"
    # Early releases stored zeros for symmetric weights.
    if zero_points is not None and is_symmetric and zero_points.read().data.tobytes().strip(b"\0"):
        return "it says symmetric of weights with zero points"
    return _in_strategy(stored, weights)


def _in_strategy(stored: _Stored, weights: Options) -> str | None:
    rows, columns = stored.shape[-2:]
    size = weights.get("group_size")
    strategy = weights.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")
    if strategy == "block":
        tile = weights["block_structure"]
        cause = _other("block_structure", tile)
        if isinstance(tile, str):
            tile = [int(length) for length in tile.split("x")]
    elif strategy.endswith("group"):
        tile = 1, size
        cause = _other("group_size", size)
    else:
        tile = (1 if strategy == "channel" else rows), columns
        cause = _other("strategy", strategy)
    return None if stored.scale_count == stored.tile_count(tile) else cause


def _in_gptq_or_awq(stored: _Stored, options: Options) -> str | None:
    listed = [name for names in options.get("modules_in_block_to_quantize") or () for name in names]
    if listed and stored.role in (Role.ATTENTION, Role.MLP) and not any(_is_named(stored.modules, n) for n in listed):
        return _UNTARGETED

    # GPTQModel's settings for some modules. The first pattern that matches decides.
    for pattern, own in (options.get("dynamic") or {}).items():
        if any(re.match(re.sub("^[+-]:", "", pattern), module) for module in stored.modules):
            return _IGNORED if pattern.startswith("-:") else _in_bits_and_groups(stored, {**options, **own})

    # AutoRound's. Its releases read a key that is no whole name in different ways, so any may hold.
    extra = options.get("extra_config") or {}
    settings = [extra[module] for module in stored.modules if module in extra]
    if not settings and _in_bits_and_groups(stored, options):
        settings = [own for key, own in extra.items() if any(re.search(key, module) for module in stored.modules)]
    return _unless_one_fits([_in_bits_and_groups(stored, {**options, **own}) for own in settings or [{}]])


def _in_bits_and_groups(stored: _Stored, options: Options) -> str | None:
    bits = options.get("bits", options.get("w_bit", 4))
    if bits != round(stored.bits):
        return _other("bits", bits)
    groups, outputs = stored.parts["scales"].shape
    inputs = math.prod(stored.shape) // outputs
    size = options.get("group_size", options.get("q_group_size", _USUAL_GROUP))
    expected = 1 if size == -1 else -(-inputs // size)
    return None if groups == expected else _other("group_size", size)


def _in_bitsandbytes(stored: _Stored, options: Options) -> str | None:
    """All else is read from the tensors."""
    key = "load_in_8bit" if "SCB" in stored.parts else "load_in_4bit"
    return None if options.get(key) else f"it lacks the {key} of"


def _of_modelopt(options: Options) -> Options:
    return {**options, **options.get("quantization", {})}


def _in_modelopt(stored: _Stored, options: Options) -> str | None:
    if options.get("quant_algo") != "MIXED_PRECISION":
        return _in_algorithm(stored, options)
    layers = options["quantized_layers"]
    # A layer's experts are listed as one.
    names = {module.rsplit(".", cut)[0] for module in stored.modules for cut in range(3)}
    return _unless_one_fits([_in_algorithm(stored, layers[name]) for name in sorted(names) if name in layers])


def _in_algorithm(stored: _Stored, options: Options) -> str | None:
    """The first digit in a name such as W4A8_AWQ or NVFP4 is the width of the weights."""
    algorithm = options.get("quant_algo")
    width = re.search(r"\d", algorithm or "")
    if width is None or int(width[0]) != stored.bits:
        return _other("quant_algo", algorithm or "null")
    size = options.get("group_size")
    if size and stored.bits == 4 and stored.scale_count != stored.tile_count((1, size)):
        return _other("group_size", size)
    return None


def _in_fp8(stored: _Stored, options: Options) -> str | None:
    """Some releases have FP4 experts beside their FP8 weights, in a layout of their own."""
    if not stored.codes.dtype.startswith("float8"):
        return None if stored.role is Role.EXPERT else "its quant_method, fp8, does not read the layout of"
    tile = options.get("weight_block_size")
    counts = [stored.tile_count(tile)] if tile else [1, stored.shape[-2], stored.tile_count(_USUAL_TILE)]
    return None if stored.scale_count in counts else _other("weight_block_size", tile or "null")

"""Loads checkpoints through vLLM on a CPU. Run it with the Python that `make test-vllm` installs:

    vllm_oracle.py 5,17,9 < FOLDERS

Beside the folder on each line it writes FOLDER.json (error, schemes, kv_cache, warnings) and, if the model
ran, FOLDER.npy, the float32 logits of those tokens. Then it prints "done".

Reading the config, choosing schemes, naming, loading, fusing and the model's code are vLLM's. The compiled kernels are
replaced by the plain arithmetic below, so their limits and speed are not tested. See docs/vllm.md.
"""

# ruff: noqa: C408, E402, E731
import os
import sys

sys.dont_write_bytecode = False  # The environment is installed uncompiled, and compiling takes most of an import.
os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_LOGGING_LEVEL="WARNING",
    TORCHDYNAMO_DISABLE="1",
    OMP_NUM_THREADS="1",
)
import json
import logging
import tempfile
import traceback
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from vllm import _custom_ops as ops
from vllm.config import (
    CacheConfig,
    CompilationConfig,
    DeviceConfig,
    ModelConfig,
    SpeculativeConfig,
    VllmConfig,
    get_current_vllm_config,
    set_current_vllm_config,
)
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.utils.marlin_utils import (
    MARLIN_SUPPORTED_GROUP_SIZES,
    check_moe_marlin_supports_config,
)
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models.registry import _LazyRegisteredModel, _ModelInfo
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

LAYERS = "vllm.model_executor.layers"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ACTIVATIONS = {"silu": F.silu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "swigluoai": F.silu}
#: By layer: the keys and values as its cache holds them.
CACHES = {}


def nothing(*args, **options):
    return None


def spread(scales, like):
    """One scale for each value of a matrix."""
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(-1, 1) if scales.ndim < 2 else scales
    for axis in (0, 1):
        scales = scales.repeat_interleave(-(-like.shape[axis] // scales.shape[axis]), axis)
    return scales[: like.shape[0], : like.shape[1]]


def unpack(words, bits):
    return (words[..., None] >> torch.arange(0, 32, bits) & 2**bits - 1).flatten(-2).float()


def decode(codes, scales, bits=None, zeros=None):
    if codes.dtype == torch.int32:
        values = unpack(codes, bits)
        values -= 2 ** (bits - 1) if zeros is None else spread(unpack(zeros.T, bits).T, values)
    elif codes.dtype == torch.uint8:
        values = E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    else:
        values = codes.float()
    return values * spread(scales, values)


def row_scale(x, top):
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / top


def round_fp8(x, scale=None, group=None):
    blocks = x.unflatten(-1, (-1, group or x.shape[-1]))
    scale = row_scale(blocks, 448) if scale is None else scale
    return ((blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def round_int8(x, scale=None):
    scale = row_scale(x, 127) if scale is None else scale.max()
    return (x / scale).round().clamp(-128, 127) * scale


def round_nvfp4(x, multiplier):
    blocks = x.unflatten(-1, (-1, 16))
    scales = round_fp8(row_scale(blocks, 6), multiplier).clamp(min=1e-30)
    return (E2M1[((blocks / scales)[..., None] - E2M1).abs().argmin(-1)] * scales).flatten(-2)


def round_mx(x, bits):
    """vLLM does this from compute capability 10.0 whatever the config says. Here it is done where the config asks."""
    groups = get_current_vllm_config().quant_config.target_scheme_map.values()
    if not any(group["input_activations"] for group in groups):
        return x
    blocks = x.unflatten(-1, (-1, 32))
    if bits == 8:
        return round_fp8(x, row_scale(blocks, 448).log2().ceil().exp2(), 32)
    scales = row_scale(blocks, 3.5).log2().floor().exp2()
    return (E2M1[((blocks / scales)[..., None] - E2M1).abs().argmin(-1)] * scales).flatten(-2)


def kernel(weight, inputs=lambda layer, x: x):
    def apply(layer, x, bias=None):
        return F.linear(inputs(layer, x), weight(layer), bias)

    return SimpleNamespace(
        process_weights_after_loading=nothing, input_quant_key=nothing, apply_weights=apply, config=SimpleNamespace()
    )


def plain(layer):
    return decode(layer.weight, layer.weight_scale)


def packed_kernel(config, **names):
    if config.group_size not in MARLIN_SUPPORTED_GROUP_SIZES:
        raise ValueError(f"Marlin has no groups of {config.group_size}")
    bits = config.weight_type.size_bits
    return kernel(lambda m: decode(m.weight_packed, m.weight_scale, bits, getattr(m, "weight_zero_point", None)))


def fp8_weight(layer):
    """vLLM transposes all but blocked weights, and renames the scales of those when activations stay wide."""
    scales = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
    return decode(layer.weight if layer.weight_block_size else layer.weight.T, scales)


def fp8_inputs(layer, x):
    return round_fp8(x, layer.input_scale, layer.weight_block_size and layer.weight_block_size[1])


def int8_kernel(input_symmetric, **options):
    if not input_symmetric:
        raise NotImplementedError("the oracle has no stand-in for asymmetric activations")
    return kernel(plain, lambda layer, x: round_int8(x, layer.input_scale))


def nvfp4_kernel(use_a16):
    inputs = lambda layer, x: x if use_a16 else round_nvfp4(x, layer.input_global_scale)
    return kernel(lambda layer: plain(layer) * layer.weight_global_scale, inputs)


def expert_product(layer, part, expert, x):
    method = layer.quant_method
    get = lambda name: None if (stack := getattr(layer, f"{part}_{name}", None)) is None else stack[expert]
    weight, kind = get("weight"), type(method).__name__
    if get("weight_scale") is not None:
        weight = decode(weight, get("weight_scale"), getattr(method, "num_bits", None), get("weight_zero_point"))
    if "Nvfp4" in kind:
        weight = weight * get("weight_scale_2")
        x = x if method.use_a16 else round_nvfp4(x, getattr(layer, f"{part}_input_scale").max())
    elif "W8A8Fp8" in kind:
        x = round_fp8(x, getattr(layer, f"{part}_input_scale"), method.block_quant and method.weight_block_size[1])
    elif "W8A8Int8" in kind:
        x = round_int8(x)
    elif "Mxfp" in kind:
        x = round_mx(x, 4 if "Mxfp4" in kind else 8)
    return F.linear(x, weight, get("bias"))


def run_experts(self, x, topk_weights, topk_ids, **shared):
    total = torch.zeros_like(x)
    for expert in topk_ids.unique().tolist():
        share = (topk_weights * (topk_ids == expert)).sum(-1, keepdim=True)
        before, after = (share, share != 0) if self.apply_router_weight_on_input else (1, share)
        gate, up = expert_product(self, "w13", expert, x * before).chunk(2, -1)
        total += after * expert_product(self, "w2", expert, ACTIVATIONS[self.activation.value](gate) * up)
    return total


def topk_softmax(weights, experts, _, logits, renormalize, *more, **options):
    best, chosen = logits.softmax(-1).topk(weights.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    experts.copy_(chosen)


def attend(q, k, v, scale, window=None):
    is_seen = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - (window or len(q)))
    heads_first = (t.transpose(0, 1)[None] for t in (q, k, v))
    return (
        F.scaled_dot_product_attention(*heads_first, attn_mask=is_seen, scale=scale, enable_gqa=True)[0]
        .transpose(0, 1)
        .flatten(1)
    )


def attention(self, q, k, v, **options):
    """A layer that shares another's cache decodes it by its own scales, as the kernels do."""
    by_head = lambda t: t.reshape(len(t), -1, self.head_size)
    is_fp8 = self.kv_cache_dtype.startswith("fp8")
    scales = [scale.view(-1, 1, 1) if is_fp8 else 1 for scale in (self._k_scale, self._v_scale)]
    if not self.kv_sharing_target_layer_name:
        scaled = [by_head(t) / scale for t, scale in zip((k, v), scales, strict=True)]
        CACHES[self.layer_name] = [round_fp8(t, 1) if is_fp8 else t for t in scaled]
    cached = CACHES[self.kv_sharing_target_layer_name or self.layer_name]
    k, v = (t * scale for t, scale in zip(cached, scales, strict=True))
    return attend(by_head(q), k, v, self.impl.scale, self.sliding_window)


def latent_attention(self, q, latent, k_rope, **options):
    k, v = (
        self.kv_b_proj(latent)[0].view(len(q), self.num_heads, -1).split([self.qk_nope_head_dim, self.v_head_dim], -1)
    )
    return attend(q, torch.cat([k, k_rope.expand(-1, self.num_heads, -1)], -1), v, self.scale)


def attention_backend(*args, **options):
    backend = MagicMock()
    backend.get_name.return_value = AttentionBackendEnum.CPU_ATTN.name
    backend.get_impl_cls.return_value = lambda num_heads, head_size, scale, *more, **options: MagicMock(
        scale=scale, is_sparse=False, dcp_world_size=1, supports_quant_query_input=False
    )
    return backend


def replace(module, **stand_ins):
    module = import_module(f"{LAYERS}.{module}")
    for name, stand_in in stand_ins.items():
        getattr(module, name)  # A name that vLLM has dropped must not pass unnoticed.
        setattr(module, name, stand_in)
    return module


def stand_in():
    scheme = "quantization.compressed_tensors.schemes.compressed_tensors_"
    replace(scheme + "wNa16", choose_mp_linear_kernel=lambda config: packed_kernel)
    replace(scheme + "w8a16_fp8", init_wfp8_a16_linear_kernel=lambda **_: kernel(fp8_weight))
    replace(scheme + "w8a8_fp8", init_fp8_linear_kernel=lambda **_: kernel(fp8_weight, fp8_inputs))
    replace(scheme + "w8a8_int8", init_int8_linear_kernel=int8_kernel)
    replace(scheme + "w4a4_nvfp4", init_nvfp4_linear_kernel=nvfp4_kernel)
    replace(scheme + "w4a4_mxfp4", init_mxfp4_linear_kernel=lambda **_: kernel(plain, lambda _, x: round_mx(x, 4)))
    replace(scheme + "w8a8_mxfp8", init_mxfp8_linear_kernel=lambda **_: kernel(plain, lambda _, x: round_mx(x, 8)))

    embedding = replace(
        "quantization.compressed_tensors.compressed_tensors_embedding"
    ).CompressedTensorsEmbeddingWNA16Int
    embedding.embedding = lambda self, m, tokens: decode(m.weight_packed, m.weight_scale, self.num_bits)[tokens]

    moe = "quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
    any_backend, any_kernel = lambda *_, **__: (None, object), lambda **_: MagicMock()
    unchanged = lambda *names: lambda **given: [given.get(name) for name in names]
    same_fp8 = unchanged("w13", "w2", "w13_scale", "w2_scale")
    same_nvfp4 = unchanged("w13", "w13_scale", "w13_scale_2", "a13_scale", "w2", "w2_scale", "w2_scale_2", "a2_scale")
    same_packed = unchanged(
        "w13", "w2", "w13_scale", "w2_scale", "w13_qzeros", "w2_qzeros", "", "", "w13_bias", "w2_bias"
    )
    # The stricter of two GPUs: Marlin limits the groups, and vLLM refuses scales by row for Humming, an H100's choice.
    backends = import_module(f"{LAYERS}.fused_moe.oracle.int_wna16").WNA16MoEBackend

    def stricter(config, quant_config, **_):
        if not quant_config.group_size:
            return backends.HUMMING, object
        is_too_narrow = not check_moe_marlin_supports_config(config, 32, allow_tile_padding=True)
        return backends.TRITON if is_too_narrow else backends.MARLIN, object

    fp8 = dict(
        convert_to_fp8_moe_kernel_format=same_fp8, make_fp8_moe_kernel=any_kernel, make_fp8_moe_quant_config=any_kernel
    )
    replace(
        moe + "wna16",
        select_wna16_moe_backend=stricter,
        convert_to_wna16_moe_kernel_format=same_packed,
        make_wna16_moe_kernel=any_kernel,
    )
    replace(
        moe + "w4a4_nvfp4",
        select_nvfp4_moe_backend=any_backend,
        convert_to_nvfp4_moe_kernel_format=same_nvfp4,
        make_nvfp4_moe_kernel=any_kernel,
        make_nvfp4_moe_quant_config=any_kernel,
    )
    replace(moe + "w4a4_mxfp4", prepare_moe_fp4_layer_for_marlin=nothing, make_mxfp4_moe_quant_config=nothing)
    replace(moe + "w8a8_fp8", select_fp8_moe_backend=any_backend, **fp8)
    replace(moe + "w8a8_mxfp8", select_mxfp8_moe_backend=any_backend, **fp8)
    replace(
        moe + "w8a8_int8",
        select_int8_moe_backend=any_backend,
        convert_to_int8_moe_kernel_format=unchanged("w13", "w2"),
        make_int8_moe_kernel=any_kernel,
        make_int8_moe_quant_config=any_kernel,
    )
    replace("fused_moe.unquantized_fused_moe_method", select_unquantized_moe_backend=any_backend)
    UnquantizedFusedMoEMethod.process_weights_after_loading = RoutedExperts._ensure_moe_quant_config_init = nothing
    FusedMoEMethodBase.is_monolithic = FusedMoEMethodBase.mk_can_overlap_shared_experts = False
    FusedMoEMethodBase.topk_indices_dtype = None
    RoutedExperts.forward_modular, ops.topk_softmax = run_experts, topk_softmax
    ops.scaled_fp8_quant = lambda x, scale: ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale)
    torch.ops._C.gelu_new = torch.ops._C.gelu_fast = nothing

    replace("attention.attention", get_attn_backend=attention_backend)
    replace(
        "attention.mla_attention", get_attn_backend=attention_backend, get_mla_prefill_backend=lambda _: MagicMock()
    )
    Attention.forward, MLAAttention.forward, MLAAttention.process_weights_after_loading = (
        attention,
        latent_attention,
        nothing,
    )
    CustomOp.dispatch_forward = lambda self, **_: self.forward_native
    type(current_platform).check_and_update_config = torch.accelerator.empty_cache = nothing
    # Models with a vision tower import their image processors, which text does not need.
    sys.modules |= {f"torchvision{part}": MagicMock() for part in ("", ".io", ".transforms", ".transforms.v2")}
    # vLLM would start another Python to look at the model's class.
    _LazyRegisteredModel.inspect_model_cls = lambda self: _ModelInfo.from_model_cls(self.load_model_cls())
    # vLLM does not notice a tensor that a quantized checkpoint lacks. This fills its place with NaN.
    torch.use_deterministic_algorithms(True, warn_only=True)


def run(folder, tokens, report, scratch):
    options = {"dtype": "float32", "skip_tokenizer_init": True, "enforce_eager": True, "language_model_only": True}
    model_config = ModelConfig(str(folder), **options)
    # As vLLM's engine does it.
    is_mixed = len(set(getattr(model_config.hf_text_config, "layer_types", None) or ())) > 1
    config = VllmConfig(
        model_config=model_config,
        cache_config=CacheConfig(sliding_window=None if is_mixed else model_config.get_sliding_window()),
        device_config=DeviceConfig("cpu"),
        compilation_config=CompilationConfig(mode=0, custom_ops=["none"]),
    )
    with set_current_vllm_config(config), torch.no_grad():
        init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        initialize_model_parallel()
        model = get_model(vllm_config=config)
        describe(model, report)
        with set_forward_context(None, config):
            logits = model.compute_logits(model(tokens, torch.arange(len(tokens)), **more_inputs(model, tokens)))
        if any(".eh_proj." in name for name in safe_open(folder / "model.safetensors", "pt").keys()):  # noqa: SIM118
            load_draft(folder, options, config, report)
    if not logits.isfinite().all():
        raise ValueError("the logits are not finite: a tensor may be missing")
    np.save(f"{folder}.npy", logits.numpy())


def more_inputs(model, tokens):
    """Gemma 3n's decoder leaves its embeddings for each layer to the multimodal model around it."""
    if type(model).__name__ != "Gemma3nForCausalLM":
        return {}
    embeddings = model.model.get_per_layer_input_embeddings(tokens)
    return {"per_layer_inputs": embeddings.view(len(tokens), model.config.num_hidden_layers, -1)}


def load_draft(folder, options, config, report):
    """As `--speculative-config` with the method "mtp" does. The draft layer is loaded, and not run."""
    model_config = ModelConfig(
        str(folder), runner="draft", hf_overrides=SpeculativeConfig.hf_config_override, **options
    )
    config.speculative_config = MagicMock(draft_model_config=model_config)
    config.compilation_config.static_forward_context.clear()
    draft = get_model(vllm_config=config, model_config=model_config)
    if missing := [name for name, values in draft.named_parameters() if values.float().isnan().any()]:
        raise ValueError(f"the logits are not finite: the draft layer lacks {missing}")
    describe(draft, report)


def describe(model, report):
    for name, module in model.named_modules():
        if isinstance(module, Attention):
            scales = {"k_scale": module._k_scale_float, "v_scale": module._v_scale_float}
            report["kv_cache"][name] = {"dtype": module.kv_cache_dtype, **scales}
        elif method := getattr(module, "scheme", None) or getattr(module, "quant_method", None):
            report["schemes"][name] = type(method).__name__ + " A16" * getattr(method, "use_a16", False)


def judge(folder, tokens):
    report = {"error": None, "schemes": {}, "kv_cache": {}, "warnings": []}
    listener = logging.Handler(logging.WARNING)
    listener.emit = lambda record: report["warnings"].append(record.getMessage())
    logging.getLogger("vllm").addHandler(listener)
    Path(f"{folder}.npy").unlink(missing_ok=True)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            run(folder, tokens, report, scratch)
    except Exception as error:
        traceback.print_exc()
        report["error"] = f"{type(error).__name__}: {error}"
    Path(f"{folder}.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    stand_in()
    # vLLM keeps state in classes and globals, and takes long to import: one child for each checkpoint.
    for folder in map(str.strip, sys.stdin):
        if not (child := os.fork()):
            judge(Path(folder).resolve(), torch.tensor([int(token) for token in sys.argv[1].split(",")]))
            os._exit(0)
        os.waitpid(child, 0)
        print("\ndone", flush=True)

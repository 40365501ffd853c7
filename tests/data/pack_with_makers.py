"""Makes packed_by_makers.safetensors: one matrix in each layout, by its maker's own code, and as that code decodes it.

Usage: python pack_with_makers.py GPTQMODEL AUTOAWQ, the unpacked sources of gptqmodel 7.7.0 and autoawq 0.2.9. It also
needs auto-round 0.16.1, bitsandbytes 0.51.0 and nvidia-modelopt 0.49.0. A tensor's name is its case, a slash, and its
name in a model.
"""

import ast
import contextlib
import math
import sys
import typing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import bitsandbytes
import numpy as np
import torch
import transformers
from auto_round.export.export_to_autoround.export import dynamic_import_quant_linear_for_packing
from modelopt.torch.export.quant_utils import pack_int4_in_uint8
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import save_file

OUTPUTS, INPUTS, GROUP = 32, 96, 32


def definitions(path, scope):
    """The functions and methods of a file whose package needs a GPU to import."""
    for node in ast.walk(ast.parse(Path(path).read_text())):
        if isinstance(node, ast.FunctionDef):
            node.decorator_list, node.returns = [], None
            for argument in (*node.args.args, *node.args.kwonlyargs):
                argument.annotation = None
            with contextlib.suppress(NameError, SyntaxError):
                exec(compile(ast.Module([node], []), path, "exec"), scope)
    return SimpleNamespace(**scope)


def linear():
    torch.manual_seed(0)
    layer = torch.nn.Linear(INPUTS, OUTPUTS, bias=False).requires_grad_(False)
    layer.weight[1::5].abs_()  # Zero points of 0, which GPTQ's first version wraps around.
    return layer


def min_max(weight, bits, groups):
    members = torch.stack([weight[:, groups == group] for group in range(INPUTS // GROUP)], 1)
    low, high = members.amin(-1).clamp(max=0), members.amax(-1).clamp(min=0)
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round()


def gptq(root, bits, version, is_reordered):
    scope = {"t": torch, "torch": torch, "nn": torch.nn, "np": np, "math": math, "transformers": transformers}
    scope |= {"THREADPOOLCTL": MagicMock(), "log": MagicMock(), "BaseQuantLinear": torch.nn.Module}
    scope |= vars(typing) | {"_ConvNd": torch.nn.Conv1d, "FORMAT": MagicMock()}
    for file in ("nn_modules/qlinear/__init__.py", "utils/model_dequant.py", "utils/model.py"):
        theirs = definitions(f"{root}/gptqmodel/{file}", scope)
    layer, module = linear(), torch.nn.Module()
    vars(module).update(bits=bits, maxq=2**bits - 1, planar=False, pack_dtype=torch.int32, pack_dtype_bits=32)
    vars(module).update(pack_factor=32 // bits, pack_np_dtype=np.int32, pack_np_math_dtype=np.uint32)
    vars(module).update(qzero_format=MagicMock(), dequant_dtype=torch.int16, in_features=INPUTS, out_features=OUTPUTS)
    groups = (torch.randperm(INPUTS) if is_reordered else torch.arange(INPUTS)).int() // GROUP
    scales, zeros = min_max(layer.weight, bits, groups)
    theirs.pack_original(module, layer, scales, zeros, groups)
    if version == 1:
        theirs.convert_gptq_v2_to_v1_format_module(module, module)
    scales, zeros = scales[:, groups], zeros[:, groups]
    meant = (((layer.weight + zeros * scales) / scales).round().clamp(0, 2**bits - 1) - zeros) * scales
    return module.state_dict(), meant


def awq(root):
    scope = {"torch": torch, "AWQ_REVERSE_ORDER": [0, 4, 1, 5, 2, 6, 3, 7], "get_best_device": lambda: "cpu"}
    for file in ("modules/linear/gemm.py", "utils/packing_utils.py"):
        theirs = definitions(f"{root}/awq/{file}", scope)
    layer, module = linear(), SimpleNamespace(w_bit=4, in_features=INPUTS)
    scales, zeros = (each.T.contiguous() for each in min_max(layer.weight, 4, torch.arange(INPUTS) // GROUP))
    theirs.from_linear(lambda *_: module, layer, 4, GROUP, scales=scales, zeros=zeros)
    parts = {name: getattr(module, name) for name in ("qweight", "qzeros", "scales")}
    return parts, theirs.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, GROUP).T


def four_bits(kind, is_nested):
    layer = bitsandbytes.nn.Linear4bit(INPUTS, OUTPUTS, bias=False, quant_type=kind, compress_statistics=is_nested)
    layer.load_state_dict(linear().state_dict())
    layer.to("cpu")
    return layer.state_dict(), bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)


def llm_int8():
    layer = bitsandbytes.nn.Linear8bitLt(INPUTS, OUTPUTS, bias=False, has_fp16_weights=False)
    layer.load_state_dict(linear().state_dict())
    layer.to("cpu")
    return layer.state_dict(), bitsandbytes.functional.int8_vectorwise_dequant(layer.weight.data, layer.weight.SCB)


def modelopt_nvfp4():
    codes, scales, second = NVFP4QTensor.quantize(linear().weight, 16)
    decoded = codes.dequantize(torch.float32, scale=scales, double_scale=second, block_sizes={-1: 16})
    return {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": second}, decoded


def modelopt_fp8():
    codes, scale = FP8QTensor.quantize(linear().weight)
    return {"weight": codes._quantized_data, "weight_scale": scale}, codes.dequantize(torch.float32, scale=scale)


def modelopt_fp8_in_tiles():
    """Its last tiles are short, and 192 rows could be taken for two tiles of 96."""
    weight = torch.randn(192, 130, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    tiles = {-1: 128, -2: 128}
    codes, scales = FP8QTensor.quantize(weight, block_sizes=tiles)
    decoded = codes.dequantize(torch.float32, scale=scales, block_sizes=tiles)
    return {"weight": codes._quantized_data, "weight_scale": scales[:, None, :, None]}, decoded


def modelopt_int4():
    weight, factors = linear().weight, torch.linspace(0.5, 2, INPUTS)
    scales = weight.view(OUTPUTS, -1, GROUP).abs().amax(-1) / 7.5
    spread = scales.repeat_interleave(GROUP, 1)
    parts = {"weight": pack_int4_in_uint8(weight, scales, GROUP), "weight_scale": scales, "pre_quant_scale": factors}
    return parts, (weight / spread).round().clamp(-8, 7) * spread * factors


def auto_round(packing):
    layer, groups = linear(), torch.arange(INPUTS) // GROUP
    layer.weight.sub_(0.02)  # Its GPTQ packer cannot store a zero point of 0.
    scales, zeros = min_max(layer.weight, 4, groups)
    kind = dynamic_import_quant_linear_for_packing(packing, 4, GROUP, False)
    if "awq" in packing:
        module = kind.from_linear(layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
    else:
        module = kind(4, GROUP, INPUTS, OUTPUTS, bias=False)
        module.device = "cpu"
        module.pack(layer, scales, zeros, None, device="cpu")
    scales, zeros = scales[:, groups], zeros[:, groups]
    return module.state_dict(), ((layer.weight / scales + zeros).round().clamp(0, 15) - zeros) * scales


if __name__ == "__main__":
    cases = {
        f"gptq {bits} {version} {order}": gptq(sys.argv[1], bits, version, order == "desc_act")
        for bits in (2, 3, 4, 8)
        for version, order in ((1, "sorted"), (2, "desc_act"))
    }
    cases |= {"awq": awq(sys.argv[2]), "modelopt NVFP4": modelopt_nvfp4(), "modelopt FP8": modelopt_fp8()}
    cases |= {"bitsandbytes nf4": four_bits("nf4", False), "bitsandbytes nested": four_bits("nf4", True)}
    cases |= {"bitsandbytes fp4": four_bits("fp4", False), "bitsandbytes int8": llm_int8()}
    cases |= {"modelopt FP8_PB_WO": modelopt_fp8_in_tiles(), "modelopt W4A16_AWQ": modelopt_int4()}
    cases |= {f"auto-round auto_round{end}": auto_round(f"auto_round{end}") for end in ("", ":auto_gptq", ":auto_awq")}
    tensors = {
        f"{case}/{name}": tensor.contiguous().clone()
        for case, (parts, decoded) in cases.items()
        for name, tensor in (parts | {"decoded": decoded.float()}).items()
    }
    save_file(tensors, Path(__file__).with_name("packed_by_makers.safetensors"))

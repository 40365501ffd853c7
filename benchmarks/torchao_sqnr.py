"""The peer of `fewbits analyze MODEL -f mxfp4 -f nvfp4`: each matrix's SQNR with torchao, as JSON on stdout."""

import json
import sys

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization.utils import compute_error

results = {}
with safe_open(hf_hub_download(sys.argv[1], "model.safetensors"), "pt") as file:
    for name in file.keys():  # noqa: SIM118  # It is not a mapping.
        weight = file.get_tensor(name).float()
        if weight.ndim == 2:
            quantized = {
                "mxfp4": MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32),
                "nvfp4": NVFP4Tensor.to_nvfp4(weight, 16, per_tensor_amax_to_scale(weight.abs().max())),
            }
            results[name] = {
                key: compute_error(weight, q.dequantize(torch.float32)).item() for key, q in quantized.items()
            }
print(json.dumps(results))

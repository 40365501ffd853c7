"""The array functions on 4096 x 4096 values, against a copy and against peers; threads; the cost of a small call."""

from functools import partial

import gguf
import ml_dtypes
import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

import fewbits
from fewbits import dequantize, fake_quantize, measure, quantize
from fewbits.compat.fbgemm import fp32_to_mx4
from timing import against, best_times, print_machine, print_table

x = np.random.default_rng(0).standard_normal((4096, 4096), dtype=np.float32)
out, bfloat16, mxfp4 = np.empty_like(x), x.astype(ml_dtypes.bfloat16), quantize(x, "mxfp4")
copy = partial(np.copyto, out, x)


def ours():
    importance = np.abs(x[0])
    ragged, float16, float64 = x.reshape(-1)[: 4097 * 4095].reshape(4097, 4095), x.astype("f2"), x.astype("f8")
    cases = {
        "quantize mx4": (lambda: quantize(x, "mx4"), 1.3),
        "quantize mx4, from bfloat16": (lambda: quantize(bfloat16, "mx4"), 1.3),
        "quantize mxfp4": (lambda: quantize(x, "mxfp4"), 1.3),
        "quantize mxfp4, from bfloat16": (lambda: quantize(bfloat16, "mxfp4"), 1.3),
        "`fp32_to_mx4`": (lambda: fp32_to_mx4(x), 1.5),
        "quantize mxfp8": (lambda: quantize(x, "mxfp8"), 1.6),
        "quantize nvfp4": (lambda: quantize(x, "nvfp4"), 1.5),
        "quantize mxfp4:scale=search": (lambda: quantize(x, "mxfp4:scale=search"), 4),
        "dequantize mxfp4, `out=`": (lambda: dequantize(mxfp4, out=out), 1.2),
        "fake_quantize mxfp4, `out=`": (lambda: fake_quantize(x, "mxfp4", out=out), 1.8),
        "measure mxfp4": (lambda: measure(x, "mxfp4"), 1.4),
        "measure nvfp4": (lambda: measure(x, "nvfp4"), None),
        "dequantize mxfp4, allocating": (lambda: dequantize(mxfp4), None),
        "quantize int4": (lambda: quantize(x, "int4"), None),
        **{
            f"quantize {name}": (partial(quantize, x, name), 2 if name == "nf4" else None)
            for name in ("uint4", "uint8", "fp8_e4m3", "nf4", "iq4_nl")
        },
        "quantize mxfp6_e2m3": (lambda: quantize(x, "mxfp6_e2m3"), None),
        "quantize mxfp4, from float16": (lambda: quantize(float16, "mxfp4"), None),
        "quantize mxfp4, from float64": (lambda: quantize(float64, "mxfp4"), None),
        "quantize mxfp4, rows of 4095": (lambda: quantize(ragged, "mxfp4"), 1.2),
        "quantize mxfp4, `axis=0`": (lambda: quantize(x, "mxfp4", axis=0), 1.6),
        "quantize mxfp4:block=8": (lambda: quantize(x, "mxfp4:block=8"), 2.5),
        "quantize mxfp4:rounding=stochastic": (lambda: quantize(x, "mxfp4:rounding=stochastic"), None),
        "quantize mxfp4:scale=search, `importance=`": (
            lambda: quantize(x, "mxfp4:scale=search", importance=importance),
            None,
        ),
        "quantize nvfp4:scale=search": (lambda: quantize(x, "nvfp4:scale=search"), 6),
    }
    times = best_times({"`numpy.copyto`": copy} | {name: case for name, (case, _) in cases.items()})
    rows = []
    for name, seconds in times.items():
        copies, target = seconds / times["`numpy.copyto`"], cases.get(name, (None, None))[1]
        rows.append([name, f"{seconds / x.size * 1e9:.2f}", f"{copies:.2f}", against(copies, at_most=target)])
    print_table(["work", "ns a value", "copies", "target"], rows)


def peers():
    tensor, kind = torch.from_numpy(x), gguf.GGMLQuantizationType.MXFP4
    torchao_mxfp4, gguf_mxfp4 = MXTensor.to_mx(tensor, torch.float4_e2m1fn_x2, 32), gguf.quantize(x, kind)
    work = {
        "quantize mxfp4": {
            "fewbits": lambda: quantize(x, "mxfp4"),
            "torchao": lambda: to_mx(tensor, torch.float4_e2m1fn_x2, 32),
            "gguf-py": lambda: gguf.quantize(x, kind),
        },
        "quantize mxfp8": {
            "fewbits": lambda: quantize(x, "mxfp8"),
            "torchao": lambda: to_mx(tensor, torch.float8_e4m3fn, 32),
        },
        "quantize nvfp4": {
            "fewbits": lambda: quantize(x, "nvfp4"),
            "torchao": lambda: NVFP4Tensor.to_nvfp4(tensor, 16, per_tensor_amax_to_scale(tensor.abs().max())),
        },
        "dequantize mxfp4, allocating": {
            "fewbits": lambda: dequantize(mxfp4),
            "torchao": lambda: torchao_mxfp4.dequantize(torch.float32),
            "gguf-py": lambda: gguf.dequantize(gguf_mxfp4, kind),
        },
    }
    rows = []
    for name, cases in work.items():
        times = best_times(cases, rounds=5)
        cells = {peer: f"{t / x.size * 1e9:.1f} ({t / times['fewbits']:.0f}x)" for peer, t in times.items()}
        rows.append([name, f"{times['fewbits'] / x.size * 1e9:.2f}", cells["torchao"], cells.get("gguf-py", "")])
    print_table(["ns a value", "fewbits", "torchao", "gguf-py"], rows)


def threads():
    def on(count, case):
        fewbits.set_num_threads(count)
        case()

    cases = {
        "quantize mxfp4:scale=search": (lambda: quantize(x, "mxfp4:scale=search"), 1.5),
        "measure mxfp4": (lambda: measure(x, "mxfp4"), 1.5),
        "quantize mxfp4": (lambda: quantize(x, "mxfp4"), None),
    }
    rows = []
    for name, (case, target) in cases.items():
        times = best_times({count: partial(on, count, case) for count in (1, 2)}, rounds=100)
        rows.append([name, f"{times[1] / times[2]:.2f}", against(times[1] / times[2], at_least=target)])
    print_table(["work", "speed on two threads", "target"], rows)


def small_calls():
    def calls_on(values):
        q = quantize(values, "mxfp4")
        return {
            **{f"quantize {name}": partial(quantize, values, name) for name in ("mxfp4", "mx4", "nvfp4")},
            "dequantize mxfp4": partial(dequantize, q),
            "fake_quantize mxfp4": partial(fake_quantize, values, "mxfp4"),
            "measure mxfp4": partial(measure, values, "mxfp4"),
            "`fp32_to_mx4`": partial(fp32_to_mx4, values),
        }

    kinds = [best_times(calls_on(values), rounds=300, calls=200) for values in (x[0, :32], torch.from_numpy(x[0, :32]))]
    rows = []
    for name in kinds[0]:
        microseconds = [times[name] * 1e6 for times in kinds]
        rows.append([name, *(f"{figure:.1f}" for figure in microseconds), against(max(microseconds), at_most=15)])
    print_table(["microseconds for 32 values", "NumPy", "torch", "target"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    fewbits.set_num_threads(1)
    print_machine()
    ours()
    peers()
    small_calls()
    threads()

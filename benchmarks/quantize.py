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
from figures import Table
from timing import best_times, use_threads

x = np.random.default_rng(0).standard_normal((4096, 4096), dtype=np.float32)
out = np.empty_like(x)
mxfp4 = quantize(x, "mxfp4")


def against_a_copy():
    importance = np.abs(x[0])
    ragged = x.reshape(-1)[: 4097 * 4095].reshape(4097, 4095)
    bfloat16 = x.astype(ml_dtypes.bfloat16)
    float16 = x.astype(np.float16)
    float64 = x.astype(np.float64)
    cases = {
        "`numpy.copyto`": lambda: np.copyto(out, x),
        "quantize mx4": lambda: quantize(x, "mx4"),
        "quantize mx4, from bfloat16": lambda: quantize(bfloat16, "mx4"),
        "quantize mxfp4": lambda: quantize(x, "mxfp4"),
        "quantize mxfp4, from bfloat16": lambda: quantize(bfloat16, "mxfp4"),
        "`fp32_to_mx4`": lambda: fp32_to_mx4(x),
        "quantize mxfp8": lambda: quantize(x, "mxfp8"),
        "quantize nvfp4": lambda: quantize(x, "nvfp4"),
        "quantize mxfp4:scale=search": lambda: quantize(x, "mxfp4:scale=search"),
        "dequantize mxfp4, `out=`": lambda: dequantize(mxfp4, out=out),
        "fake_quantize mxfp4, `out=`": lambda: fake_quantize(x, "mxfp4", out=out),
        "measure mxfp4": lambda: measure(x, "mxfp4"),
        "measure nvfp4": lambda: measure(x, "nvfp4"),
        "dequantize mxfp4, allocating": lambda: dequantize(mxfp4),
        "quantize int4": lambda: quantize(x, "int4"),
        "quantize uint4": lambda: quantize(x, "uint4"),
        "quantize uint8": lambda: quantize(x, "uint8"),
        "quantize fp8_e4m3": lambda: quantize(x, "fp8_e4m3"),
        "quantize mlx4": lambda: quantize(x, "mlx4"),
        "quantize mlx4, from bfloat16": lambda: quantize(bfloat16, "mlx4"),
        "quantize nf4": lambda: quantize(x, "nf4"),
        "quantize iq4_nl": lambda: quantize(x, "iq4_nl"),
        "quantize mxfp6_e2m3": lambda: quantize(x, "mxfp6_e2m3"),
        "quantize mxfp4, from float16": lambda: quantize(float16, "mxfp4"),
        "quantize mxfp4, from float64": lambda: quantize(float64, "mxfp4"),
        "quantize mxfp4, rows of 4095": lambda: quantize(ragged, "mxfp4"),
        "quantize mxfp4, `axis=0`": lambda: quantize(x, "mxfp4", axis=0),
        "quantize mxfp4:block=8": lambda: quantize(x, "mxfp4:block=8"),
        "quantize mxfp4:rounding=stochastic": lambda: quantize(x, "mxfp4:rounding=stochastic"),
        "quantize mxfp4:scale=search, `importance=`": lambda: quantize(x, "mxfp4:scale=search", importance=importance),
        "quantize nvfp4:scale=search": lambda: quantize(x, "nvfp4:scale=search"),
        "quantize mlx4:scale=search": lambda: quantize(x, "mlx4:scale=search"),
    }
    times = best_times(cases)
    copy = times["`numpy.copyto`"]
    rows = [[name, f"{seconds / x.size * 1e9:.2f}", f"{seconds / copy:.2f}"] for name, seconds in times.items()]
    Table("arrays").finish(["work", "ns a value", "copies"], rows)


def peers():
    tensor = torch.from_numpy(x)
    kind = gguf.GGMLQuantizationType.MXFP4
    torchao_mxfp4 = MXTensor.to_mx(tensor, torch.float4_e2m1fn_x2, 32)
    gguf_mxfp4 = gguf.quantize(x, kind)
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
    table = Table("arrays-peers")
    rows = []
    for name, cases in work.items():
        times = table.measure(name, partial(best_times, cases, rounds=5))
        cells = {peer: f"{t / x.size * 1e9:.1f} ({t / times['fewbits']:.0f}x)" for peer, t in times.items()}
        rows.append([name, f"{times['fewbits'] / x.size * 1e9:.2f}", cells["torchao"], cells.get("gguf-py", "")])
    table.finish(["ns a value", "fewbits", "torchao", "gguf-py"], rows)


def threads():
    def on(count, case):
        fewbits.set_num_threads(count)
        case()

    cases = {
        "quantize mxfp4:scale=search": lambda: quantize(x, "mxfp4:scale=search"),
        "measure mxfp4": lambda: measure(x, "mxfp4"),
        "quantize mxfp4": lambda: quantize(x, "mxfp4"),
    }
    rows = []
    for name, case in cases.items():
        times = best_times({count: partial(on, count, case) for count in (1, 2)}, rounds=100)
        rows.append([name, f"{times[1] / times[2]:.2f}"])
    Table("arrays-threads").finish(["work", "speed on two threads"], rows)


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

    values = x[0, :32]
    with_numpy = best_times(calls_on(values), rounds=300, calls=200)
    with_torch = best_times(calls_on(torch.from_numpy(values)), rounds=300, calls=200)
    rows = [[name, f"{with_numpy[name] * 1e6:.1f}", f"{with_torch[name] * 1e6:.1f}"] for name in with_numpy]
    Table("arrays-small").finish(["microseconds for 32 values", "NumPy", "torch"], rows)


if __name__ == "__main__":
    use_threads(1)
    against_a_copy()
    peers()
    small_calls()
    threads()

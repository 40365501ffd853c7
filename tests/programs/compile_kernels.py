"""Compiles the Triton kernels for a GPU that is not here, and prints what their code holds as JSON.

The public functions run on meta tensors, which raise if anything reads a value on the host.
Usage: python compile_kernels.py sm_90|sm_100|gfx942
"""

import json
import re
import subprocess
import sys
import tempfile
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import MockTensor, create_function_from_signature

import fewbits
from fewbits._kernels.triton import launching, sample
from fewbits._ops import backends
from fewbits._ops.eager.losses import plain_gradients
from fewbits._ops.feedback import PANEL, Panel, round_panel
from fewbits.compat import fbgemm

TARGETS = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def cases():
    """By name. Those that begin with "default" must have wide loads and no spills; "waits", may read on the host."""

    def empty(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, half, rng = empty(64, 4096), empty(64, 4096, dtype=torch.bfloat16), fewbits.random.Generator(1, device="meta")
    for scheme, given in [
        ("mxfp4", x),
        ("mxfp4", half),
        ("nvfp4", half),
        ("mxfp8", x),
        ("int4", half),
        ("fp8_e4m3", half),
    ]:
        yield f"default {scheme} {given.dtype}", lambda s=scheme, v=given: fewbits.dequantize(fewbits.quantize(v, s))
    yield "default fake_quantize", lambda: fewbits.fake_quantize(half, "mxfp4")
    yield "default fbgemm", lambda: fbgemm.mx4_to_fp32(fbgemm.fp32_to_mx4(x))
    yield "default cast", lambda: fewbits.cast(x, torch.float8_e4m3fn)
    yield "default cast 16", lambda: fewbits.cast(x, torch.bfloat16)
    yield "default loss", lambda: fewbits.smooth_l1_loss(x, x)
    yield "default losses", lambda: fewbits.huber_loss(half, half, reduction="none")
    yield "default gradients", lambda: plain_gradients(empty(), x, x, "mean", 1.0, False, [True, True])
    yield "default search", lambda: fewbits.searchsorted(x, x, sorter=empty(64, 4096, dtype=torch.int64))
    yield "default waits measure", lambda: fewbits.measure(half, "mxfp4")
    yield "default waits compare", lambda: fewbits.compare(x, half)
    for law, parameters in {
        "uniform": (),
        "normal": (),
        "exponential": (),
        "gamma": (2.5,),
        "poisson": (4,),
        "negative_binomial": (5, 0.3),
        "generalized_negative_binomial": (5, 0.3),
    }.items():
        yield f"sample {law}", lambda law=law, given=parameters: getattr(rng, law)(*given, size=4096)
    yield "float64 samples", lambda: rng.normal(size=5, dtype=torch.float64)
    yield "sample arrays", lambda: sample("gamma", [x.double(), 1.0], 1, 1, half, "bfloat16")
    yield "search across dtypes", lambda: fewbits.searchsorted(empty(9, dtype=torch.int64), 2.5, out_int32=True)
    yield "waits cast", lambda: fewbits.cast(x.double(), torch.float16, rounding="stochastic", overflow="raise")
    for scheme in (
        "mxfp4:scale=search",
        "mxfp6_e2m3:scale=stochastic,rounding=stochastic",
        "uint8",
        "iq4_nl:rounding=half_away",
        "nf4:block=24",
        "uint4:block=row,scale=search",
        "int8:block=row",
    ):
        yield (
            scheme,
            lambda s=scheme: fewbits.dequantize(fewbits.quantize(empty(3, 9001, dtype=torch.float16), s, seed=1)),
        )
    yield "float64", lambda: fewbits.fake_quantize(x.double(), "nvfp4:scale=search", axis=0)
    for format, block, scale in [("nvfp4", 16, "search"), ("int4", 128, "search"), ("fp8_e4m3", 24, None)]:
        blocks = PANEL // block
        columns, scheme = blocks * block, fewbits.Scheme(format, scale=scale)
        values, feedback, factors = empty(columns, 64), empty(columns, columns), empty(blocks, block, block)
        panel = Panel(values, values, feedback, factors, values, values.byte(), empty(blocks, 64, dtype=torch.int32))
        yield f"panel {format}", lambda p=panel, s=scheme: round_panel(p, s, 1.0, is_first=True)


def compiled(target, kernel, arguments, warps):
    """As `kernel[grid](...)` would specialize and compile it."""
    backend, keywords = make_backend(target), {"num_warps": warps, "enable_fp_fusion": False}
    stand_ins = [MockTensor(each.dtype) if torch.is_tensor(each) else each for each in arguments]
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*stand_ins, **keywords)
    options, signature, constants, attributes = kernel._pack_args(backend, keywords, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=options.__dict__)


def findings(kernel):
    if "ptx" not in kernel.asm:
        return {"name": kernel.name, "spills": int(re.search(r"vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"])[1])}
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(ptx)
        file.flush()
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        tool = triton.knobs.nvidia.ptxas_blackwell if architecture.startswith("sm_10") else triton.knobs.nvidia.ptxas
        command = [tool.path, "-v", f"--gpu-name={architecture}", "--fmad=false", file.name, "-o", f"{file.name}.out"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {
        "name": kernel.name,
        "spills": sum(map(int, re.findall(r"(\d+) bytes spill", log))),
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "wide": sorted(set(re.findall(r"\b(ld|st)\.global\S*\.(?:v4\.b32|v2\.b64)", ptx))),
        "inexact": sorted(set(re.findall(r"\S*(?:div\.full|\.approx|\.ftz)\S*", ptx))),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    launches, results = [], {}
    launching.launch = lambda kernel, _, *rest: launches.append((name, kernel, *rest))
    backends.uses_triton = lambda device: True
    for name, case in cases():
        try:
            case()
        except RuntimeError as error:
            if "waits" not in name or "meta" not in str(error):
                raise
    for name, *launch in launches:
        results.setdefault(name, []).append(findings(compiled(TARGETS[sys.argv[1]], *launch)))
    print(json.dumps(results))

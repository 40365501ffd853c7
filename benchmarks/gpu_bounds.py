"""What can be known of the GPU kernels' speed without a GPU: their instructions, and the host's time for a call."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import torch

import fewbits
from figures import Table
from timing import best_times

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.stub_gpu import StubGpu

#: An H100 SXM: 132 multiprocessors at 1.755 GHz, and a copy that moves 3 TB/s.
CLOCKS_A_SECOND, COPY_BYTES_A_SECOND = 132 * 1.755e9, 3e12
#: A multiprocessor's instructions a clock, counted by thread: in all, and for the units that take fewer.
#: From the table of arithmetic throughput in NVIDIA's CUDA C++ Programming Guide, for compute capability 9.0.
ISSUED = 128
UNITS = {
    "integer": (
        64,
        r"IADD3|LOP3|P?LOP|SHF|LEA|PRMT|F?SEL|[IF]SETP?|V?IMNMX|FMNMX|VIADD|IABS|SGXT|BMSK|MOV|I2FP|F2FP|P2R",
    ),
    "integer multiply": (64, r"IMAD"),
    "float64": (64, r"D(ADD|MUL|FMA|SETP)"),
    "conversion": (16, r"F2F\b|F2I|I2F\b|MUFU|FRND|FLO|POPC"),
    "shuffle": (32, r"SHFL|REDUX|LDS|STS"),
}
#: Each call, and the bits that it writes for a value.
WORK = {
    "mxfp4": (partial(fewbits.quantize, scheme="mxfp4"), 4.25),
    "nvfp4": (partial(fewbits.quantize, scheme="nvfp4"), 4.5),
    "fp8_e4m3": (partial(fewbits.quantize, scheme="fp8_e4m3"), 8),
    "`measure` mxfp4": (partial(fewbits.measure, scheme="mxfp4"), 0),
}


def sass_of(compiled):
    """Its instructions up to the last exit. Those after that are the slow paths of division."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    return re.findall(r"/\*[0-9a-f]{4,}\*/ +(?:@\S+ )?([^;]+);", listing[: listing.rindex("EXIT")] + "EXIT;")


def quantizing_kernel(call, x):
    """The instructions of the call's first quantizing kernel, and the values that each of its threads takes."""
    from fewbits._kernels.triton import launching

    launch, found = launching.launch, []

    def recorded(kernel, programs, arguments, warps):
        if (compiled := launch(kernel, programs, arguments, warps)).name == "fewbits_quantizing":
            found.append((sass_of(compiled), x.numel() / (programs * warps * 32)))

    launching.launch = recorded
    call(x)
    launching.launch = launch
    return found[0]


def bounds():
    rows = []
    for name, (call, bits) in WORK.items():
        for dtype in (torch.bfloat16, torch.float32):
            instructions, values = quantizing_kernel(call, torch.ones(64, 4096, dtype=dtype))
            clocks = Counter({"issue": len(instructions) / ISSUED})
            for unit, (rate, pattern) in UNITS.items():
                clocks[unit] = sum(bool(re.match(pattern, each)) for each in instructions) / rate
            [(limit, slowest)] = clocks.most_common(1)
            share = CLOCKS_A_SECOND / slowest * values * (dtype.itemsize + bits / 8) / COPY_BYTES_A_SECOND
            figures = f"{len(instructions) / values:.1f}", limit, f"{share:.2f}"
            rows.append([f"{name} from {str(dtype).removeprefix('torch.')}", *figures])
    Table("gpu-bounds").finish(["kernel", "instructions a value", "limited by", "bound, as a share of a copy"], rows)


def host_times():
    import triton
    import triton.language as tl

    from fewbits.compat.fbgemm import fp32_to_mx4

    @triton.jit
    def copy(source, out, count):
        index = tl.arange(0, 1024)
        tl.store(out + index, tl.load(source + index, index < count), index < count)

    x, y, rng = torch.ones(16, 256), torch.ones(16, 256), fewbits.random.Generator(0, device="cpu")
    q, out = fewbits.quantize(x, "mxfp4"), torch.empty_like(x)
    cases = {
        **{f"quantize {name}": partial(fewbits.quantize, x, name) for name in ("mxfp4", "fp8_e4m3", "nvfp4")},
        "dequantize mxfp4": partial(fewbits.dequantize, q),
        "fake_quantize mxfp4": partial(fewbits.fake_quantize, x, "mxfp4"),
        "`fp32_to_mx4`": partial(fp32_to_mx4, x),
        "cast": partial(fewbits.cast, x, torch.bfloat16),
        "searchsorted": partial(fewbits.searchsorted, x, y),
        "smooth-L1": partial(fewbits.smooth_l1_loss, x, y),
        "normal": partial(rng.normal, size=4096),
    }
    own = {"Triton's own launch, of three arguments": lambda: copy[(1,)](x, out, 1024)}
    times = best_times(own | cases, rounds=30, calls=100)
    rows = [[name, f"{seconds * 1e6:.1f}"] for name, seconds in times.items()]
    Table("gpu-host").finish(["call", "microseconds on the host"], rows)


if __name__ == "__main__":
    gpu = StubGpu()
    bounds()
    host_times()

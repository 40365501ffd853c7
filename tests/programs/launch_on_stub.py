"""Makes calls through Triton's real launcher, and prints as JSON what reached the driver. See test_launching.py."""

import json
import threading
import time

import torch

import fewbits
from fewbits.compat import fbgemm
from tests.support.stub_gpu import STREAM, StubGpu

gpu = StubGpu()

import triton  # noqa: E402

from fewbits._kernels.triton import launching, recording  # noqa: E402
from fewbits._ops.backends import repeating  # noqa: E402
from fewbits._ops.eager.losses import plain_gradients  # noqa: E402


def launches_of(call, operands):
    """Each launch, with an address given as its buffer's number, its offset, and for a new buffer its size."""
    buffers, seen = [part for each in operands for part in tensors_in(each)], []
    given = len(buffers)

    def described(word):
        for number, buffer in enumerate(buffers):
            if 0 <= (offset := word - buffer.data_ptr()) < buffer.nbytes:
                return [number, offset, buffer.nbytes * (number >= given)]
        return word

    def note(name, programs, threads, stream, parameter):
        seen.append([name, programs, threads, stream == STREAM, [described(parameter(n)) for n in range(ARITY[name])]])

    made[:] = [buffers]
    gpu.on_launch(note)
    results = tensors_in(call(*operands))
    return seen.copy(), [[described(each.data_ptr()), str(each.dtype), list(each.shape)] for each in results]


def tensors_in(value):
    return (
        list(value._taken_apart()[0])
        if isinstance(value, fewbits.Quantized)
        else value
        if isinstance(value, list)
        else [value]
    )


def noting(make):
    def allocate(*arguments, **keywords):
        made[0].append(tensor := make(*arguments, **keywords))
        return tensor

    return allocate


def compile_noted(kernel, *arguments):
    compiling.append(kernel)
    compilations.append(len(compiling))
    time.sleep(0.01)
    try:
        return compile_plainly(kernel, *arguments)
    finally:
        compiling.pop()


def launch_noted(kernel, programs, arguments, warps):
    ARITY[kernel.fn.__name__] = len(arguments)
    return launch_plainly(kernel, programs, arguments, warps)


ARITY, made, compiling, compilations = {}, [[]], [], []
compile_plainly, triton.JITFunction._do_compile = triton.JITFunction._do_compile, compile_noted
launch_plainly, launching.launch = launching.launch, launch_noted
torch.empty, torch.empty_strided, torch.zeros = map(noting, (torch.empty, torch.empty_strided, torch.zeros))


def x():
    return torch.ones(48, 256)


CALLS = {
    "nvfp4": (lambda x: fewbits.quantize(x, "nvfp4"), x),
    "dequantize": (fewbits.dequantize, lambda: fewbits.quantize(x(), "nvfp4")),
    "fake_quantize": (lambda x: fewbits.fake_quantize(x, "mxfp4"), x),
    "fbgemm": (fbgemm.fp32_to_mx4, x),
    "cast": (lambda x: fewbits.cast(x, torch.bfloat16), x),
    "search": (fewbits.searchsorted, x, x),
    "loss": (fewbits.smooth_l1_loss, x, x),
    "gradients": (lambda *a: plain_gradients(*a, "mean", 1.0, False, [True, True]), lambda: torch.ones(()), x, x),
}
NEVER_REPEATED = {
    "a copy": lambda: fewbits.fake_quantize(x(), "mxfp4", axis=0),
    "a filled tensor": lambda: fewbits.dequantize(
        fewbits.Quantized(*CALLS["dequantize"][1]()._parts, shape=(48, 256), scheme="nvfp4", tensor_scale=2.0)
    ),
}
found = {"routes": {}, "repeated": {}}
for name, (call, *makers) in CALLS.items():
    routes = found["routes"][name] = []
    for route in ("triton", "direct", "repeated"):
        operands = [make() for make in makers]
        if route != "repeated":
            repeating._recordings.clear()
        routes.append(launches_of(call, operands))
        if route == "direct":
            found["repeated"][name] = list(repeating._recordings.values())[-1] is not None
gpu.on_launch(lambda *_: None)
for name, call in NEVER_REPEATED.items():
    repeating._recordings.clear()
    with torch.inference_mode():
        call()
    found["repeated"][name] = list(repeating._recordings.values())[-1] is not None
assert recording.recorder.get() is None

compilations.clear()
fewbits.fake_quantize(torch.ones(48 * 256 + 1)[1:].view(48, 256), "mxfp4")
found["compilations for a misaligned tensor"] = len(compilations)

compilations.clear()
rng = fewbits.random.Generator(2**64 - 1, device="cpu")
for size in (4096, 7, 4096, 1, 16):
    rng.uniform(size=size)
found["compilations for draws"] = len(compilations)

compilations.clear()
threads = [threading.Thread(target=fewbits.cast, args=(x(), to)) for to in ("float16", "float16", "float32")]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
found["threads compiling"] = compilations
print(json.dumps(found))

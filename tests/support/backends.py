"""Each backend behind the same functions on NumPy arrays, for the conformance suite."""

import ctypes
import subprocess
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import ml_dtypes
import numpy as np
import pytest
import torch

import fewbits
from fewbits._kernels import metal
from fewbits._ops.backends import CPU
from fewbits._ops.backends.metal import MetalBackend

GPU = "cuda" if torch.cuda.is_available() else None
_GUARD, _GUARD_BYTES = 0xA5, 1 << 16


class Backend:
    """`backend.quantize(x, ...)` and so on. With a device, arrays go there as tensors, and results come back."""

    def __init__(self, device=None):
        self.device = device

    def __getattr__(self, name):
        return partial(self.call, getattr(fewbits, name))

    def call(self, function, *arguments, **keywords):
        if self.device is None:
            return function(*arguments, **keywords)
        return as_numpy(
            function(*map(self.put, arguments), **{key: self.put(value) for key, value in keywords.items()})
        )

    def draw(self, law, *parameters, seed, offset, **keywords):
        return self.call(
            getattr(fewbits.random.Generator(seed, offset=offset, device=self.device), law), *parameters, **keywords
        )

    def put(self, value):
        if isinstance(value, fewbits.Quantized):
            return rebuilt(value, self.put)
        if not isinstance(value, np.ndarray):
            return value
        words = torch.from_numpy(value.copy().view(f"i{value.itemsize}")).to(self.device or "cpu")
        return words.view(getattr(torch, value.dtype.name))


def as_numpy(value):
    if isinstance(value, fewbits.Quantized):
        return rebuilt(value, as_numpy)
    if not torch.is_tensor(value):
        return value
    name = str(value.dtype).removeprefix("torch.")
    return (
        value.detach()
        .cpu()
        .view(getattr(torch, f"int{8 * value.itemsize}"))
        .numpy()
        .view(getattr(ml_dtypes, name, name))
    )


def rebuilt(q, convert):
    described = {"shape": q.shape, "scheme": q.scheme, "axis": q.axis, "dtype": q.dtype, "tensor_scale": q.tensor_scale}
    return fewbits.Quantized(convert(q.codes), convert(q.scales), zero_points=convert(q.zero_points), **described)


def route_tensors_to(backend, patch):
    """Has every call on tensors use `backend`, whose device may be the CPU."""
    patch.setenv("FEWBITS_BACKEND", "triton")
    for module in ("fewbits._ops.backends", "fewbits.random"):
        patch.setattr(f"{module}.backend_on", lambda device: CPU if device is None else backend)
    patch.setattr("fewbits._ops.backends.uses_triton", lambda device: False)


def with_backend(name, patch):
    """Yields a `Backend`, and afterwards checks that its kernels were the ones that ran."""
    if name == "cpu":
        yield Backend()
        return
    launches = []
    if name == "triton":
        if not find_spec("triton"):
            pytest.skip("Triton is not installed")
        from fewbits._kernels.triton import launching

        patch.setenv("FEWBITS_BACKEND", "triton")
        patch.setattr(launching, "_compiled", {})
        patch.setattr("fewbits._ops.backends.repeating._recordings", {})
        patch.setattr(launching, "launch", partial(_guarded, launching.launch, launches))
        yield Backend(GPU or "cpu")
    elif torch.backends.mps.is_available():
        yield Backend("mps")
        return
    else:
        patch.setattr(metal, "_library", lambda: MetalAsCpp(launches))
        # A kernel that failed its own check would be replaced by the CPU's, and pass.
        patch.setattr(metal, "_is_right", lambda device: True)
        route_tensors_to(MetalBackend(torch.device("cpu")), patch)
        yield Backend("cpu")
    assert launches


def _guarded(launch, launches, kernel, programs, arguments, warps):
    """Runs a kernel on copies of its tensors' memory that lie between guard values."""
    rooms = {}

    def moved(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in rooms:
            memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            rooms[storage.data_ptr()] = (
                memory,
                torch.nn.functional.pad(memory, (_GUARD_BYTES, _GUARD_BYTES), value=_GUARD),
            )
        offset = tensor.storage_offset() + _GUARD_BYTES // tensor.itemsize
        return tensor.new_empty(0).set_(
            rooms[storage.data_ptr()][1].untyped_storage(), offset, tensor.shape, tensor.stride()
        )

    launch(kernel, programs, [moved(each) if torch.is_tensor(each) else each for each in arguments], warps)
    launches.append(kernel)
    for memory, room in rooms.values():
        assert (room[:_GUARD_BYTES] == _GUARD).all() and (room[-_GUARD_BYTES:] == _GUARD).all()
        memory.data.copy_(room[_GUARD_BYTES:-_GUARD_BYTES])


class MetalAsCpp:
    """What `torch.mps.compile_shader` returns, running a thread at a time on the CPU."""

    def __init__(self, launches):
        self.launches = launches

    def __getattr__(self, name):
        def run(out, *arguments, threads):
            self.launches.append(name)
            room = torch.full((out.numel() + 64,), -7, dtype=out.dtype)
            bound = [
                ctypes.c_void_p(a.data_ptr()) if torch.is_tensor(a) else ctypes.byref(ctypes.c_long(a))
                for a in (room[32:], *arguments)
            ]
            # A last group of threads may run past the end.
            for thread in range(threads + 3):
                getattr(_compiled_metal(), name)(*bound, ctypes.c_uint(thread))
            assert (room[:32] == -7).all() and (room[-32:] == -7).all()
            out.copy_(room[32:-32].view(out.shape))

        return run


@cache
def _compiled_metal():
    flags = "-x", "c++", "-std=c++14", "-O1", "-shared", "-fPIC", "-Wall", "-Wno-attributes", "-Werror"
    with TemporaryDirectory() as folder:
        source, library = Path(metal.__file__).with_name("binary_search.metal"), f"{folder}/binary_search.so"
        subprocess.run(["c++", *flags, "-I", Path(__file__).with_name("metal"), source, "-o", library], check=True)
        return ctypes.CDLL(library)

"""Choosing a backend, what is particular to tensors on a device, and the kernels' compiled code."""

import json
import pickle
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import fewbits
from fewbits._cli import run
from fewbits._kernels import metal
from fewbits._ops import backends
from fewbits._ops.backends.copying import CopyingBackend
from fewbits.compat import fbgemm
from fewbits.random import Generator
from tests.support import ROOT, TINY_LLAMA, gaussian, output_of, run_python
from tests.support.backends import GPU, MetalAsCpp, route_tensors_to

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
needs_interpreter = pytest.mark.skipif(
    bool(GPU) or not find_spec("triton"), reason="Triton's interpreter is not in use"
)
X = torch.from_numpy(gaussian(6, 64))


@pytest.mark.gpu_compile
@needs_triton
@pytest.mark.parametrize("target", ["sm_90", "sm_100", "gfx942"])
def test_kernels_compile_and_common_calls_never_wait(tmp_path, target):
    done = run_python(
        ROOT / "tests" / "programs" / "compile_kernels.py",
        target,
        TRITON_INTERPRET=0,
        TMPDIR=tmp_path,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(done.stdout)
    sources = "".join(path.read_text() for path in ROOT.glob("src/fewbits/_kernels/triton/*.py"))
    assert len({kernel["name"] for kernels in results.values() for kernel in kernels}) == sources.count("@Kernel")
    for name, kernels in results.items():
        if name.startswith(("default", "sample", "panel")):
            assert [kernel["spills"] for kernel in kernels] == [0] * len(kernels), name
        if target.startswith("sm"):
            assert not any(kernel["inexact"] for kernel in kernels), name
            if name.startswith("default") and name != "default search":
                assert any("ld" in kernel["wide"] for kernel in kernels), name


def test_results_go_to_out_whatever_its_strides(triton):
    x, expected = X.to(triton.device), torch.from_numpy(fewbits.fake_quantize(X.numpy(), "nvfp4")).to(triton.device)
    q = fewbits.quantize(x * 3, "nvfp4")
    codes = q.codes
    assert fewbits.quantize(x, "nvfp4", out=q) is q and q.codes is codes
    assert torch.equal(
        fewbits.dequantize(pickle.loads(pickle.dumps(q)), out=torch.empty_like(x.T.contiguous()).T), expected
    )
    assert torch.equal(fewbits.fake_quantize(copy := x.clone(), "nvfp4", out=copy), expected)
    room = torch.zeros(20, device=triton.device)
    Generator(4, device=triton.device).uniform(out=room[::2])
    assert room.tolist() == np.stack([Generator(4).uniform(size=10), np.zeros(10)], 1).ravel().tolist()
    with pytest.raises(ValueError, match="out has shape"):
        fewbits.fake_quantize(x, "nvfp4", out=room)


def test_gradients_flow(triton):
    x = X.to(triton.device).clone().requires_grad_()
    (
        fewbits.fake_quantize(x, "mxfp4")
        + fewbits.cast(x, torch.float16)
        + Generator(1, device=triton.device).normal(x)
    ).sum().backward()
    assert (x.grad == 3).all()
    assert torch.autograd.gradgradcheck(
        fewbits.smooth_l1_loss, (x.detach()[0, :3].double().requires_grad_(), x[1, :3].double())
    )


def test_inside_torch_compile(triton):
    def work(x):
        return fewbits.smooth_l1_loss(
            fewbits.dequantize(fewbits.quantize(x, "nvfp4")), fewbits.fake_quantize(x, "mxfp4")
        )

    x = X.to(triton.device)
    assert torch.compile(work, fullgraph=True, backend="aot_eager")(x) == work(x)


def test_parameters_on_a_device_are_checked(triton):
    rng = Generator(1, device=triton.device)
    for law, given, cause in (
        ("poisson", (X.to(triton.device),), "lam must be"),
        ("uniform", (0, X.numpy()), "not be above"),
    ):
        with pytest.raises(ValueError, match=cause):
            getattr(rng, law)(*given)
    assert rng.offset == 0 and rng.uniform().item() == Generator(1).uniform()


def test_commands_take_a_device(triton, tmp_path):
    flags = ["--include", "*.0.mlp.down*", "-f", "nvfp4"]
    for name, device in (("ours", ["--device", triton.device]), ("cpu", [])):
        assert run(["analyze", str(TINY_LLAMA), *flags, "-f", "uint8", *device, "-o", f"{tmp_path / name}.json"]) == 0
        assert run(["quantize", str(TINY_LLAMA), *flags, *device, "--target", "gguf", "-o", str(tmp_path / name)]) == 0
    ours, expected = (fewbits.Report.load(tmp_path / f"{name}.json").rows for name in ("ours", "cpu"))
    assert [row["sqnr"] for row in ours] == pytest.approx([row["sqnr"] for row in expected], abs=1e-9)
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "cpu").read_bytes()


def test_doctor_checks_a_device_and_can_fail(triton, capsys, monkeypatch):
    assert run(["doctor"]) == 0 and "ok: it agrees with the CPU" in capsys.readouterr().out
    monkeypatch.setattr("fewbits._cli.devices._SCHEMES", ())
    monkeypatch.setattr("fewbits._kernels.triton.searchsorted", lambda *arguments: arguments[-1].zero_())
    assert run(["doctor"]) == 1 and "FAILED: searchsorted" in capsys.readouterr().out


def test_operands_on_different_devices():
    other = X.to(GPU or "meta")
    for first, second in ((X, other), (other, X)):
        for function in (fewbits.compare, fewbits.smooth_l1_loss, fewbits.searchsorted, Generator().normal):
            with pytest.raises(ValueError, match=rf"{other.device}.*\.to\(\)"):
                function(first, second)


def test_the_variable_is_read_on_each_call(monkeypatch):
    monkeypatch.setenv("FEWBITS_BACKEND", "cuda")
    for call in (
        lambda: fewbits.quantize(X, "mxfp4"),
        lambda: fewbits.huber_loss(X, X),
        lambda: Generator(device="cpu"),
    ):
        with pytest.raises(ValueError, match="unknown FEWBITS_BACKEND 'cuda'; valid ones: cpu, triton"):
            call()
    monkeypatch.setenv("FEWBITS_BACKEND", " CPU ")
    assert fewbits.compare(X, X).exact


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "cause"),
    [("triton=None", "pip install triton"), pytest.param("", "set TRITON_INTERPRET=1", marks=needs_triton)],
)
def test_triton_that_cannot_run(hidden, cause):
    program = f"import sys, torch, fewbits; sys.modules.update({hidden}); fewbits.quantize(torch.ones(4), 'mxfp4')"
    assert cause in run_python("-c", program, FEWBITS_BACKEND="triton", TRITON_INTERPRET=0).stderr.splitlines()[-1]


def test_a_device_that_is_not_here(capsys):
    assert run(["analyze", str(TINY_LLAMA), "--device", "cuda:77"]) == 2
    assert "'cuda:77' is not a torch device that works here" in capsys.readouterr().err


def test_the_cpu_never_imports_triton():
    program = "import sys, torch, fewbits; fewbits.quantize(torch.ones(4), 'mxfp4'); print('triton' in sys.modules)"
    assert output_of(program) == "False"


def test_a_device_without_kernels_goes_through_the_cpu(monkeypatch):
    assert type(backends.backend_on(torch.device("xpu"))) is CopyingBackend
    expected, x = fewbits.fake_quantize(X, "nvfp4"), X.clone().requires_grad_()
    route_tensors_to(CopyingBackend(torch.device("meta")), monkeypatch)
    assert fewbits.fake_quantize(x, "mxfp4").grad_fn and fewbits.cast(X, "float16").is_meta
    assert fewbits.quantize(X, "nvfp4").tensor_scale.is_meta and fewbits.huber_loss(X, X).is_meta
    route_tensors_to(CopyingBackend(torch.device("cpu")), monkeypatch)
    q = fewbits.quantize(X * 3, "nvfp4")
    assert fewbits.quantize(X, "nvfp4", out=q) is q
    assert torch.equal(fewbits.dequantize(q, out=torch.empty_like(X)), expected)


def test_samples_with_a_gradient_stay_on_a_device_without_kernels(monkeypatch):
    # The second draw, which repeats the first for the gradient, is on the CPU.
    chosen = iter([CopyingBackend(torch.device("meta")), backends.CPU])
    monkeypatch.setattr("fewbits.random.backend_on", lambda device: next(chosen))
    samples = Generator(1).normal(X.clone().requires_grad_())
    assert samples.is_meta and samples.grad_fn


def gradient_of(function, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


CALLS = {
    "zero points": lambda: fewbits.dequantize(fewbits.quantize(X.bfloat16(), "uint4", axis=0)),
    "importance": lambda: fewbits.fake_quantize(X, "nvfp4:scale=search", axis=0, importance=X[:, 0].abs()),
    "given tensor scale": lambda: fewbits.dequantize(fewbits.quantize(X, "nvfp4", tensor_scale=0.01)),
    "in place": lambda: fewbits.fake_quantize(x := X.clone(), "mxfp4", axis=0, out=x),
    "overlapping out": lambda: fewbits.fake_quantize((x := X.clone())[:-1], "mxfp4", out=x[1:]),
    "0-d": lambda: fewbits.dequantize(fewbits.quantize(X[0, 0], "int8")),
    "empty": lambda: fewbits.quantize(X[:0], "fp8_e4m3:block=tensor").scales,
    "interleaved": lambda: fbgemm.mx4_to_fp32(fbgemm.fp32_to_mx4(X)),
    "measure": lambda: torch.tensor(fewbits.measure(X, "mxfp4").max_error),
    "compare with NumPy": lambda: torch.tensor(fewbits.compare(X.numpy(), X.bfloat16()).max_error),
    "cast": lambda: fewbits.cast(X.T, "float8_e4m3fn", rounding="stochastic", seed=1).float(),
    "cast to float32": lambda: fewbits.cast(X.double() / 3, "float32"),
    "sorter": lambda: fewbits.searchsorted(X, X.half(), sorter=X.argsort(), out=torch.empty(64, 6).long().T),
    "a number in float8": lambda: fewbits.searchsorted(X[0].sort().values.to(torch.float8_e4m3fn), 0.3),
    "no keys": lambda: fewbits.searchsorted(X[0], X[0, :0]),
    "no boundaries": lambda: fewbits.searchsorted(X[0, :0], 1),
    "mean loss": lambda: fewbits.huber_loss(X.bfloat16(), X.flip(0).bfloat16()),
    "losses": lambda: fewbits.smooth_l1_loss(X, X.flip(0), reduction="none"),
    "loss gradient": lambda: gradient_of(lambda x: fewbits.huber_loss(x, X.flip(0), reduction="sum"), X),
    "samples": lambda: Generator(1).poisson(X.abs(), out=torch.empty(64, 6).long().T),
    "sample gradient": lambda: gradient_of(Generator(1).exponential, X.abs()),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("route", ["copying", pytest.param("triton", marks=needs_interpreter)])
def test_every_backend_gives_the_cpus_results(monkeypatch, route, name):
    expected = CALLS[name]()
    if route == "triton":
        monkeypatch.setenv("FEWBITS_BACKEND", "triton")
    else:
        route_tensors_to(CopyingBackend(torch.device("cpu")), monkeypatch)
    torch.testing.assert_close(CALLS[name](), expected, rtol=0, atol=0)


@pytest.mark.parametrize("fault", [None, "wrong results", "no compiler"])
def test_metal_checks_itself_once(monkeypatch, recwarn, fault):
    def library():
        if fault == "no compiler":
            raise SyntaxError(fault)
        return MetalAsCpp(launches)

    class Mps(str):
        type = "mps"

    launches, search = [], metal.searchsorted
    monkeypatch.setattr(metal, "_library", library)
    monkeypatch.setattr(metal, "_is_right", cache(metal._is_right.__wrapped__))
    route_tensors_to(backends.backend_on(Mps("cpu")), monkeypatch)
    if fault == "wrong results":
        monkeypatch.setattr(
            metal, "searchsorted", lambda a, b, sorter, right, out: search(a, b, sorter, not right, out)
        )
    boundaries = X.sort().values
    for _ in range(2):
        launches.clear()
        assert torch.equal(fewbits.searchsorted(boundaries, X), torch.searchsorted(boundaries, X))
    assert len(launches) == (0 if fault else 1)
    assert [fault in str(warning.message) for warning in recwarn] == [True] * bool(fault)

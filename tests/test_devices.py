"""Choosing a backend, what is particular to tensors on a device, and the kernels' compiled code."""

import json
import pickle
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
import torch

import fewbits
from backends import GPU, MetalAsCpp
from fewbits._cli import run
from fewbits._kernels import metal
from fewbits._ops import backends
from fewbits._ops.device import through_cpu
from fewbits.random import Generator
from support import ROOT, TINY_LLAMA, gaussian, output_of, run_python

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
X = torch.from_numpy(gaussian(6, 64))


@needs_triton
@pytest.mark.parametrize("target", ["sm_90", "sm_100", "gfx942"])
def test_kernels_compile_and_common_calls_never_wait(tmp_path, target):
    done = run_python(
        ROOT / "tests" / "compile_kernels.py", target, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path, TMPDIR=tmp_path
    )
    assert done.returncode == 0, done.stderr[-3000:]
    results = json.loads(done.stdout)
    sources = "".join(path.read_text() for path in ROOT.glob("src/fewbits/_kernels/triton/*.py"))
    assert len({kernel["name"] for kernels in results.values() for kernel in kernels}) == sources.count("@Kernel")
    for name, kernels in results.items():
        if name.startswith(("default", "sample")):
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


def test_a_device_without_kernels_goes_through_the_cpu():
    def there(function, *arguments, **keywords):
        return through_cpu(
            torch.device("meta" if keywords.get("out") is None else "cpu"), function, arguments, keywords
        )

    assert (
        there(fewbits.fake_quantize, X.clone().requires_grad_(), "mxfp4").grad_fn
        and there(fewbits.cast, X, "float16").is_meta
    )
    assert there(fewbits.quantize, X, "nvfp4").tensor_scale.is_meta
    q = fewbits.quantize(X * 3, "nvfp4")
    assert there(fewbits.quantize, X, "nvfp4", out=q) is q
    assert torch.equal(there(fewbits.dequantize, q, out=torch.empty_like(X)), fewbits.fake_quantize(X, "nvfp4"))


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
    monkeypatch.setattr(backends, "common_device", lambda _: Mps("cpu"))
    if fault == "wrong results":
        monkeypatch.setattr(
            metal, "searchsorted", lambda a, b, sorter, right, out: search(a, b, sorter, not right, out)
        )
    boundaries, options = X.sort().values, {"right": False, "sorter": None, "out_int32": False, "out": None}
    for _ in range(2):
        launches.clear()
        assert torch.equal(
            backends.elsewhere(fewbits.searchsorted)(boundaries, X, **options), torch.searchsorted(boundaries, X)
        )
    assert len(launches) == (0 if fault else 1)
    assert [fault in str(warning.message) for warning in recwarn] == [True] * bool(fault)

"""Inside `torch.compile(fullgraph=True)` and autocast."""

import pytest
import torch
from torch.nn.utils.parametrize import register_parametrization

import fewbits
from tests.support import ROOT, output_of, run_python

SCHEME = fewbits.Scheme("mxfp4:scale=search")


def everything(x, y, edges):
    q = fewbits.quantize(x, "nvfp4", axis=0)
    rounded = fewbits.fake_quantize(x * 2, SCHEME, importance=y[0] ** 2)
    noisy = fewbits.fake_quantize(x, "int4:rounding=stochastic", seed=2**64 - 1)
    loss = fewbits.smooth_l1_loss(rounded, y, beta=0.5) + fewbits.huber_loss(noisy, y[0], reduction="none").mean()
    places = fewbits.searchsorted(-edges, x, side="right", sorter=edges.argsort(descending=True))
    return (
        loss,
        fewbits.dequantize(q, dtype=torch.bfloat16),
        q.codes,
        places,
        fewbits.bucketize(0.7, edges, out_int32=True),
    )


@pytest.mark.slow_cases("inductor-*")
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiled_equals_eager(backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend=backend, dynamic=dynamic)
    for rows in (20, 37) if dynamic else (20,):
        x, y = (torch.randn(rows, 40, requires_grad=True) for _ in range(2))
        results = [function(x, y, torch.linspace(-2, 2, 9)) for function in (compiled, everything)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(result[0], (x, y)) for result in results))


@pytest.mark.parametrize("scheme", ["nvfp4", "int8", "uint4", "uint8", "fp8_e4m3"])
def test_a_quantized_crosses_the_boundary_both_ways(scheme):
    torch.compiler.reset()
    x, options = torch.randn(4, 64), {"fullgraph": True, "backend": "aot_eager"}
    made = torch.compile(lambda x: fewbits.quantize(x, scheme), **options)(x)
    decoded = torch.compile(lambda q: fewbits.dequantize(q), **options)(eager := fewbits.quantize(x, scheme))
    assert (made.scheme, made.nbytes, made.tensor_scale) == (eager.scheme, eager.nbytes, eager.tensor_scale)
    assert torch.equal(fewbits.dequantize(made), decoded) and torch.equal(decoded, fewbits.fake_quantize(x, scheme))


def test_two_stochastic_calls_are_not_merged():
    def twice(x):
        return [fewbits.fake_quantize(x, "mxfp4:rounding=stochastic") for _ in range(2)]

    assert not torch.equal(*torch.compile(twice, fullgraph=True, backend="aot_eager")(torch.full((256,), 2.5)))


@pytest.mark.slow
def test_the_very_first_use_may_be_inside_a_compiled_function():
    program = """
import torch, fewbits
f = torch.compile(lambda x: fewbits.smooth_l1_loss(fewbits.fake_quantize(x, "mx4"), x), fullgraph=True, backend="eager")
print(f(torch.tensor([5.0])).item())
"""
    assert output_of(program) == "0.5"


@pytest.mark.parametrize("compiled", [False, True])
def test_quantization_aware_training_under_autocast(compiled):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(32, 8), torch.randn(64, 32)
    register_parametrization(layer, "weight", fewbits.nn.FakeQuantize("mxfp4"))
    model, criterion = torch.nn.Sequential(fewbits.nn.FakeQuantize("mxfp8"), layer), fewbits.nn.SmoothL1Loss()

    def forward(x):
        with torch.autocast("cpu", torch.bfloat16):
            return criterion(model(x), x[:, :8].bfloat16())

    forward = torch.compile(forward, fullgraph=True, backend="aot_eager") if compiled else forward
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(80):
        optimizer.zero_grad()
        losses.append(forward(x))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1].dtype == torch.float32 and losses[-1] < losses[0] / 10
    assert torch.equal(layer.weight, fewbits.fake_quantize(layer.weight, "mxfp4"))


@pytest.mark.slow
def test_the_example_sends_mx4_between_processes():
    done = run_python(ROOT / "examples" / "send_mx4.py")
    assert done.returncode == 0, done.stderr
    assert "139,264 bytes instead of 1,048,576" in done.stdout and "SQNR 19.0" in done.stdout

"""GPTQ's inner loop gives the same result on every backend, and on any number of threads."""

import numpy as np
import pytest
import torch

import fewbits
from fewbits._formats import as_scheme
from fewbits._kernels.cpu import processor
from fewbits._ops.backends import CPU
from fewbits._ops.backends.copying import CopyingBackend
from fewbits._ops.feedback import LANES, Panel, round_panel
from tests.support.backends import GPU, route_tensors_to

SEARCH = as_scheme("nvfp4:scale=search")


def panel_for(scheme, block, blocks, rows=LANES, tensor_scale=1.0):
    """Random feedback and factors, and the scales of plain rounding. The first row is zero, and the second is tiny."""
    columns, generator = block * blocks, torch.Generator().manual_seed(0)
    weights, feedback, factors = (
        torch.randn(shape, generator=generator)
        for shape in [(columns, rows), (columns, columns), (blocks, block, block)]
    )
    weights[:, :2] *= torch.tensor([0, 1e-7])
    factors = factors.triu(1) / block**0.5 / 2 + (1 + factors.diagonal(dim1=1, dim2=2).abs()).diag_embed()
    plain = fewbits.quantize(
        weights.T.numpy(), scheme, tensor_scale=tensor_scale if scheme.format.has_tensor_scale else None
    ).scales
    scales = torch.from_numpy(plain.view(f"u{plain.itemsize}").astype(np.int32)).T.expand(blocks, rows).contiguous()
    codes = torch.zeros(columns, rows, dtype=torch.uint8)
    return Panel(weights, weights.clone(), feedback / 20, factors, torch.zeros_like(weights), codes, scales)


def copy_of(panel, device="cpu"):
    return Panel(*(part.to(device, copy=True) for part in panel))


def assert_same(actual, expected):
    for name, first, second in zip(Panel._fields, actual, expected, strict=True):
        assert torch.equal(first.cpu(), second), name


def loss_of(panel):
    """Summed over the blocks, each with its own Hessian."""
    factors = panel.factors.cpu().double()
    cholesky = (factors.triu(1) + torch.eye(factors.shape[-1])) * factors.diagonal(dim1=1, dim2=2)[:, None]
    return (cholesky.mT @ panel.errors.cpu().double().unflatten(0, factors.shape[:2])).square().sum().item()


@pytest.fixture
def fused(triton, monkeypatch):
    """Triton's interpreter rounds a multiply-add twice. This has it round once, as GPUs and most CPUs do."""
    if processor().is_x86 and "+fma" not in processor().features.split(","):
        pytest.skip("this processor does not fuse multiply-adds")
    if not GPU:
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

        def fma(_, x, y, z):
            return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)

        monkeypatch.setattr(InterpreterBuilder, "create_fma", fma)
    return triton


def check_both_sweeps(device, spec, block, blocks, rows=LANES):
    scheme = as_scheme(spec)
    tensor_scale = 0.003 if scheme.format.has_tensor_scale else 1.0
    expected = panel_for(scheme, block, blocks, rows, tensor_scale)
    actual = copy_of(expected, device)
    for is_first in (True, False):
        before = expected.codes.clone()
        CPU.round_panel(expected, scheme, tensor_scale, is_first)
        round_panel(actual, scheme, tensor_scale, is_first=is_first)
        assert_same(actual, expected)
        assert not torch.equal(before, expected.codes)
        # Some rows get new targets, so that the next sweep both changes blocks and keeps them.
        expected.targets[:, ::2] *= 1.1
        actual.targets.copy_(expected.targets)


@pytest.mark.each_value
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8", "fp8_e4m3", "int4", "uint4", "int8", "iq4_nl"])
@pytest.mark.parametrize("option", ["", ",scale=search"])
def test_triton_equals_the_cpu(fused, format, option):
    check_both_sweeps(fused.device, f"{format}:block=4{option}", 4, 2)


@pytest.mark.slow_cases("int4:block=128*")
@pytest.mark.parametrize(
    ("spec", "block", "blocks", "rows"),
    [("int4:block=128,scale=search", 128, 1, 16), ("int8:block=row", 3, 3, 32), ("int8:block=row", 1, 5, 16)],
)
def test_triton_takes_any_shape(fused, spec, block, blocks, rows):
    check_both_sweeps(fused.device, spec, block, blocks, rows)


def test_the_tiles_of_a_gpu_give_the_same(fused, monkeypatch):
    monkeypatch.setattr("fewbits._kernels.triton.feedback._ROWS_PER_PROGRAM", 1)
    check_both_sweeps(fused.device, "int4:block=2,scale=search", 2, 2)


def test_the_loss_hardly_depends_on_fusing(triton):
    expected = panel_for(SEARCH, 16, 2)
    actual = copy_of(expected, triton.device)
    CPU.round_panel(expected, SEARCH, 1.0, True)
    round_panel(actual, SEARCH, 1.0, is_first=True)
    assert loss_of(actual) == pytest.approx(loss_of(expected), rel=1e-4)


@pytest.mark.parametrize("rows", [16, 48, 400])
def test_results_do_not_depend_on_threads(rows):
    panels = [panel_for(SEARCH, 16, 2, rows) for _ in range(3)]
    for threads, panel in enumerate(panels, 1):
        fewbits.set_num_threads(threads)
        round_panel(panel, SEARCH, 1.0, is_first=True)
        assert_same(panel, panels[0])
        assert panel.errors[:, 1:].all()


def test_other_devices_go_through_the_cpu(monkeypatch):
    expected, actual = panel_for(SEARCH, 16, 2), panel_for(SEARCH, 16, 2)
    round_panel(expected, SEARCH, 1.0, is_first=True)
    route_tensors_to(CopyingBackend(torch.device("cpu")), monkeypatch)
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
    round_panel(actual, SEARCH, 1.0, is_first=True)
    assert_same(actual, expected)


def test_a_wrong_panel_is_refused():
    panel = panel_for(SEARCH, 16, 2)
    for wrong, message in [
        (panel._replace(feedback=panel.feedback.T), "feedback must be contiguous"),
        (panel._replace(scales=panel.scales.long()), "not torch.int64"),
        (panel._replace(errors=panel.errors[:16]), r"shape \(16, 16\)"),
        (panel._replace(codes=panel.codes.to("meta")), "on meta"),
        (panel_for(SEARCH, 16, 2, rows=8), "and 8 rows"),
        (panel_for(SEARCH, 16, 9), "not 144 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            round_panel(wrong, SEARCH, 1.0, is_first=True)

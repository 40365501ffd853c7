"""The solver on matrices that are wide enough to be cut up, against plain float64."""

import pytest
import torch

import fewbits
from fewbits._calibration.gptq import GptqOptions, round_weight
from fewbits._calibration.hessian import Blocking, HessianCholesky, HessianSum
from fewbits._calibration.triangular import backward_cholesky
from fewbits._engines.transformers import sensitivity
from tests.support import gaussian

WIDTH = 1184


def normal(*shape, seed=0):
    return torch.from_numpy(gaussian(*shape, seed=seed))


@pytest.fixture(scope="module")
def inputs():
    """As a model's: a few strong directions, a mean, and channels that are a hundred times the others."""
    rows = normal(900, WIDTH) + normal(900, 20, seed=1) @ normal(20, WIDTH, seed=2) + 3
    rows[:, ::300] *= 100
    return rows


@pytest.fixture(scope="module")
def hessian(inputs):
    total = HessianSum(WIDTH)
    for batch in inputs.split(500):
        total.add(batch)
    return total.normalized()[0] + 0.01 * torch.eye(WIDTH)


def test_the_hessian_is_the_inputs_second_moments(inputs, hessian):
    exact = inputs.double().T @ inputs.double()
    exact = exact / exact.diagonal().mean() + 0.01 * torch.eye(WIDTH)
    sizes = exact.diagonal().sqrt()
    assert torch.equal(hessian, hessian.T) and ((hessian - exact) / sizes / sizes[:, None]).abs().max() < 1e-4


def test_the_factor_is_lapacks_of_the_matrix_read_backwards(hessian):
    exact = torch.linalg.cholesky(hessian.double().flip(0, 1)).flip(0, 1).T
    found = backward_cholesky(hessian, out=torch.full_like(hessian, torch.nan))
    assert (found - exact).norm() < 1e-4 * exact.norm()


def test_a_solution_is_right_in_the_hessians_own_norm(hessian):
    exact = normal(WIDTH, 100)
    error = HessianCholesky(hessian.clone(), Blocking(32)).solve(hessian @ exact) - exact
    assert torch.trace(error.T @ hessian @ error) < 1e-4 * torch.trace(exact.T @ hessian @ exact)


def rounded_error(weight, hessian, refinements):
    options = GptqOptions(fewbits.Scheme("int4:block=32"), None, refinements)
    rounded = round_weight(weight, HessianCholesky(hessian.clone(), Blocking(32)), options)
    return weight - torch.from_numpy(fewbits.dequantize(rounded))


def test_each_sweep_lowers_every_rows_loss(hessian):
    """A block changes only if that lowers its loss, which holds for the whole row only if all feedback is current."""
    weight = normal(80, WIDTH, seed=3)
    errors = [rounded_error(weight, hessian, refinements).double() for refinements in range(5)]
    losses = torch.stack([(error @ hessian.double() * error).sum(1) for error in errors])
    assert (losses[1:] <= losses[:-1] * (1 + 1e-4)).all() and (losses.sum(1).diff() < 0).all()


@pytest.mark.parametrize("shape", [(2000, 64), (8, 250, 64)], ids=["matrix", "stack"])
def test_sampled_rows_predict_the_loss_of_all(monkeypatch, shape):
    weight = normal(2000, 64) * normal(2000, 1, seed=1).exp()
    squares = normal(2000, 64, seed=2).square() * (2 * normal(2000, 1, seed=3)).exp()
    squares[::7] = 0
    weight, squares = weight.view(shape), squares.view(shape)
    schemes = [fewbits.Scheme("int4"), fewbits.Scheme("mxfp8")]
    exact = [((fewbits.fake_quantize(weight, each) - weight).square() * squares).sum().item() for each in schemes]
    monkeypatch.setattr(sensitivity, "_SAMPLED_VALUES", 256 * 64)
    quantized = sensitivity.AsAnalyzed(len(shape) - 1, 0, schemes)
    found = sensitivity._losses(quantized, weight, squares)
    assert found.tolist() == pytest.approx(exact, rel=0.05) and found.tolist() != pytest.approx(exact, rel=1e-5)
    assert not sensitivity._losses(quantized, weight, torch.zeros_like(squares)).any()

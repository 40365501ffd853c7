"""Products in int16, against float64."""

import numpy as np
import pytest
import torch

import fewbits
from fewbits._kernels.cpu import products as kernels
from fewbits._ops.products import add_product, add_upper_gram, has_int16_products, is_faster_in_int16, product
from tests.support import gaussian

pytestmark = pytest.mark.skipif(not has_int16_products(torch.device("cpu")), reason="this processor keeps to float32")


def normal(*shape, seed=0):
    return torch.from_numpy(gaussian(*shape, seed=seed))


def assert_close(found, left, right, tolerance=1e-3):
    """Each result is judged by its own row and column, however large the others are."""
    left, right = left.double(), right.double()
    usual = left.norm(dim=1)[:, None] * right.norm(dim=0) / left.shape[1] ** 0.5
    assert ((found - left @ right).abs() <= tolerance * usual).all()


@pytest.mark.parametrize("seed", range(12))
def test_the_kernel_takes_any_shape_and_writes_nowhere_else(seed):
    generator = np.random.default_rng(seed)
    rows, columns, depth = generator.choice([1, 2, 15, 16, 17, 65, 193, 256, 257, 531], 3)
    left = np.asarray(gaussian(rows, depth, seed=seed), order="CF"[seed % 2])
    right = np.asarray(gaussian(columns, depth, seed=seed + 99), order="CF"[seed // 2 % 2])
    framed = torch.full((rows + 2, columns + 2), torch.nan)
    inside = framed[1:-1, 1:-1]
    kernels.multiply(kernels.rounded_operand(left), kernels.rounded_operand(right), inside.numpy(), 1.0, adds=False)
    assert_close(inside, torch.from_numpy(left), torch.from_numpy(right).T)
    assert framed.isnan().sum() == framed.numel() - inside.numel()


def test_views_are_multiplied_and_added_where_they_lie():
    left = normal(400, 700)[3:300:2, 10:611:2]
    right = normal(300, 400, seed=1)[:, 7:308].T
    whole = torch.ones(len(left), 400)
    assert is_faster_in_int16(left, right)
    add_product(whole[:, 50:350], left, right, -2)
    assert_close((1 - whole[:, 50:350]) / 2, left, right)
    assert (whole[:, :50] == 1).all() and (whole[:, 350:] == 1).all()


@pytest.mark.parametrize("value", [1.0, -1.0, 1e-30, 3e25])
def test_no_sum_overflows_where_both_sides_are_alike(value):
    """That is where the bound on a dot product is reached."""
    left = torch.full((128, 512), value)
    left[::2, 1:] = 0
    left[::4, 1] = value
    right = left.T.sign()
    assert product(left, right) == pytest.approx((left.double() @ right.double()).numpy(), rel=1e-3, abs=0)


def test_every_line_has_a_scale_of_its_own():
    left = normal(200, 300) * torch.logspace(-25, 25, 200)[:, None]
    left[5] = 0
    right = normal(300, 100, seed=1) * torch.logspace(-8, 8, 100)
    # At the ends of float32 a scale goes by the largest value, which costs two bits.
    assert_close(product(left, right), left, right, tolerance=4e-3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_what_is_not_finite_spoils_its_own_row_alone(bad):
    left = normal(200, 300)
    left[7, 290] = bad
    is_finite = product(left, normal(300, 100)).isfinite()
    assert not is_finite[7].any() and is_finite.sum() == 199 * 100


def test_a_gram_matrix_of_few_rows_has_no_negative_eigenvalue():
    rows = normal(70, 333) + 30
    upper = torch.zeros(333, 333)
    add_upper_gram(upper, rows)
    gram = (upper.triu() + upper.triu(1).T).double()
    assert_close(gram, rows.T, rows)
    eigenvalues = torch.linalg.eigvalsh(gram)
    assert eigenvalues[0] > -3e-8 * eigenvalues[-1]


def test_threads_change_no_bit(monkeypatch):
    left = normal(300, 600)
    monkeypatch.setattr("fewbits._kernels.cpu.pool._chosen_threads", 1)
    alone = product(left, left.T)
    fewbits.set_num_threads(5)
    assert torch.equal(alone, product(left, left.T))


def test_avx512s_shape_of_the_loop_gives_the_same_bits():
    operand = kernels.rounded_operand(gaussian(40, 300))
    results = np.zeros((2, 40, 40), np.float32)
    for register_bytes, out in zip((32, 64), results, strict=True):
        kernels._multiply[register_bytes](operand.tiles, operand.tiles, 40, 40, 300, out, 40, 1.0, 0, 0, 0, 3, 0, 3)
    assert results[0].all() and np.array_equal(*results)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError):
        product(normal(200, 300), normal(299, 200))
    with pytest.raises(RuntimeError):
        add_product(torch.zeros(200, 100), normal(200, 300), normal(300, 200))

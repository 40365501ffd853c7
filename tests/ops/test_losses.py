import math
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional

import fewbits
from fewbits import huber_loss, smooth_l1_loss
from fewbits._ops.backends import shortcuts
from tests.support import gaussian

LOSSES = [("smooth_l1_loss", "beta"), ("huber_loss", "delta")]
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def with_gradients(function, x, y, **options):
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    loss = function(x, y, **options)
    weights = torch.arange(loss.numel()).view(loss.shape) % 3 + 1
    return loss, *torch.autograd.grad(loss, (x, y), weights.to(loss.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("name", "knee"), LOSSES)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_against_torch_in_float64(name, knee, reduction, dtype):
    options, info = {"reduction": reduction, knee: 0.7}, torch.finfo(dtype)
    for shapes in [((), ()), ((1037,), (1037,)), ((3, 50), (3, 50)), ((2, 50), (50,))]:
        x, y = (
            torch.from_numpy(np.asarray(gaussian(*shape, seed=seed))).to(dtype) for seed, shape in enumerate(shapes)
        )
        expected = with_gradients(getattr(functional, name), x.double(), y.double(), **options)
        results = with_gradients(getattr(fewbits, name), x, y, **options)
        for result, wanted in zip(
            (*results, getattr(fewbits, name)(x, y, **options)), (*expected, expected[0]), strict=True
        ):
            assert result.dtype == dtype
            slack = info.eps * float(wanted.detach().abs().max()) * 2 * (shapes[0] != shapes[1]) + info.eps * info.tiny
            torch.testing.assert_close(
                result.double(), wanted, rtol=info.eps * (4 if dtype.itemsize > 2 else 0.51), atol=slack
            )


@pytest.mark.parametrize(
    ("differences", "beta", "losses", "gradients"),
    [
        ([0, 2, -2], 0, [0, 2, 2], [0, 1, -1]),
        ([0, 2, -2], 1e-46, [0, 2, 2], [0, 1, -1]),
        ([-5, -2, 1, 5], 2, [4, 1, 0.25, 4], [-1, -1, 0.5, 1]),
        ([math.nan, math.inf], 1, [math.nan, math.inf], [math.nan, 1]),
        ([2.0**70], 2.0**100, [2.0**39], [2.0**-30]),
        ([3], math.inf, [0], [0]),
    ],
)
@pytest.mark.parametrize("copies", [1, 32])
def test_known_values(differences, beta, losses, gradients, copies):
    x = torch.tensor(differences * copies, dtype=torch.float32, requires_grad=True)
    loss = smooth_l1_loss(x, torch.zeros_like(x), reduction="none", beta=beta)
    loss.sum().backward()
    np.testing.assert_array_equal([loss.tolist(), x.grad.tolist()], [losses * copies, gradients * copies])
    np.testing.assert_allclose(smooth_l1_loss(x.detach(), torch.zeros_like(x), beta=beta), np.mean(losses))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.float16])
def test_no_intermediate_overflows(dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    x = np.array([largest, 0, 0, 0] * 16, dtype)
    assert float(smooth_l1_loss(x, -x)) == pytest.approx(largest / 2)
    assert float(huber_loss(x, -x, reduction="none", delta=0.25)[0]) == pytest.approx(largest / 2)
    assert float(smooth_l1_loss(x, -x, beta=math.inf)) == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16, np.float16])
def test_a_loss_that_its_dtype_cannot_hold_is_infinite(backend, dtype):
    x = np.full(35, ml_dtypes.finfo(dtype).max, dtype)
    for reduction in ("none", "mean", "sum"):
        assert np.isposinf(backend.smooth_l1_loss(x, -x, reduction=reduction).astype(float)).all()
        assert np.isposinf(backend.huber_loss(x, -x, reduction=reduction, delta=math.inf).astype(float)).all()


@pytest.mark.parametrize(("last", "expected"), [(15, 65504), (16, math.inf), (60_000, math.inf)])
def test_a_float16_sum_overflows_where_rounding_does(backend, last, expected):
    for beta in (0, 1):
        x = np.float16([65504, last + beta])
        assert backend.smooth_l1_loss(x, x * 0, reduction="sum", beta=beta) == expected
        assert smooth_l1_loss(torch.from_numpy(x), torch.zeros(2).half(), reduction="sum", beta=beta) == expected


@pytest.mark.parametrize(("delta", "expected"), [(65519, 65504), (65520, math.inf)])
def test_a_float16_gradient_overflows_where_rounding_does(delta, expected):
    x = torch.full((3,), 60_000.0, dtype=torch.float16, requires_grad=True)
    for scale in (1.0, 2.0**-14):
        loss = huber_loss(x, -x.detach(), reduction="sum", delta=delta)
        [gradient] = torch.autograd.grad(loss, x, torch.tensor(scale).half())
        assert gradient.tolist() == [expected if scale == 1 else float(np.float16(delta * scale))] * 3


def test_a_weight_brings_a_float16_loss_back_into_range():
    x, weight = np.float16([1024, 1024]), np.float16([2**-10, 0])
    for kind in (np.asarray, torch.from_numpy):
        loss = huber_loss(kind(x), kind(x * 0), reduction="none", delta=2000, weight=kind(weight))
        assert loss.tolist() == [512, 0] and loss.dtype == kind(x).dtype


def test_terms_too_small_for_float32_still_add_up():
    x = np.full(1 << 20, 2.0**-80, np.float32)
    assert smooth_l1_loss(x, x * 0, reduction="sum") == 2.0**-141


def test_a_hundred_million_terms_on_any_number_of_threads():
    row = gaussian(10_000)
    x, results = np.broadcast_to(row, (10_000, 10_000)), set()
    for threads in (1, 3):
        fewbits.set_num_threads(threads)
        results.add(float(smooth_l1_loss(x, np.float32(0))))
    expected = functional.smooth_l1_loss(torch.from_numpy(row).double(), torch.zeros(10_000).double())
    assert list(results) == [pytest.approx(float(expected), rel=1.2e-7)]


@pytest.fixture(params=["with guards", "without"])
def any_torch(request, monkeypatch):
    """Forget earlier calls, in a torch with or without the private helpers that make later ones quick."""
    if request.param == "without":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
        monkeypatch.delattr(torch._C._dynamo.guards, "_empty_strided_cpu")
    monkeypatch.setattr(shortcuts, "_loss_calls", {})
    shortcuts._quick_loss.cache_clear()
    yield
    shortcuts._quick_loss.cache_clear()


LOOKALIKES = {
    "other values": lambda x: 3 * x,
    "transposed": lambda x: x.T,
    "lazily negated": torch._neg_view,
    "expanded": lambda x: x[:1].expand(8, 8),
    "one row": lambda x: x[:1],
    "at an offset": lambda x: torch.cat([x, -x])[8:],
    "float64": lambda x: x.double(),
}


@pytest.mark.parametrize("kind", LOOKALIKES)
def test_a_repeated_call_sees_how_its_operands_differ(any_torch, kind):
    x, y = torch.from_numpy(gaussian(2, 8, 8))
    for pair in ((LOOKALIKES[kind](x), y), (x, LOOKALIKES[kind](y))):
        smooth_l1_loss(x, y)
        expected = functional.smooth_l1_loss(*torch.broadcast_tensors(*pair))
        torch.testing.assert_close(smooth_l1_loss(*pair), expected)


def test_a_repeated_call_sees_autocast(any_torch):
    x, y = torch.ones(8, dtype=torch.bfloat16), torch.zeros(8, dtype=torch.bfloat16)
    assert smooth_l1_loss(x, y).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert smooth_l1_loss(x, y).dtype == torch.float32


@pytest.mark.parametrize("operand", [0, 1])
def test_a_repeated_call_refuses_a_storage_that_was_cut_short(any_torch, operand):
    pair = torch.ones(9)[1:], torch.zeros(9)[1:]
    smooth_l1_loss(*pair)
    pair[operand].untyped_storage().resize_(8 * 4)
    with pytest.raises(ValueError, match="storage was freed"):
        smooth_l1_loss(*pair)


def test_a_call_keeps_no_operand_alive(any_torch):
    x = torch.ones(8)
    reference = weakref.ref(x)
    smooth_l1_loss(x, torch.zeros(8))
    del x
    assert reference() is None


def test_large_strided_operands():
    x, y = torch.randn(900, 700).T, torch.randn(700, 900)
    for reduction in ("none", "mean"):
        expected = with_gradients(functional.huber_loss, x, y, reduction=reduction)
        torch.testing.assert_close(with_gradients(huber_loss, x, y, reduction=reduction), expected)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("name", "knee"), LOSSES)
def test_gradcheck_and_gradgradcheck(name, knee, reduction):
    def loss(x, y):
        return getattr(fewbits, name)(x, y, reduction=reduction, **{knee: 0.8})

    operands = [
        torch.from_numpy(gaussian(*shape, dtype=np.float64, seed=len(shape))).requires_grad_()
        for shape in [(3, 6), (6,)]
    ]
    assert torch.autograd.gradcheck(loss, operands) and torch.autograd.gradgradcheck(loss, operands)


def test_dtypes_weights_empties_and_modules_follow_torch():
    x, y, weight = torch.randn(9), torch.randn(9).double(), torch.rand(9)
    pairs = [
        (smooth_l1_loss(x, y), functional.smooth_l1_loss(x, y)),
        (smooth_l1_loss(x.half(), x.bfloat16()), functional.smooth_l1_loss(x.half(), x.bfloat16())),
        (smooth_l1_loss(x, torch.arange(9)), functional.smooth_l1_loss(x, torch.arange(9))),
        (huber_loss(x, y), functional.huber_loss(x, y)),
        (huber_loss(x, -x, weight=weight), functional.huber_loss(x, -x, weight=weight)),
        (smooth_l1_loss(x[:0], x[:0], reduction="sum"), torch.tensor(0.0)),
        (smooth_l1_loss(x[:0], x[:0]), torch.tensor(math.nan)),
        (
            fewbits.nn.SmoothL1Loss(reduction="sum", beta=2)(x, -x),
            torch.nn.SmoothL1Loss(reduction="sum", beta=2)(x, -x),
        ),
        (fewbits.nn.HuberLoss("none", 0.5)(x, -x), torch.nn.HuberLoss("none", 0.5)(x, -x)),
    ]
    for ours, theirs in pairs:
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert smooth_l1_loss(np.float32([1, 1]), np.array([3, 3])) == np.float32(1.5)
    with pytest.warns(UserWarning, match=r"broadcast to \(9, 9\)"):
        smooth_l1_loss(x[:, None], x)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: smooth_l1_loss(x, x, beta=-1), ValueError, "beta"),
        (lambda x: smooth_l1_loss(x, x, beta=math.nan), ValueError, "beta"),
        (lambda x: huber_loss(x, x, delta=0), ValueError, "delta"),
        (lambda x: huber_loss(x, x, weight=x[:1]), ValueError, "weight has shape"),
        (lambda x: smooth_l1_loss(x, x, reduction="avg"), ValueError, "none, mean, sum"),
        (lambda x: smooth_l1_loss(x, x[:2]), ValueError, "do not broadcast"),
        (lambda x: smooth_l1_loss(x.long(), x.long()), TypeError, "floating"),
        (lambda x: smooth_l1_loss(x, x.numpy()), TypeError, "both"),
        (lambda x: smooth_l1_loss(x.to("meta"), x.to("meta")), ValueError, "on meta"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(3))

"""`Quantized`, `out=`, torch tensors, and wrong arguments."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fewbits
from fewbits import Quantized, compare, dequantize, fake_quantize, measure, quantize
from tests.support import FORMATS, assert_same, assert_same_bytes, gaussian

X = gaussian(4, 64)
TORCH_DTYPES = {torch.float64: "f8", torch.float32: "f4", torch.float16: "f2", torch.bfloat16: ml_dtypes.bfloat16}


def parts(q):
    names = ("codes", "scales", "zero_points", "tensor_scale", "shape", "axis", "dtype", "scheme")
    return {name: getattr(q, name) for name in names}


@pytest.mark.parametrize("name", [*FORMATS, "uint4", "uint8", "fp8_e4m3", "nf4", "iq4_nl"])
@pytest.mark.parametrize("x", [X.astype(ml_dtypes.bfloat16), torch.from_numpy(X).bfloat16()], ids=["numpy", "torch"])
def test_a_receiver_can_rebuild_a_quantized(x, name):
    q = quantize(x, name, axis=0)
    assert q.nbytes == q.codes.nbytes + q.scales.nbytes + getattr(q.zero_points, "nbytes", 0) + 4 * (name == "nvfp4")
    for rebuilt in (Quantized(**parts(q)), pickle.loads(pickle.dumps(q))):
        assert (rebuilt.dtype, type(dequantize(rebuilt))) == (x.dtype, type(x))
        assert compare(dequantize(rebuilt), fake_quantize(x, name, axis=0)).exact


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"codes": np.zeros((4, 31), np.uint8)}, ValueError, r"codes have shape \(4, 31\).*needs \(4, 32\)"),
        ({"codes": np.zeros((4, 32), np.int8)}, TypeError, "dtype uint8"),
        ({"scales": np.zeros((4, 2), np.uint8)}, ValueError, "scales have shape"),
        ({"scales": torch.zeros(4, 4, dtype=torch.uint8)}, TypeError, "both"),
        ({"shape": (4, 65)}, ValueError, "needs"),
        ({"shape": (-4, 64)}, ValueError, "negative"),
        ({"axis": 2}, ValueError, "out of range"),
        ({"dtype": np.int8}, TypeError, "float32"),
        ({"tensor_scale": None}, ValueError, "needs its tensor_scale"),
        ({"tensor_scale": np.nan}, ValueError, "positive, finite"),
        ({"zero_points": np.zeros(4)}, ValueError, "no zero points"),
    ],
)
def test_parts_that_do_not_fit(change, error, message):
    with pytest.raises(error, match=message):
        Quantized(**parts(quantize(X, "nvfp4")) | change)


def test_parts_are_checked_again_when_used():
    q = quantize(torch.from_numpy(X), "mxfp4")
    q.codes.resize_(2, 2)
    with pytest.raises(ValueError, match="codes have shape"):
        dequantize(q)


@pytest.mark.parametrize("order", ["C", "F"])
def test_quantize_refills_out(order):
    first = parts(quantize(X * 100, "nvfp4"))
    codes = np.array(first["codes"], order=order)
    out = Quantized(**first | {"codes": codes})
    assert quantize(X, "nvfp4", out=out) is out
    assert out.codes is codes
    assert_same_bytes(out, quantize(X, "nvfp4"))


def test_out_may_be_strided_wider_or_overlapping():
    q, expected = quantize(X, "mxfp4"), fake_quantize(X, "mxfp4")
    room = np.full((4, 128), -1, np.float64)
    dequantize(q, out=room[:, ::2])
    assert (room[:, ::2] == expected).all() and (room[:, 1::2] == -1).all()

    x = X.copy()
    assert fake_quantize(x, "mxfp4", out=x) is x
    assert_same(x, expected)
    shifted = np.concatenate([X, X[:1]])
    assert_same(fake_quantize(shifted[:-1], "mxfp4", out=shifted[1:]), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize([1.0], "mxfp4"), TypeError, "not list"),
        (lambda: quantize(np.arange(4), "mxfp4"), TypeError, "dtype int64"),
        (lambda: quantize(np.ma.masked_less(X, 0), "mxfp4"), TypeError, "masked"),
        (lambda: quantize(torch.eye(4).to_sparse(), "mxfp4"), TypeError, "dense"),
        (lambda: quantize(torch.empty(4, device="meta"), "mxfp4"), ValueError, "on meta"),
        (lambda: quantize(X, "mxfp4", axis=-3), ValueError, "axis -3"),
        (lambda: quantize(X, "mxfp4", axis=0.0), TypeError, "integer"),
        (lambda: quantize(X, "mxfp4", tensor_scale=1), ValueError, "no tensor scale"),
        (lambda: quantize(X, "nvfp4", tensor_scale=0), ValueError, "positive"),
        (lambda: quantize(X, "nvfp4", tensor_scale=1e39), ValueError, "float32"),
        (lambda: quantize(X, "nvfp4", tensor_scale=np.ones(2)), ValueError, "one number"),
        (lambda: quantize(X, "mxfp4", out=quantize(X, "mx4")), ValueError, "the result is mxfp4"),
        (lambda: quantize(X, "mxfp4", out=X), TypeError, "Quantized"),
        (lambda: dequantize(X), TypeError, "what quantize returns"),
        (lambda: dequantize(quantize(X, "mx4"), dtype=np.int32), TypeError, "not int32"),
        (lambda: dequantize(quantize(X, "mx4"), dtype=np.float64, out=X.copy()), TypeError, "the result is float64"),
        (lambda: fake_quantize(X, "mx4", out=X[:2].copy()), ValueError, "shape"),
        (lambda: fake_quantize(X, "mx4", out=np.broadcast_to(X, X.shape)), ValueError, "read-only"),
        (lambda: fake_quantize(X, "mx4", out=torch.zeros(4, 64)), TypeError, "NumPy array"),
        (lambda: fake_quantize(torch.ones(4), "mx4", out=torch.zeros(1).expand(4)), ValueError, "broadcast"),
        (lambda: fake_quantize(torch.ones(4, requires_grad=True), "mx4", out=torch.ones(4)), ValueError, "gradient"),
        (lambda: fewbits.set_num_threads(0), ValueError, "at least 1"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
@pytest.mark.parametrize("name", ["nvfp4", "int4"])
def test_tensors_give_tensors_with_numpys_values(name, dtype):
    tensor = torch.from_numpy(X).to(dtype).T.requires_grad_()
    array = tensor.detach().double().numpy().astype(TORCH_DTYPES[dtype])
    q, expected = quantize(tensor, name), quantize(array, name)
    assert (q.codes.numpy() == expected.codes).all() and (q.scales.numpy() == expected.scales).all()
    for result in (dequantize(q), fake_quantize(tensor, name), dequantize(q, out=torch.empty_like(tensor))):
        assert result.dtype == dtype
        assert result.double().tolist() == dequantize(expected).astype(np.float64).tolist()
    assert measure(tensor, name) == measure(array, name)


def test_a_lazily_negated_tensor():
    x = torch.complex(torch.ones(4), torch.arange(4.0)).conj().imag
    assert fake_quantize(x, "mxfp4").tolist() == [0, -1, -2, -3]


def test_the_gradient_passes_straight_through():
    x = torch.tensor([7.0, 0.1, -2.5], requires_grad=True)
    y = fake_quantize(x, "mxfp4")
    y *= torch.tensor([1.0, 2.0, 3.0])
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([6, 0, -6], [1, 2, 3])


def test_activation_checkpointing_replays_the_noise():
    x = torch.full((256,), 2.5, requires_grad=True)
    y = checkpoint(lambda x: fake_quantize(x, "mxfp4:rounding=stochastic") ** 2, x, use_reentrant=False)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y.sqrt())


def test_autograd_notices_when_out_overwrites_what_it_saved():
    saved = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    fake_quantize(torch.zeros(4), "mxfp4", out=saved)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[:, 1:], torch.from_numpy])
def test_the_input_is_not_copied(view):
    x = view(gaussian(2048, 2048))
    fewbits.set_num_threads(2)
    measure(x, "nvfp4")
    tracemalloc.start()
    measure(x, "nvfp4")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8

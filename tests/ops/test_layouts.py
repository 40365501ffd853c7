"""Any shape, stride, axis and byte order gives what a dense copy gives, on any number of threads."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fewbits
from fewbits._kernels.cpu import pieces
from tests.support import DTYPES, FORMATS, assert_same, assert_same_bytes, assert_statistics, awkward, gaussian


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.ndarray(x.shape, x.dtype, b"\0" + x.tobytes(), 1)


VIEWS = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "stepped": lambda x: x[::2, ::3],
    "sliced": lambda x: x[:, 32:96],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
    "permuted": lambda x: x.reshape(4, -1, 8, 16).transpose(2, 0, 3, 1),
}


def assert_like_a_dense_copy(x, scheme, axis=-1):
    dense = np.moveaxis(x, axis, -1).astype(x.dtype.newbyteorder("="), order="C")
    expected, before = fewbits.quantize(dense, scheme, seed=1), x.tobytes()
    q = fewbits.quantize(x, scheme, axis=axis, seed=1)
    assert_same_bytes(q, expected)
    decoded = np.moveaxis(fewbits.dequantize(expected), -1, axis)
    assert_same(fewbits.dequantize(q), decoded)
    assert_same(fewbits.fake_quantize(x, scheme, axis=axis, seed=1), decoded)
    assert_statistics(fewbits.measure(x, scheme, axis=axis, seed=1), x, fewbits.dequantize(q, dtype=np.float64))
    assert x.tobytes() == before


@pytest.mark.pairwise
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4:rounding=stochastic"])
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("rows", [8, 5000])
def test_views(rows, view, scheme):
    assert_like_a_dense_copy(VIEWS[view](gaussian(rows, 128)), scheme)


@pytest.mark.each_value
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 5), (67, 45), (700, 333), (33, 70, 9), (20, 33, 3, 3)])
def test_every_axis(shape, dtype):
    for axis in range(len(shape)):
        assert_like_a_dense_copy(gaussian(*shape, dtype=dtype), "mxfp4", axis)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_big_endian_words(dtype):
    x = gaussian(4, 64, dtype=dtype)
    swapped = x.view(np.uint16).byteswap().view(x.dtype.newbyteorder(">"))
    assert_same_bytes(fewbits.quantize(swapped, "mxfp4"), fewbits.quantize(x, "mxfp4"))


def test_memory_mapped(tmp_path):
    np.save(tmp_path / "x.npy", gaussian(4, 64))
    assert_like_a_dense_copy(np.load(tmp_path / "x.npy", mmap_mode="r"), "mxfp4")


def test_blocks_never_cross_rows():
    x = np.repeat(np.float32([[1], [1024]]), 33, axis=1)
    q = fewbits.quantize(x, "mxfp4")
    assert (q.scales.tolist(), q.codes.shape, q.nbytes) == ([[125, 125], [135, 135]], (2, 32), 68)
    assert_same(fewbits.dequantize(q), x)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(0, 32), (3, 0), (0,), (2, 0, 5)])
def test_empty_in_empty_out(shape, name):
    for dtype in (np.float32, np.float64):
        x = np.empty(shape, dtype)
        assert fewbits.dequantize(fewbits.quantize(x, name)).shape == fewbits.fake_quantize(x, name).shape == shape
        assert fewbits.measure(x, name) == fewbits.compare(x, x) == fewbits.ErrorStats()


def test_a_scalar_is_a_row_of_one():
    assert fewbits.dequantize(fewbits.quantize(np.float32(5), "mxfp4")).tolist() == 4.0
    assert fewbits.measure(np.array(5.0), "mxfp4").mse == fewbits.compare(np.float32(5), np.array(4)).mse == 1


@pytest.mark.parametrize("scheme", ["mxfp4:scale=stochastic,rounding=stochastic", "nvfp4", "mxfp4:block=24"])
@pytest.mark.parametrize("shape", [(4096, 320), (1001, 999), (2, 700_001)])
def test_results_depend_neither_on_threads_nor_on_pieces(shape, scheme, monkeypatch):
    def results():
        q = fewbits.quantize(x, scheme, seed=1)
        return (
            q.codes.tobytes(),
            q.scales.tobytes(),
            fewbits.dequantize(q).tobytes(),
            fewbits.measure(x, scheme, seed=1),
        )

    x = gaussian(*shape)
    fewbits.set_num_threads(1)
    expected = results()
    fewbits.set_num_threads(5)
    assert results() == expected
    monkeypatch.setattr(pieces, "PIECE", x.size * 2)
    *arrays, stats = results()
    assert arrays == list(expected[:3])
    assert stats.sqnr == pytest.approx(expected[3].sqnr, rel=1e-12)


def guarded(like):
    room = np.full(like.nbytes + 512, 0xA5, np.uint8)
    return room[256:-256].view(like.dtype).reshape(like.shape), room


@given(st.sampled_from(FORMATS), st.integers(1, 40), st.sampled_from([-1, 0, 1]))
def test_nothing_is_written_past_the_ends(name, blocks, extra):
    x = gaussian(32 * blocks + extra)
    q = fewbits.quantize(x, name)
    (codes, *rooms), (scales, scale_room), (out, out_room) = guarded(q.codes), guarded(q.scales), guarded(x)
    target = fewbits.Quantized(codes, scales, shape=x.shape, scheme=name, tensor_scale=q.tensor_scale)
    assert_same_bytes(fewbits.quantize(x, name, out=target), q)
    assert_same(fewbits.dequantize(q, out=out).copy(), fewbits.fake_quantize(x, name, out=out))
    for room in (*rooms, scale_room, out_room):
        assert (room[:256] == 0xA5).all() and (room[-256:] == 0xA5).all()


@pytest.mark.parametrize(
    ("scheme", "dtype", "shape", "axis"),
    [
        ("mxfp4", np.float32, (96, 531), 0),
        ("nvfp4:rounding=half_away", ml_dtypes.bfloat16, (3, 48, 259), 1),
        ("uint4", np.float16, (256, 70), 0),
        ("nf4", np.float32, (128, 131), 0),
        ("mxfp8", np.float32, (64, 300), 0),
        ("iq4_nl:block=24", np.float64, (701, 24), -1),
        ("mxfp4:block=8", np.float32, (67, 8200), -1),
        ("fp8_e4m3:block=12", ml_dtypes.bfloat16, (37, 12, 48), -1),
        ("mxfp4", np.float32, (530, 1055), -1),
        ("uint4:block=16,scale=search", np.float16, (2, 3, 513), -1),
    ],
)
def test_layouts_that_are_read_in_place_give_what_a_copy_gives(monkeypatch, scheme, dtype, shape, axis):
    x = np.resize(awkward("mxfp4", dtype), shape)
    x.flat[[5, 777]] = np.nan, np.inf
    options = {"axis": axis, "tensor_scale": 0.3 if "nvfp4" in scheme else None}
    with monkeypatch.context() as patch:
        patch.delattr(pieces.Blocks, "read")
        q = fewbits.quantize(x, scheme, **options)
    monkeypatch.setattr("fewbits._kernels.cpu.across.quantize", lambda *_: False)
    monkeypatch.setattr("fewbits._kernels.cpu.quantizing._quantize_long_rows", lambda *_: False)
    expected = fewbits.quantize(x, scheme, **options)
    assert_same_bytes(q, expected)
    np.testing.assert_array_equal(q.zero_points, expected.zero_points)

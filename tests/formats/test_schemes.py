import pickle
from dataclasses import FrozenInstanceError, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewbits import Scheme, quantize
from tests.support import FORMATS, block


@pytest.mark.parametrize(
    ("given", "spelled"),
    [
        ("mxfp4", "mxfp4"),
        (" MXFP4 : Scale = FLOOR , block=32", "mxfp4"),
        ("mxfp8", "mxfp8_e4m3"),
        ("mx4", "mx4:scale=nearest"),
        ("mx4:block=16,scale=floor", "mx4:scale=floor,block=16"),
        ("mxfp4:scale=rceil,rounding=stochastic", "mxfp4:rounding=stochastic"),
        ("mxfp4:rounding=stochastic,scale=floor", "mxfp4:scale=floor,rounding=stochastic"),
        ("mx4:rounding=stochastic", "mx4:scale=nearest,rounding=stochastic"),
    ],
)
def test_a_scheme_has_one_spelling(given, spelled):
    scheme = Scheme(given)
    assert str(scheme) == spelled
    assert len({scheme, Scheme(spelled), pickle.loads(pickle.dumps(scheme))}) == 1


def test_keywords_and_formats_make_the_same_scheme():
    scheme = Scheme("mxfp4", scale="even", block=16)
    assert scheme == Scheme("mxfp4:scale=even,block=16") == Scheme(scheme.format, scale="even")
    assert str(replace(scheme, rounding="half_away")) == "mxfp4:scale=even,rounding=half_away,block=16"
    with pytest.raises(FrozenInstanceError):
        scheme.scale = "ceil"
    with pytest.raises(ValueError, match="no scheme can name it"):
        Scheme(replace(scheme.format, has_tensor_scale=True))


def test_bits_per_value():
    assert [Scheme(name).format.bits for name in FORMATS] == [4.25, 4.25, 6.25, 6.25, 8.25, 8.25, 8.25, 4.5, 4.5, 8.5]


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("fp5", "unknown format 'fp5'; valid ones: mx4, mxfp4, .*nvfp4"),
        ("", "unknown format"),
        ("mx4_e3m0", "unknown format"),
        ("mxfp4:size=16", "valid ones: scale, rounding, block"),
        ("mxfp4:search", "not option=value; valid options: scale"),
        ("mxfp4:scale=up", "valid ones: nearest, floor, even, stochastic, ceil, rceil, search"),
        ("nvfp4:scale=even", "valid ones: absmax, search"),
        ("mxfp4:rounding=up", "valid ones: half_even, half_away, half_zero, stochastic"),
        ("mxfp4:scale=even,scale=ceil", "twice"),
        ("mxfp4:block=7", "a multiple of 2"),
        ("mxfp6_e2m3:block=6", "a multiple of 4"),
        ("int8:block=0", "from 1 to 65536"),
        ("int8:block=-4", "from 1 to 65536"),
        ("int8:block=" + "9" * 5000, "from 1 to 65536"),
        ("int8:block=column", "use row, tensor or"),
        ("uint4:scale=absmax", "valid ones: minmax, search"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_list_what_is_valid(spelling, message):
    with pytest.raises(ValueError, match=message):
        Scheme(spelling)


def test_a_scheme_of_the_wrong_kind():
    with pytest.raises(TypeError, match="not int"):
        quantize(block(1), 4)


@pytest.mark.parametrize(
    ("value", "rule"), [("floor", "floor"), (" CEIL\n", "ceil"), ("", "nearest"), (" ", "nearest")]
)
def test_the_environment_is_read_on_each_call_and_then_stored(monkeypatch, value, rule):
    before = quantize(block(1), "mx4")
    monkeypatch.setenv("MX4_QUANT_ROUNDING_MODE", value)
    assert str(quantize(block(1), "mx4").scheme) == f"mx4:scale={rule}"
    assert str(pickle.loads(pickle.dumps(before)).scheme) == "mx4:scale=nearest"


def test_a_bad_environment_matters_only_where_it_is_used(monkeypatch):
    monkeypatch.setenv("MX4_QUANT_ROUNDING_MODE", "1")
    assert [Scheme("mx4:scale=even").scale, Scheme("mxfp4").scale] == ["even", "floor"]
    with pytest.raises(ValueError, match="MX4_QUANT_ROUNDING_MODE '1'; valid ones: nearest, floor, even"):
        Scheme("mx4")


WORDS = [*FORMATS, ":", ",", "=", "scale=", "block=", "rounding=", "search", "stochastic", "16", "²", "٤", " "]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=8).map("".join))
def test_any_text_is_a_scheme_or_a_value_error(text):
    try:
        scheme = Scheme(text)
    except ValueError:
        return
    assert Scheme(str(scheme)) == scheme

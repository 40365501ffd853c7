"""`--bits` is a size by another name."""

import math
import shutil

import pytest

from fewbits import analyze, export, plan
from tests.support import TINY_LLAMA
from tests.support.gguf_files import layers_of, save_gguf, weights_in
from tests.support.llama_cpp import types_of


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """More tensors than the planner solves for exactly, with rows that take the K types."""
    return save_gguf(tmp_path_factory.mktemp("wide") / "model.gguf", layers_of(12, shape=(16, 256)))


def assert_a_size_gives_the_same(source, folder, name, bits):
    by_bits = export(source, path=folder / f"bits-{name}", bits=bits)
    by_size = export(source, path=folder / f"size-{name}", size=by_bits.nbytes)
    assert bits - 0.1 < by_bits.bits <= bits
    assert by_size.plan.schemes == by_bits.plan.schemes
    return by_bits


@pytest.mark.parametrize(("name", "bits"), [("out.gguf", 4.6), ("out.gguf", 7), ("out", 5.5)])
def test_equal_bytes_give_the_same_plan(tmp_path, name, bits):
    assert_a_size_gives_the_same(TINY_LLAMA, tmp_path, name, bits)


@pytest.mark.parametrize("bits", [3, 4.3])
def test_a_gguf_reaches_three_bits(tmp_path, wide, bits):
    written = assert_a_size_gives_the_same(wide, tmp_path, "out.gguf", bits)
    # ggml's bytes for 256 values.
    block_bytes = {"Q2_K": 84, "Q3_K": 110, "IQ4_XS": 136, "Q4_K": 144, "Q5_K": 176, "Q6_K": 210, "Q8_0": 272}
    block_bytes |= {"IQ3_XXS": 98, "IQ3_S": 110}
    sizes = [block_bytes[kind] for kind in types_of(written.path).values()]
    assert {math.prod(weight.shape) for weight in weights_in(written.path).values()} == {16 * 256}
    assert len(sizes) > 32 and bits - 0.1 < sum(sizes) / len(sizes) / 32 <= bits


def test_the_embedding_of_a_gguf_counts(tmp_path):
    written = export(TINY_LLAMA, path=tmp_path / "out.gguf", bits=4.25)
    assert types_of(written.path)["token_embd.weight"] == "MXFP4"


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors"])
def test_a_plan_from_a_report_is_the_same_too(target):
    report = analyze(TINY_LLAMA, ["mxfp4", "int4", "int8"])
    for bits in (4.4, 5, 6.1, 8):
        by_bits = plan(report, bits=bits, target=target)
        assert plan(report, size=by_bits.nbytes, target=target) == by_bits


@pytest.mark.parametrize("target", ["gguf", "compressed-tensors"])
def test_bits_need_no_model_but_a_size_does(tmp_path, target):
    source = shutil.copytree(TINY_LLAMA, tmp_path / "model")
    report = analyze(source, ["mxfp4", "int8"], exclude="*.0.mlp.down_proj")
    with_model = plan(report, bits=6, target=target)
    moved = source.rename(tmp_path / "moved")
    without = plan(report, bits=6, target=target)
    assert without.schemes == with_model.schemes
    assert without.nbytes == pytest.approx(export(moved, without, tmp_path / "out").nbytes, rel=0.1)
    with pytest.raises(ValueError, match="the plan needs the model"):
        plan(report, size="1MB", target=target)

"""What an imatrix with a few loud columns does to the choice of types."""

import numpy as np
import pytest
from gguf import GGUFReader, dequantize

from fewbits import Scheme, analyze, export
from tests.support.gguf_files import layers_of, save_gguf

LAYERS = 12


def save_imatrix(path, columns_by_name):
    sums = {f"{name}.in_sum2": columns[None] for name, columns in columns_by_name.items()}
    return save_gguf(path, sums | {f"{name}.counts": np.float32([[1]]) for name in columns_by_name})


def columns_with(loudest):
    columns = np.ones(256, np.float32)
    columns[[5, 140]] = loudest
    return columns


def bits_beside_its_neighbour(tmp_path, stem, loudest):
    """Return the bits of one weight with loud inputs, less those of the same weight in the layer before."""
    tensors = layers_of(LAYERS, ("attn_v", "ffn_down"), (64, 256))
    loud = f"blk.7.{stem}.weight"
    imatrix = save_imatrix(tmp_path / "i", dict.fromkeys(tensors, columns_with(1)) | {loud: columns_with(loudest)})
    source = save_gguf(tmp_path / "m.gguf", tensors)
    schemes = export(source, path=tmp_path / "out.gguf", bits=5.3, imatrix=imatrix).plan.schemes
    return Scheme(schemes[loud]).format.bits - Scheme(schemes[f"blk.6.{stem}.weight"]).format.bits


def test_outliers_that_every_token_has_make_a_weight_cheaper(tmp_path):
    assert bits_beside_its_neighbour(tmp_path, "attn_v", 1000) < 0


def test_a_sinks_outliers_neither_hide_the_other_errors_nor_call_for_eight_bits(tmp_path):
    assert 0 <= bits_beside_its_neighbour(tmp_path, "ffn_down", 1e6) < 1.5


def test_weighted_sqnr_is_the_mean_square_over_the_weighted_mean_squared_error(tmp_path):
    ((name, values),) = layers_of(1, ("attn_v",)).items()
    columns = columns_with(200)
    values[:, columns > 1] /= 4
    source = save_gguf(tmp_path / "m.gguf", {name: values})
    imatrix = save_imatrix(tmp_path / "i", {name: columns})
    (written,) = GGUFReader(export(source, "q4_0", tmp_path / "out.gguf", imatrix=imatrix).path).tensors
    errors = np.square(dequantize(written.data, written.tensor_type) - values).mean(0)
    expected = 10 * np.log10(np.square(values).mean() / np.average(errors, weights=columns))
    assert analyze(source, "q4_0", imatrix=imatrix).rows[0]["weighted_sqnr"] == pytest.approx(expected, abs=0.1)

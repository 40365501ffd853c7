"""Importance files that are unusual, or that claim the impossible."""

import os
import struct

import numpy as np
import pytest

from fewbits import analyze, export
from tests.support import gaussian
from tests.support.gguf_files import layers_of, save_gguf, stored_in

QUERY, GATE = "blk.0.attn_q.weight", "blk.0.ffn_gate_inp_shexp.weight"
UNEVEN = np.exp(2 * gaussian(1, 256))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("model") / "m.gguf", layers_of(1) | {GATE: gaussian(256)})


def save_imatrix(path, entries, count=1):
    sums = {f"{name}.in_sum2": values for name, values in entries.items()}
    return save_gguf(path, sums | {f"{name}.counts": np.float32([[count]]) for name in entries})


@pytest.mark.parametrize("name", [GATE, "blk.0.ffn_up.weight (reshaped)"])
def test_an_entry_for_a_vector_or_a_view_changes_nothing(tmp_path, model, name):
    alone = save_imatrix(tmp_path / "alone", {QUERY: UNEVEN})
    both = save_imatrix(tmp_path / "both", {QUERY: UNEVEN, name: UNEVEN})
    unweighted, expected, actual = (
        stored_in(export(model, "q4_k", tmp_path / f"{number}.gguf", pure=True, imatrix=imatrix).path)
        for number, imatrix in enumerate([None, alone, both])
    )
    assert actual == expected != unweighted
    assert analyze(model, "q4_k", include=QUERY, imatrix=both).rows[0]["weighted_sqnr"] > 20


def test_a_dense_weight_that_saw_nothing_is_not_called_an_expert(tmp_path, model):
    entries = dict.fromkeys(layers_of(1), UNEVEN) | {QUERY: 0 * UNEVEN}
    notes = export(model, "q4_k", tmp_path / "out.gguf", pure=True, imatrix=save_imatrix(tmp_path / "i", entries)).notes
    assert notes == [f"i has nothing on {QUERY}, whose columns count equally."]


ENTRY = struct.pack("<i1siif", 1, b"w", 1, 1, 1)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (struct.pack("<i", 2**31 - 1), "claims 2,147,483,647 entries"),
        (struct.pack("<i", 900_000), "claims 0 bytes in a tensor's name"),
        (struct.pack("<ii", 1, 2**26), "claims 67,108,864 bytes in a tensor's name"),
        (struct.pack("<ii1sii", 1, 1, b"w", 1, 2**25 + 1), "claims 33,554,433 values"),
        (struct.pack("<i", 2) + 2 * ENTRY, "lists w twice"),
        (struct.pack("<i", 1) + ENTRY + struct.pack("<ii", 1, 2**26), "bytes in its data set's name"),
    ],
)
def test_an_older_imatrix_is_refused_at_its_first_impossible_number(tmp_path, model, start, cause):
    (path := tmp_path / "imatrix.dat").write_bytes(start)
    os.truncate(path, 2**28)  # So that the claim is not given away by the file's size.
    with pytest.raises(ValueError, match=cause):
        analyze(model, "q4_0", imatrix=path)


@pytest.mark.parametrize(
    ("sums", "count", "cause"),
    [(UNEVEN[:, :0], 1, "claims 0 values"), (UNEVEN, np.nan, "counts for"), (UNEVEN, 1e-44, "not finite")],
)
def test_a_damaged_imatrix_is_refused(tmp_path, model, sums, count, cause):
    with pytest.raises(ValueError, match=cause):
        analyze(model, "q4_0", imatrix=save_imatrix(tmp_path / "i", {QUERY: sums}, count))

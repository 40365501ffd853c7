"""Headers and side tensors that claim the impossible end in one line, before any work."""

import numpy as np
import pytest

from fewbits._checkpoints import open_source


@pytest.mark.parametrize(
    ("header", "length", "message"),
    [
        (b"-" * 9000 + b"1", 9001, "nested too deeply"),
        (b"1" + b"+1" * 4500, 9001, "nested too deeply|malformed"),
        (b"{}", 1 << 31, "claims 2,147,483,648 bytes"),
    ],
    ids=["signs", "sums", "length"],
)
def test_the_header_of_a_npy_file(tmp_path, header, length, message):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\x02\x00" + length.to_bytes(4, "little") + header)
    with pytest.raises(ValueError, match=rf"a\.npy is .*damaged: .*({message})"):
        open_source(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"weight": np.ones((4, 8), np.int8), "weight_zero_point": np.ones(3, np.int8)}, "zero points of shape"),
        ({"weight": np.ones((4, 1), np.int32), "weight_shape": np.array([np.inf, 8])}, "weight_shape of integers"),
    ],
)
def test_side_tensors_that_do_not_fit(parts, message):
    tensors = {f"up.{name}": part for name, part in parts.items()} | {"up.weight_scale": np.ones((4, 2), np.float32)}
    with pytest.raises(ValueError, match=rf"cannot decode up\.weight: .*{message}"):
        open_source(tensors)

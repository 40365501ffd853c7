"""The pass that finds each tensor's largest magnitude, and refuses what is not finite."""

import ml_dtypes
import numpy as np
import pytest

from fewbits._arrays import as_array
from fewbits._checkpoints.tensor import SLAB, Tensor
from fewbits._targets.contents import largest_magnitude

DTYPES = [np.float64, np.float32, ">f4", np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


def tensor_of(values):
    array = as_array(values, "w")
    return Tensor("w", values.shape, array.dtype, lambda: array, is_mapped=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("values", [[1, 3], [-1, -3], [-2, 3], [2, -3], [-0.0, 3], [[1, -3], [2, 0]], -3])
def test_the_largest_magnitude_has_either_sign(values, dtype):
    assert largest_magnitude(tensor_of(np.array(values, dtype).T)) == 3


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_refused_in_any_slab(value, dtype):
    values = np.ones((2, SLAB), dtype)
    values[:, 0] = -1
    values[1, 7] = value
    with pytest.raises(ValueError, match="w holds NaN or infinity"):
        largest_magnitude(tensor_of(values))

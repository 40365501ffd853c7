"""The error metrics, as docs/api.md defines them."""

import numpy as np


def statistics(reference, actual):
    reference, actual = np.asarray(reference, np.float64).ravel(), np.asarray(actual, np.float64).ravel()
    error = np.abs(reference - actual)
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "count": reference.size,
            "mse": np.mean(error**2),
            "tae": error.sum(),
            "max_error": error.max(),
            "mpeir": error.max() / (reference.max() - reference.min() + 1e-6),
            "sqnr": 10 * np.log10(np.sum(reference**2) / np.sum(error**2)),
            "cosine": reference @ actual / np.linalg.norm(reference) / np.linalg.norm(actual),
            "zeroed": np.mean(actual[reference != 0] == 0),
        }

"""A report's rows: plain dictionaries, exactly as in its JSON."""

import math
from collections.abc import Iterable
from typing import Any

from fewbits._architectures.exported_names import module_of
from fewbits._stats import ErrorStats
from fewbits._words import printable

Row = dict[str, Any]

#: The SQNR that one more bit per value gains, in any format.
DECIBELS_PER_BIT = 20 * math.log10(2)
#: What an embedding model's rows have in place of a predicted KL.
COSINE_LOSS = "cosine_loss"
#: What a graph model's rows have instead. It is null if the output ceases to be finite.
EFFECT = "effect"
#: Each figure's heading, and what it means.
METRICS = {
    "kl": ("KL", "Predicted divergence from the model, in nats per token, if only this is quantized. Lower is better."),
    COSINE_LOSS: ("1 - cosine", "Predicted loss in the cosine of the embeddings, if only this is quantized."),
    EFFECT: ("effect", "How far this layer's own error, alone, moves the model's output, as a share of its size."),
    "sqnr": ("SQNR dB", "Signal to quantization noise ratio. Higher is better: 6 dB halves the error."),
    "own_sqnr": ("own dB", "SQNR of what this layer adds by itself, on the reference's inputs."),
    "rounding_sqnr": ("rounding dB", "SQNR of this tensor just after its rounding, against just before."),
    "weight_sqnr": ("weight dB", "SQNR of this layer's weight."),
    "clipped": ("clipped", "The share of this layer's values that lie beyond its range."),
    "weighted_sqnr": ("weighted dB", "SQNR with each error weighted by the imatrix, on a sample of the rows."),
    "activation_kl": ("input KL", "Predicted divergence, in nats per token, if only this layer's input is rounded."),
    "activation_sqnr": ("input dB", "SQNR of this layer's rounded input, with every token counting alike."),
    "cosine": ("cosine", "How well the two point the same way. 1 is perfect."),
    "mse": ("MSE", "Mean squared error."),
    "max_error": ("max error", "The largest error in any one value."),
    "mpeir": ("MPEIR", "The largest error over the reference's range, averaged over samples."),
    "tae": ("TAE", "Total absolute error, averaged over samples."),
    "srmse": ("SRMSE", "Root mean squared error in quantization steps. Rounding alone gives about 0.29."),
    "zeroed": ("zeroed", "The share of non-zero values that became zero."),
}
_FROM_STATS = ("sqnr", "cosine", "mse", "max_error", "mpeir", "tae", "zeroed")
KINDS = {
    "tensor": "A stored tensor.",
    "output": "A module's output in the actual model, against the reference model's.",
    "alone": "A layer's output when only its own weights are quantized.",
    "alone+activations": "A layer's output when only its own weights and its input are quantized.",
    "accumulated": "A layer's output when all weights are quantized.",
    "accumulated+activations": "A layer's output when all weights, and all layers' inputs, are quantized.",
}


def error_figures(stats: ErrorStats) -> Row:
    figures = {name: finite_or_none(getattr(stats, name)) for name in _FROM_STATS}
    row = {"count": stats.count, "nonfinite": stats.nonfinite, "exact": stats.exact, **figures}
    if stats.nonfinite:
        row["finite_sqnr"] = finite_or_none(stats.finite.sqnr)
    return row


def finite_or_none(figure: float) -> float | None:
    return figure if math.isfinite(figure) else None


def quality(row: Row) -> float:
    """SQNR, for ranking. Only `exact` means no error: any other row without an SQNR is the worst."""
    return math.inf if row["exact"] else -math.inf if row["sqnr"] is None else float(row["sqnr"])


def blame(row: Row) -> float | None:
    """Return what this row's error alone is predicted to cost the model."""
    if EFFECT in row:
        return math.inf if row[EFFECT] is None else float(row[EFFECT])
    return row.get(COSINE_LOSS) if row.get("kl") is None else row.get("kl")


def rank(row: Row) -> tuple[float, float]:
    """A sort key that puts the worst first: rows with a predicted loss by that, and then the others by SQNR."""
    loss = blame(row)
    return math.inf if loss is None else -loss, quality(row)


def nats(row: Row, key: str = "kl") -> str:
    return "" if row.get(key) is None else f"{row[key]:.3g}" if row[key] >= 1e-3 else f"{row[key]:.1e}"


def decibels(row: Row) -> str:
    if row["exact"]:
        return "exact"
    return f"{row['sqnr']:.2f}" if row["sqnr"] is not None else "NaN" if row["nonfinite"] else "-inf"


def label(row: Row) -> str:
    """Return the display name of a row, or of anything else with a name. Torch's name for a whole model is empty."""
    output = "" if row.get("output") is None else f"[{row['output']}]"
    call = f" (call {row['call'] + 1})" if row.get("call") else ""
    return printable(f"{row['name'] or '(model)'}{output}{call}")


def full_label(row: Row) -> str:
    """Return the display name, and for a graph's tensor its operator and layer."""
    return f"{label(row)} ({operator_and_layer(row)})" if needs_its_layer(row) else label(row)


def needs_its_layer(row: Row) -> bool:
    """A graph's tensor is shown with its layer, unless it is named after that, as `fc.weight` is."""
    return bool(row.get("layer")) and module_of(row["name"]) != row["layer"]


def operator_and_layer(row: Row) -> str:
    operator = row.get("operator")
    layer = row["layer"]
    if operator is None or operator == layer:
        return printable(layer)
    return printable(f"{operator} {layer}" if layer.startswith("after ") else f"{operator} in {layer}")


def effect_in_words(row: Row) -> str:
    if EFFECT not in row:
        return ""
    if row[EFFECT] is None:
        return "NaN"
    percent = 100 * row[EFFECT]
    return f"{percent:.0f}%" if 100 <= percent < 1e5 else f"{percent:.3g}%"


def worst_first(rows: Iterable[Row]) -> list[list[Row]]:
    """Group the rows by tensor or output, and sort the groups by their worst row."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault((row["name"], row.get("call"), row.get("output")), []).append(row)
    return sorted(groups.values(), key=lambda group: min(map(rank, group)))

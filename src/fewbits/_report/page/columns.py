"""A report's rows as compressed columns, which rows.js unpacks. As JSON, the largest reports would take 130 MB."""

import base64
import json
import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fewbits._architectures import position_of
from fewbits._report.rows import COSINE_LOSS, EFFECT, METRICS, Row, label, needs_its_layer
from fewbits._words import printable

#: Beyond this many rows, a figure keeps five digits, which is more than the page shows.
_MANY_ROWS = 50_000
#: Characters for all the columns. With the charts' library, the file then stays under 15 MB.
_ROOM = 9_500_000
#: What the page keeps if it has no room for more.
_NEEDED = ("kl", COSINE_LOSS, EFFECT, "sqnr")
#: The texts that only a graph model's rows have.
_IN_A_GRAPH = ("operator", "layer", "cause")


class PackedRows(NamedTuple):
    #: JSON: for each column of text, such as `name`, the texts that the column's numbers stand for.
    #: Under `positions`, where each name lies in the model.
    labels: str
    #: float64s, with NaN for none: the most significant bytes of all, then the next ones, and so on.
    columns: dict[str, str]
    #: Metrics that did not fit.
    omitted: list[str]


def packed_rows(rows: list[Row]) -> PackedRows:
    keys = {
        "name": [(row["name"], row.get("call"), row.get("output")) for row in rows],
        "scheme": [row["scheme"] for row in rows],
        "kind": [row["kind"] for row in rows],
        "type": [row.get("type") for row in rows],
        "shape": [tuple(row["shape"]) for row in rows],
    }
    for key in _IN_A_GRAPH:
        if any(row.get(key) for row in rows):
            keys[key] = [row.get(key) for row in rows]
    labels, columns = dict[str, list[str]](), dict[str, str]()
    for column, values in keys.items():
        numbers = {value: number for number, value in enumerate(dict.fromkeys(values))}
        columns[column] = _packed(np.array([numbers[value] for value in values], float), is_short=False)
        labels[column] = [_text(column, value) for value in numbers]
    for key in ("exact", "nonfinite", "bits"):
        columns[key] = _packed(np.array([row.get(key) for row in rows], float), is_short=False)
    places = _places_in_graph(rows) if "layer" in keys else labels["name"]
    positions = [position_of(place) for place in places]
    packed_labels = _compressed(json.dumps({**labels, "positions": positions}).encode())
    omitted = []
    for key in METRICS:
        figures = np.array([row.get(key) for row in rows], float)
        if key == "sqnr" or not np.isnan(figures).all():
            # A cosine's first digits are all nines.
            column = _packed(figures, is_short=len(rows) > _MANY_ROWS, bits=20 if key == "cosine" else 15)
            if key in _NEEDED or len(packed_labels) + sum(map(len, columns.values())) + len(column) <= _ROOM:
                columns[key] = column
            else:
                omitted.append(key)
    return PackedRows(packed_labels, columns, omitted)


def _places_in_graph(rows: list[Row]) -> list[str]:
    """Name each tensor by its layer and operator, since its own name may hold any numbers."""
    places = {}
    seen: Counter[str] = Counter()
    for row in rows:
        key = row["name"], row.get("call"), row.get("output")
        if key in places:  # In another scheme.
            continue
        place = label(row)
        if needs_its_layer(row):
            place = printable(f"{row['layer'].removeprefix('after ')}.{row.get('operator')}")
        seen[place] += 1
        places[key] = place if seen[place] == 1 else f"{place} #{seen[place]}"
    return list(places.values())


def _text(column: str, value: object) -> str:
    if isinstance(value, tuple):
        return (
            "x".join(map(str, value))
            if column == "shape"
            else label(dict(zip(("name", "call", "output"), value, strict=True)))
        )
    return printable(str(value or ""))


def _packed(figures: NDArray[np.float64], *, is_short: bool, bits: int = 52) -> str:
    """If it `is_short`, with only so many `bits` of each mantissa."""
    words = figures.view(np.uint64)
    if is_short:
        step = np.uint64(1 << 52 - bits)
        words = (words + step // np.uint64(2)) // step * step
    planes = words.astype(">u8").view(np.uint8).reshape(-1, 8).T
    used = max(np.flatnonzero(planes.any(axis=1)), default=0) + 1
    return _compressed(planes[:used].tobytes())


def _compressed(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content)).decode()

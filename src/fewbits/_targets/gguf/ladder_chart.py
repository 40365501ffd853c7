"""A chart of size against a measured distance, as an SVG without scripts, which is all that the hub shows."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from fewbits._words import size_in_words

_WIDTH = 720
_HEIGHT = 400
#: The edges of the plot. Labels lie to the right of their points.
_LEFT = 70
_RIGHT = 700
_TOP = 40
_BOTTOM = 345
_ROOM_FOR_LABELS = 110
_LINE_HEIGHT = 14
_CHARACTER_WIDTH = 8
_INK = "#24292f"
_GRID = "#e3e6ea"
_MARK = "#bd0026"


class Point(NamedTuple):
    label: str
    nbytes: int
    #: Above zero, since its axis is logarithmic.
    distance: float


def chart_of(points: Sequence[Point], title: str) -> str:
    points = sorted(points, key=lambda point: point.nbytes)
    smallest = points[0].nbytes
    span = (points[-1].nbytes - smallest) or smallest
    lowest = math.log10(min(point.distance for point in points)) - 0.15
    highest = math.log10(max(point.distance for point in points)) + 0.15

    def x_of(nbytes: float) -> float:
        start = _LEFT + 25
        return start + (nbytes - smallest) / span * (_RIGHT - _ROOM_FOR_LABELS - start)

    def y_of(distance: float) -> float:
        return _BOTTOM - (math.log10(distance) - lowest) / (highest - lowest) * (_BOTTOM - _TOP)

    # It has its own background, since the page may be dark.
    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(_LEFT, 24, title, "start")]
    for distance in _distance_ticks(lowest, highest):
        y = y_of(distance)
        parts.append(_line(_LEFT, y, _RIGHT, y))
        parts.append(_text(_LEFT - 8, y + 4, f"{distance:g}", "end"))
    for nbytes in _size_ticks(smallest, span):
        x = x_of(nbytes)
        parts.append(_line(x, _TOP, x, _BOTTOM))
        parts.append(_text(x, _BOTTOM + 18, size_in_words(nbytes), "middle"))
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, "file size", "middle"))

    places = [(x_of(point.nbytes), y_of(point.distance)) for point in points]
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    parts.append(f'<polyline points="{path}" fill="none" stroke="{_MARK}" stroke-opacity="0.4" stroke-width="2"/>')
    parts += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{_MARK}"/>' for x, y in places]
    parts += _labels([point.label for point in points], places)

    size = f'width="{_WIDTH}" height="{_HEIGHT}" viewBox="0 0 {_WIDTH} {_HEIGHT}"'
    style = f'font-family="sans-serif" font-size="12" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>", ""])


def _labels(labels: Sequence[str], places: Sequence[tuple[float, float]]) -> list[str]:
    """Put each above and to the right of its point. One that would cover an earlier one goes below that."""
    taken: list[tuple[float, float]] = []
    texts = []
    for label, (x, y) in zip(labels, places, strict=True):
        left = x + 8
        baseline = y - 6
        for other_right, other_baseline in sorted(taken, key=lambda place: place[1]):
            if left < other_right and abs(baseline - other_baseline) < _LINE_HEIGHT:
                baseline = other_baseline + _LINE_HEIGHT
        taken.append((left + _CHARACTER_WIDTH * len(label), baseline))
        texts.append(_text(left, baseline, label, "start"))
    return texts


def _distance_ticks(lowest: float, highest: float) -> list[float]:
    """The arguments are logarithms."""
    steps: Sequence[int] = (1,)
    if highest - lowest < 1:
        steps = (1, 2, 3, 5, 7)
    elif highest - lowest < 3.5:
        steps = (1, 2, 5)
    ticks = [step * 10.0**power for power in range(math.floor(lowest), math.ceil(highest) + 1) for step in steps]
    return [tick for tick in ticks if lowest <= math.log10(tick) <= highest]


def _size_ticks(smallest: int, span: int) -> list[float]:
    # Sizes are shown with three digits, so closer ticks would read alike.
    least_step = max(span / 6, smallest / 100)
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    first = math.ceil((smallest - span / 25) / step)
    last = math.floor((smallest + span * 1.15) / step)
    return [number * step for number in range(first, last + 1)]


def _line(x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{_GRID}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'

"""The colour scale for error, from least to most: ColorBrewer's nine YlOrRd classes, which visq uses too."""

COLOURS = ("#ffffcc", "#ffeda0", "#fed976", "#feb24c", "#fd8d3c", "#fc4e2a", "#e31a1c", "#bd0026", "#800026")
#: On a dark page the brightest cell draws the eye, so there the scale runs from dim purple to pale yellow.
DARK_COLOURS = ("#3b2463", "#5c1f72", "#84276b", "#ad345c", "#d34a44", "#ee7026", "#fa9f0f", "#f7d13d", "#fcffa4")


def slots(first: float, last: float) -> list[tuple[float, float]]:
    """The range that each colour covers."""
    edges = [first + (last - first) / len(COLOURS) * index for index in range(len(COLOURS))]
    return list(zip(edges, [*edges[1:], last], strict=True))

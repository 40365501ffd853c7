"""Draw docs/gguf.png from the table of KL in figures.json. It needs Chromium."""

import shutil
from pathlib import Path

import plotly.graph_objects as go
from playwright.sync_api import sync_playwright

import figures

MODEL = "granite-4.0-350m"
MILLIONS_OF_VALUES = 352.4
#: For each column that is drawn, its name in the legend and its colour.
CURVES = {
    "its KL": ("llama-quantize --imatrix, best settings", "#7f7f7f"),
    "ours, `--imatrix`": ("fewbits --size --imatrix", "#56b4e9"),
    "ours, `--text`": ("fewbits --size --text", "#0072b2"),
}


def chart() -> go.Figure:
    table = figures.read()["tables"]["gguf-kl"]
    rows = [dict(zip(table["headings"], row, strict=True)) for row in table["rows"] if row[0] == MODEL]
    bits = [8 * float(row["MB"]) / MILLIONS_OF_VALUES for row in rows]
    figure = go.Figure()
    for column, (name, colour) in CURVES.items():
        figure.add_scatter(x=bits, y=[float(row[column]) for row in rows], name=name, line_color=colour)
    ticks = [digit / 10**power for power in range(4) for digit in (1, 2, 5)]
    return figure.update_layout(
        template="simple_white",
        title=f"{MODEL}: lower is better",
        xaxis={"title": "bits a value, over the whole file", "range": [min(bits) * 0.97, max(bits) * 1.03]},
        yaxis={"title": "KL from the original, nats per token", "type": "log", "tickvals": ticks, "showgrid": True},
        legend={"x": 1, "xanchor": "right"},
        margin={"t": 50, "r": 20},
        font_size=15,
    )


def draw(path: Path) -> None:
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content(chart().to_html(default_width=760, default_height=440, config={"staticPlot": True}))
        page.locator(".plotly-graph-div").screenshot(path=path)


if __name__ == "__main__":
    draw(figures.ROOT / "docs" / "gguf.png")

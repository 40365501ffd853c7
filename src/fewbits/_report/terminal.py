"""A report in the terminal: what to ship, the schemes side by side, the worst tensors, and what was skipped."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from fewbits._report import advice, culprits, findings
from fewbits._report.exportable import fallbacks_in_words
from fewbits._report.headline import harmless, headline
from fewbits._report.rows import (
    COSINE_LOSS,
    METRICS,
    Row,
    decibels,
    effect_in_words,
    label,
    nats,
    needs_its_layer,
    quality,
    worst_first,
)
from fewbits._words import counted, printable, size_in_words

if TYPE_CHECKING:
    from fewbits._report.report import Report

#: A 24-line screen, less the command, the line about saved files and the next prompt.
_LINES = 21
_FEWEST_WORST, _MOST_WORST = 3, 10
_WORST_INPUTS = 5
_WORST_IN_RUNG = 3
_MOST_DIFFERENCES = 6
_NAME_WIDTH = 32
_FIGURE_WIDTH = 7
_DIFF_METRICS = ("cosine", "mse", "max_error", "mpeir", "tae", "srmse", "zeroed")
_SPECS = {"zeroed": ".1%", "cosine": ".4f", "activation_sqnr": ".2f", "own_sqnr": ".2f"}
_SUBJECTS = {"tensor": "Tensors that suffer most", "alone": "Layers that suffer most when quantized alone"}


def show(report: Report, console: Console) -> None:
    """The advice takes the first screen. A report without any fits on one."""
    counts = f": {findings.size_summary(report)}"
    console.print(Text.assemble((_shortened(findings.title(report), console.width - len(counts)), "bold"), counts))
    _show_advice(report, console)

    parts: list[RenderableType] = []
    totals = findings.scheme_totals(report)
    if totals:
        parts.append("")
        if report.advice is not None:
            parts.append(Text("Each scheme on all tensors, for comparison", style="bold"))
        parts.append(_schemes(report, totals))
    verdict = [] if totals else _verdict(report)
    remarks = [Text(printable(line), style=style) for line, style in _remarks(report, console.width)]
    used = len(totals) + sum(len(text.wrap(console, console.width)) for text in (*verdict, *remarks)) + 7
    inputs = findings.worst_inputs(report)[:_WORST_INPUTS]
    if inputs:
        used += len(inputs) + 3
    parts += verdict
    if culprits.has_effects(report):
        # Each takes two lines.
        parts += _culprits(report, max((_LINES + 2 - used) // 2, _FEWEST_WORST), console.width)
    elif not any(ladder["worst"] for ladder in advice.ladders(report)):
        parts += _worst(report, min(max(_LINES - used, _FEWEST_WORST), _MOST_WORST), console.width)
    if inputs:
        parts += ["", *_inputs(report, inputs, console.width)]
    if remarks:
        parts += ["", *remarks]
    for part in parts:
        console.print(part)


def as_text(report: Report) -> str:
    return printed(lambda console: show(report, console))


def printed(write: Callable[[Console], None]) -> str:
    text = io.StringIO()
    write(Console(file=text, width=80, color_system=None, force_jupyter=False, markup=False, emoji=False))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def table(*headings: str, left: Iterable[int] = (0,)) -> Table:
    """Plain columns, aligned right except those in `left`."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for index, heading in enumerate(headings):
        result.add_column(Text(heading), justify="left" if index in left else "right", overflow="fold")
    return result


def _show_advice(report: Report, console: Console) -> None:
    """Whatever holds a command is left for the terminal to wrap, so that it can be copied as one line."""
    if report.advice is None:
        return
    ladders = advice.ladders(report)
    console.print()
    for ladder in ladders:
        rung = advice.recommended(ladder)
        console.print(Text(advice.verdict(ladder), style="bold" if rung else "yellow"), soft_wrap=True)
        if rung:
            console.print(Text(printable(rung["command"]), style="cyan"), soft_wrap=True)

    ladders = [ladder for ladder in ladders if ladder["rungs"]]
    if not ladders:
        return
    console.print()
    for line in _ladder_lines(ladders):
        console.print(line, soft_wrap=True)
    console.print(Text(printable(f"* {report.advice['rule']}"), style="dim"))
    for note in dict.fromkeys(note for ladder in ladders for note in ladder["notes"]):
        console.print(Text(printable(note), style="dim"))
    if with_worst := next((ladder for ladder in ladders if ladder["worst"]), None):
        console.print()
        console.print(_worst_in_rung(with_worst, console.width))


def _ladder_lines(ladders: list[Row]) -> list[Text]:
    """The commands differ only from `-f` on, so each rung shows that end of its own."""
    cells = []
    for ladder in ladders:
        heading = "error" if ladder["rungs"][0]["kl"] is None else "KL"
        cells.append((ladder["runtime"], "size", heading, "its command ends with", "bold"))
        for rung in ladder["rungs"]:
            is_recommended = rung["name"] == ladder["recommended"]
            name = f"* {rung['name']}" if is_recommended else f"  {rung['name']}"
            ending = "-f " + rung["command"].rpartition(" -f ")[2]
            style = "green" if is_recommended else ""
            cells.append((name, size_in_words(rung["bytes"]), advice.loss(rung), ending, style))
    name_width, size_width, loss_width = (max(len(line[column]) for line in cells) for column in range(3))
    return [
        Text(printable(f"{name:<{name_width}}  {size:>{size_width}}  {loss:>{loss_width}}  {ending}"), style=style)
        for name, size, loss, ending, style in cells
    ]


def _worst_in_rung(ladder: Row, width: int) -> Table:
    tensors = ladder["worst"][:_WORST_IN_RUNG]
    columns = [
        ["share", *(f"{tensor['share']:.1%}" for tensor in tensors)],
        ["type", *(printable(tensor["type"]) for tensor in tensors)],
        [advice.loss_heading(tensors[0]), *map(advice.loss, tensors)],
    ]
    headings, *lines = zip(*columns, strict=True)
    worst = table(printable(f"Tensors that suffer most in {ladder['recommended']}"), *headings)
    for tensor, line in zip(tensors, lines, strict=True):
        worst.add_row(Text(_shortened(label(tensor), width - _width_of(columns))), *map(Text, line))
    return worst


def _verdict(report: Report) -> list[Text]:
    lines = [Text(sentence, style="bold") for sentence in headline(report)]
    details = findings.differences(report)
    lines += [Text(f"  {sentence}", style="red") for sentence in details[:_MOST_DIFFERENCES]]
    if len(details) > _MOST_DIFFERENCES:
        lines.append(Text(f"  And {len(details) - _MOST_DIFFERENCES:,} more, which -o writes.", style="red"))
    score = findings.measured_score(report)
    lines += [Text(sentence, style="bold") for sentence in (_errors_in_words(report), *score[:1])]
    more = (*score[1:], findings.stored_as(report), findings.layers_to_blame(report))
    return lines + [Text(sentence) for sentence in more if sentence]


def _errors_in_words(report: Report) -> str:
    if sentence := findings.all_exact(report) or culprits.output_error(report) or findings.error_growth(report):
        return sentence
    exact = sum(row["exact"] for row in report.rows)
    pooled = "".join(f"; SQNR over all values: {decibels(total)} dB" for total in report.totals if total["sqnr"])
    return f"{len(report.rows) - exact:,} with errors, {exact:,} exact{pooled}."


def _schemes(report: Report, totals: list[Row]) -> Table:
    is_live = findings.primary_kind(report) == "alone"
    headings = ("weights dB", "output dB", "+activations") if is_live else ("SQNR dB", "median", "worst", "zeroed")
    if loss := findings.predicted_loss(report):
        headings = ("SQNR dB", "worst", "predicted KL" if loss == "kl" else METRICS[loss][0])
    schemes = table("", "scheme", "bits/value", "size", *headings, left=(0, 1))
    for number, total in enumerate(totals, 1):
        pooled = f"{total['finite_sqnr']:.2f}*" if total.get("finite_sqnr") is not None else decibels(total)
        if is_live:
            kinds = ("accumulated", "accumulated+activations")
            more = [decibels(row) if (row := findings.model_output(report, total["scheme"], k)) else "" for k in kinds]
        else:
            ranked = sorted((row for row in report.rows if row["scheme"] == total["scheme"]), key=quality) or [total]
            more = [decibels(ranked[(len(ranked) - 1) // 2]), decibels(ranked[0]), _figure(total, "zeroed")]
            more = [more[1], nats(total, loss)] if loss else more
        size = size_in_words(total.get("bytes") or 0)
        schemes.add_row(f"#{number}", Text(printable(total["scheme"])), f"{total['bits']:.2f}", size, pooled, *more)
    return schemes


def _worst(report: Report, most: int, width: int) -> list[RenderableType]:
    kind = findings.primary_kind(report)
    loss = findings.predicted_loss(report)
    groups = worst_first(findings.rows_of(report, kind))
    groups = [group for group in groups if not all(row["exact"] for row in group)][:most]
    if not groups:
        return []
    if any(needs_its_layer(group[0]) for group in groups):
        # Such a tensor takes two lines.
        groups = groups[: max(most // 2, _FEWEST_WORST)]
    longest = max(line.cell_len for group in groups for line in _name_lines(group[0], width))
    schemes = list(dict.fromkeys(row["scheme"] for row in report.rows if row["scheme"] is not None))
    if schemes:
        by_scheme = [{row["scheme"]: nats(row, loss) if loss else decibels(row) for row in group} for group in groups]
        schemes = schemes[: max(1, (width - _NAME_WIDTH) // (_FIGURE_WIDTH + (2 if loss else 0)))]
        columns = [[printable(scheme), *(figures.get(scheme, "") for figures in by_scheme)] for scheme in schemes]
        if longest + _width_of(columns) > width and findings.scheme_totals(report):
            columns = [[f"#{number}", *column[1:]] for number, column in enumerate(columns, 1)]
    else:
        columns = _metric_columns([group[0] for group in groups], width - min(longest, _NAME_WIDTH + 8))
    headings, *lines = zip(*columns, strict=True)
    worst = table({"tensor": "tensor", "alone": "layer"}.get(kind, "module"), *headings)
    for group, line in zip(groups, lines, strict=True):
        worst.add_row(Text("\n").join(_name_lines(group[0], width - _width_of(columns))), *line)
    measure = "predicted KL in nats per token" if loss else "SQNR in dB"
    if loss == COSINE_LOSS:
        measure = "predicted loss in the embeddings' cosine"
    return ["", Text(f"{_SUBJECTS.get(kind, 'Outputs that suffer most')}, by {measure}", style="bold"), worst]


def _name_lines(row: Row, width: int) -> list[Text]:
    lines = [Text(_shortened(label(row), width))]
    if needs_its_layer(row):
        operator = printable(f"  {row.get('operator') or ''} in ")
        lines.append(Text(operator + _shortened(printable(row["layer"]), width - cell_len(operator)), style="dim"))
    return lines


def _culprits(report: Report, most: int, width: int) -> list[RenderableType]:
    rows = culprits.culprits(report)[:most]
    if not rows:
        return []
    columns = [
        ["effect", *map(effect_in_words, rows)],
        ["cause", *(printable(row.get("cause") or "") for row in rows)],
        ["own dB", *(_figure(row, "own_sqnr") for row in rows)],
        ["SQNR", *map(decibels, rows)],
    ]
    if any(row.get("srmse") is not None for row in rows):
        columns.append(["SRMSE", *(_figure(row, "srmse") for row in rows)])
    headings, *cells = (
        "".join(f"  {column[line]:>{max(map(len, column))}}" for column in columns) for line in range(len(rows) + 1)
    )
    room = width - len(headings)
    lines: list[RenderableType] = [
        "",
        Text(set_cell_size("layers that move the output most", room) + headings, style="bold"),
    ]
    for row, figures in zip(rows, cells, strict=True):
        lines.append(Text(set_cell_size(_shortened(printable(row.get("layer") or ""), room), room) + figures))
        operator = printable(f"  {row.get('operator') or ''}: ")
        lines.append(Text(operator + _shortened(label(row), width - cell_len(operator)), style="dim"))
    return lines


def _inputs(report: Report, rows: list[Row], width: int) -> list[RenderableType]:
    columns = [
        [METRICS["activation_kl"][0], *(nats(row, "activation_kl") for row in rows)],
        [METRICS["activation_sqnr"][0], *(_figure(row, "activation_sqnr") for row in rows)],
    ]
    headings, *lines = zip(*columns, strict=True)
    worst = table("input of", *headings)
    for row, line in zip(rows, lines, strict=True):
        worst.add_row(Text(_shortened(label(row), width - _width_of(columns))), *line)
    return [Text(f"{findings.inputs_total(report)}. Those that suffer most", style="bold"), worst]


def _metric_columns(rows: list[Row], room: int) -> list[list[str]]:
    """Any type and predicted loss, SQNR, then as many of the others as fit."""
    optional = [
        ["type", *(printable(row.get("type") or "") for row in rows)],
        *([METRICS[key][0], *(nats(row, key) for row in rows)] for key in ("kl", COSINE_LOSS)),
    ]
    columns = [column for column in optional if any(column[1:])]
    columns.append(["SQNR", *map(decibels, rows)])
    for metric in (metric for metric in _DIFF_METRICS if any(row.get(metric) is not None for row in rows)):
        column = [METRICS[metric][0], *(_figure(row, metric) for row in rows)]
        if _width_of([*columns, column]) <= room:
            columns.append(column)
    return columns


def _figure(row: Row, metric: str) -> str:
    return "" if row.get(metric) is None else format(row[metric], _SPECS.get(metric, ".3g"))


def _remarks(report: Report, width: int) -> list[tuple[str, str]]:
    remarks = []
    if sentence := findings.nonfinite(report):
        remarks.append((sentence, "red"))
    if any(total.get("finite_sqnr") is not None for total in findings.scheme_totals(report)):
        remarks.append(("* Without those blocks.", "red"))
    if sentence := fallbacks_in_words(report):
        remarks.append((sentence, "yellow"))
    is_stored = all(row["kind"] == "tensor" for row in report.rows)
    for reason, names in findings.skipped_by_reason(report, label).items():
        line = f"Skipped {counted(len(names), 'tensor') if is_stored else len(names)}: {reason} ("
        room = max(width - len(line) - len(", ...)"), 12)
        # What only one side has is a finding, so it gets a second line.
        room += width - 20 if "only" in reason else 0
        shown = max([1, *(n for n in range(1, min(len(names), 20) + 1) if cell_len(", ".join(names[:n])) <= room)])
        listed = _shortened(", ".join(names[:shown]), room) + (", ..." if shown < len(names) else "")
        remarks.append((f"{line}{listed})", "yellow" if "only" in reason else "dim"))
    if sentence := harmless(report):
        remarks.append((sentence, "dim"))
    return remarks + [(note, "yellow") for note in report.notes]


def _width_of(columns: Sequence[Sequence[str]]) -> int:
    return sum(2 + max(map(len, column)) for column in columns)


def _shortened(name: str, width: int) -> str:
    """Cut from the front: names differ at their ends."""
    if cell_len(name) <= width:
        return name
    tail = name[-max(1, width - 3) :]
    while cell_len(tail) > max(2, width - 3):
        tail = tail[1:]
    return f"...{tail.lstrip('.')}"

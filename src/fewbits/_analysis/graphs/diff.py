"""Two graph models and some inputs in, a report out."""

import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from fewbits._analysis.graphs.built_up import BuiltUp, WholeModels, place_of
from fewbits._analysis.graphs.effects import Effects, TrialCounts, trial_counts
from fewbits._analysis.graphs.listing import Listing
from fewbits._analysis.graphs.probes import Probes
from fewbits._analysis.graphs.weights import Weight, check_related, compare_weights
from fewbits._analysis.output_errors import add_input_errors
from fewbits._analysis.pairing import Pairing, nothing_to_compare
from fewbits._engines.graphs.activations import Activation
from fewbits._engines.graphs.formats import open_graph
from fewbits._engines.graphs.graph import Values
from fewbits._engines.graphs.layer_trials import Layers
from fewbits._engines.graphs.paired_graphs import PairedGraphs
from fewbits._engines.graphs.sample_sources import open_samples
from fewbits._progress import Stage, announce, begin
from fewbits._report import Report, Row, finite_or_none

Progress = Callable[[int, int], object]

#: Effects and the whole model's error do not differ by this factor by chance.
_FAR_OFF = 4


def diff_graphs(
    reference: str | os.PathLike[str],
    actual: str | os.PathLike[str],
    inputs: Any,
    pairing: Pairing,
    probes: int | None,
    progress: Progress,
) -> Report:
    graphs = PairedGraphs(open_graph(reference), open_graph(actual), pairing.names)
    listing = Listing(graphs, pairing)
    if not listing.chosen:
        raise nothing_to_compare((os.fspath(reference), os.fspath(actual)), listing.skipped(BuiltUp()))
    samples, count = open_samples(inputs, graphs.inputs)
    weights = compare_weights(graphs)

    # Until samples have run, only the stages' shares of the time are known. A trial runs half of one model.
    whole_runs = 2 * max(count, 1)
    share = whole_runs / (whole_runs + len(graphs.pairs) * (probes or 1) / 2)
    announce("Comparing", {Stage.COMPARE: share, Stage.RANK: 1 - share}, 0, 0)
    begin(Stage.COMPARE)
    built_up, kept, counts = _run_whole(graphs, weights, samples, probes, lambda done: progress(done, max(done, count)))
    rows = {
        ours: _row(ours, listing, built_up, weights) for ours in listing.chosen if place_of(ours) in built_up.errors.of
    }
    if not rows:
        raise nothing_to_compare((os.fspath(reference), os.fspath(actual)), listing.skipped(built_up))

    begin(Stage.RANK)
    layers = Layers(graphs, [ours for ours in graphs.pairs if ours not in built_up.misshapen])
    tried = [layer for layer in layers.all if layer.ours in rows and layer.ours.is_real and layer.theirs.is_real]
    if tried:
        for layer, figures in zip(tried, Effects(layers, kept, progress).figures(tried, counts), strict=True):
            rows[layer.ours] |= figures

    listed = list(rows.values())
    flow = listing.flow()
    add_input_errors(listed, flow)
    return Report(
        source=graphs.reference.graph.label,
        actual=graphs.actual.graph.label,
        rows=listed,
        skipped=listing.skipped(built_up),
        differences=listing.differences(built_up),
        notes=_doubts(listed, kept.output_error(), has_all_layers=not (pairing.include or pairing.exclude)),
        graph=flow,
    )


def _run_whole(
    graphs: PairedGraphs,
    weights: dict[Activation, Weight],
    samples: Iterator[Values],
    probes: int | None,
    progress: Callable[[int], object],
) -> tuple[BuiltUp, Probes, TrialCounts]:
    first = next(samples, None)
    if first is None:
        raise ValueError("the inputs hold no sample")
    models = WholeModels(graphs)
    models.check_repeatable(first)
    check_related(graphs, weights, lambda: models.couples(first))

    outcomes = models.outcomes(itertools.chain([first], samples))
    first_outcome = next(outcomes)
    values = sum(compared.stats.count for compared in first_outcome.compared)
    counts = trial_counts(len(graphs.pairs), values, probes)
    kept = Probes(counts.leaders)
    built_up = BuiltUp()
    for outcome in itertools.chain([first_outcome], outcomes):
        built_up.add(outcome)
        kept.offer(outcome.sample, outcome.output_signal, outcome.output_noise)
        progress(kept.seen)
    return built_up, kept, counts


def _row(ours: Activation, listing: Listing, built_up: BuiltUp, weights: dict[Activation, Weight]) -> Row:
    row = built_up.errors.row(place_of(ours), "output", listing.graphs.pairs[ours].compared_form)
    row |= listing.description(ours)
    row["output_name"] = listing.output_names.get(ours)
    if not ours.is_real:
        row["is_labels"] = True
        # MPEIR would divide by the range of an array of ones.
        row["mpeir"] = row["max_error"]
    if ours in built_up.roundings:
        row["rounding_sqnr"] = finite_or_none(built_up.roundings[ours].sqnr)
    if weight := weights.get(ours):
        row["weight"] = weight.name
        row["weight_sqnr"] = None if weight.stats is None else finite_or_none(weight.stats.sqnr)
    return row


def _doubts(rows: list[Row], whole_error: float, *, has_all_layers: bool) -> list[str]:
    """Say so where the layers' effects are far from explaining the model's error."""
    effects = [row["effect"] for row in rows if "effect" in row]
    if not effects or None in effects or not math.isfinite(whole_error):
        return []
    if max(effects) > _FAR_OFF * whole_error > 0:
        return [
            "Alone, a layer moves the output much more than all do together. If the quantizer moved scales between "
            "layers, as equalization and SmoothQuant do, give the float model as it was after that step."
        ]
    if has_all_layers and _FAR_OFF * sum(effects) < whole_error:
        return ["The effects explain little of the output's error. It may come from rare samples: try more --probes."]
    return []

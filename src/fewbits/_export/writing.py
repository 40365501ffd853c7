"""The last stages of an export: write, verify and score, all in a folder that gets its name only afterwards."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.matrices import matrices_of
from fewbits._checkpoints.runtime_rounding import is_cache
from fewbits._checkpoints.workers import Workers
from fewbits._engines.opening import OnText
from fewbits._export import scoring, staging
from fewbits._export.loading import check_loading
from fewbits._export.options import ExportOptions, size_limit_of
from fewbits._export.rung import Rung
from fewbits._export.summary import Exported, count_values, kept_weights
from fewbits._planning.choosing import Choice
from fewbits._progress import Stage, begin
from fewbits._targets import contents
from fewbits._targets.contents import Slot, VerificationError
from fewbits._targets.copying import copy_file
from fewbits._targets.gguf.serving import with_context
from fewbits._targets.layout import Layout
from fewbits._targets.provenance import Figures


class Place(NamedTuple):
    """Where one rung goes."""

    destination: Path
    #: A file to copy beside it. Both get their names, or neither does.
    projector: Path | None = None
    #: The folder that keeps the original's logits from one rung's score to the next.
    record: Path | None = None


class Written(NamedTuple):
    exported: Exported
    #: As the export states them.
    figures: Figures


def write(rung: Rung, tensors: Checkpoint, engine: OnText | None, place: Place, options: ExportOptions) -> Written:
    """`tensors` are the layout's, or what calibration made of them. With an `engine`, the result is scored."""
    choice = rung.choice
    layout = rung.layout
    projector = place.projector
    weights = layout.quantized(rung.encodings, tensors)
    nbytes = sum(layout.file_sizes(weights).values())
    size_limit = size_limit_of(rung.request)
    if size_limit is not None and nbytes > size_limit:
        raise VerificationError(f"calibration widened some scales, to {nbytes:,} bytes in all; give a larger size")

    architecture = choice.model.target.architecture
    quantized = [tensor for tensor in weights.tensors if tensor.encoding]
    quantized_values = sum(math.prod(tensor.shape) for tensor in quantized)
    all_values = count_values(weights, architecture)
    overall_bits = 8 * sum(map(layout.tensor_bytes, weights.tensors)) / all_values
    adapters_fit = not _has_folded_scales(layout.tensors, tensors)
    figures: dict[str, float | str] = {"bits_per_value": overall_bits, "quantized_share": quantized_values / all_values}
    if not adapters_fit:
        figures["adapters"] = "do not fit: channel scales were folded"

    files = None if options.kind.is_folder else list(layout.files)
    if files and projector:
        files.append(options.projector_path.name)
    with staging.staged(place.destination, files) as stage:
        begin(Stage.WRITE)
        if projector:
            copy_file(projector, stage / options.projector_path.name)
        slots, notes = layout.start_files(weights, stage)
        with staging.flushing_meanwhile(stage):
            checksums = _write_tensors(tensors, weights, slots, options.workers)

            begin(Stage.VERIFY)
            written = _read_back(layout, stage)
            _verify_tensors(tensors, weights, written, slots, checksums, options.workers)
        begin(Stage.LOAD)
        loading = check_loading(layout, stage, options.kind)

        scored = None
        if engine is not None:
            changed = {name: written[name] for name in weights if weights[name] is not layout.tensors[name]}
            staged = scoring.Staged(layout, stage, changed, loading, place.record)
            scored = scoring.score(engine, choice, staged, options)
        if scored is not None:
            figures.update(scored.figures)

        # What is slow to reach the disk must be there before anything looks complete.
        staging.flush(stage)
        layout.complete(weights, stage, rung.recipe, figures, loading)

    inputs = [scheme.name for site, scheme in layout.activations.items() if not is_cache(site)]
    serving = layout.serving
    if serving and choice.memory:
        serving = with_context(serving, choice.memory.tokens)
    exported = Exported(
        path=place.destination.with_name(files[0]) if files else place.destination,
        nbytes=nbytes,
        memory=choice.memory,
        projector=options.projector_path if projector else None,
        tensors=len(quantized),
        bits=8 * sum(map(layout.quantized_bytes, quantized)) / quantized_values if quantized else overall_bits,
        share=quantized_values / all_values,
        overall_bits=overall_bits,
        kept=kept_weights(weights, architecture, _reasons_by_matrix(choice)),
        activations=dict(Counter(inputs)),
        kv_cache="fp8" if any(map(is_cache, layout.activations)) else None,
        adapters_fit=adapters_fit,
        loading=loading,
        serving=serving,
        score=scored.score if scored else None,
        scored_on=scored.text if scored else None,
        scored_in=scored.engine if scored else None,
        notes=notes,
    )
    return Written(exported, figures)


def _write_tensors(
    tensors: Checkpoint, weights: Checkpoint, slots: Mapping[str, Slot], workers: Workers
) -> dict[str, contents.Checksums]:
    tasks = [((name,), weights[name].encoding, slots[name]) for name in weights]
    return dict(zip(weights, workers.run(contents.write, [tensors], tasks), strict=True))


def _read_back(layout: Layout, stage: Path) -> Checkpoint:
    try:
        return layout.read_back(stage)
    except ValueError as error:
        raise VerificationError(f"the export cannot be read back, so nothing was written: {error}") from None


def _verify_tensors(
    tensors: Checkpoint,
    weights: Checkpoint,
    written: Checkpoint,
    slots: Mapping[str, Slot],
    checksums: Mapping[str, contents.Checksums],
    workers: Workers,
) -> None:
    tasks = [((name, name), weights[name].encoding, checksums[name], slots[name].tolerance) for name in weights]
    workers.run(contents.verify, [tensors, written], tasks)


def _has_folded_scales(before: Checkpoint, after: Checkpoint) -> bool:
    """Every layer with a fold has one into a norm, which nothing else changes."""
    norms = (tensor for tensor in before.tensors if len(tensor.shape) == 1 and tensor.name.endswith(".weight"))
    return any(after[norm.name] is not norm for norm in norms)


def _reasons_by_matrix(choice: Choice) -> dict[str, str]:
    """Give each kept weight's reason under every name that a layout may have for it."""
    source = choice.model.source
    architecture = choice.model.target.architecture
    reasons: dict[str, str] = {}
    for name, reason in choice.kept.items():
        reasons |= dict.fromkeys([name, *matrices_of(source[name], architecture)], reason)
    return reasons

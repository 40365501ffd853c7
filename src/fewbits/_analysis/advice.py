"""What to ship: for each runtime a ladder of files, one of which is recommended. The result is plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from fewbits._analysis.commands import quantize_command
from fewbits._analysis.ladders import Ladder, first_good_rung, least_lossy_rung, rule_in_words
from fewbits._analysis.rungs import (
    Offer,
    checked_choice,
    offers_for,
    on_kept_weights,
    rung_figures,
    weight_costs,
    worst_tensors,
)
from fewbits._analysis.weights import Options
from fewbits._architectures import Role
from fewbits._checkpoints import Checkpoint
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.llama_cpp.sensitivity import Sensitivity
from fewbits._engines.opening import OnText, could_write_text
from fewbits._planning.candidates import Menus, menus_of
from fewbits._planning.losses import Losses, kl_from_sensitivities, losses_from_kl, losses_from_noise, predict_kl
from fewbits._planning.request import Selection
from fewbits._report import Row
from fewbits._targets.gguf.needs_converter import NeedsConverterError, check_family_is_ours, commands_for_converter
from fewbits._targets.model import ConfigMismatchError, TargetModel
from fewbits._targets.opening import check_exportable, model_for
from fewbits._targets.registry import TARGETS
from fewbits._targets.scanning import largest_magnitudes
from fewbits._targets.target import Output

if TYPE_CHECKING:
    from fewbits._checkpoints.files.gguf.imatrix import Imatrix

#: A file must be at most this share of a quantized source's size to be worth a second rounding.
_WORTH_REQUANTIZING = 0.95


class Guidance(NamedTuple):
    """What the analysis was given besides its `Options`, and what it has found."""

    #: The options with which `quantize` does as the analysis did.
    flags: Sequence[str]
    imatrix: Imatrix | None
    #: The model on its text.
    engine: OnText | None
    #: Of a GGUF on text.
    sensitivities: Mapping[str, Sensitivity] | None
    #: The largest magnitudes of the finite tensors that were measured.
    largest: Mapping[str, float]


@dataclass
class _Runtime:
    """A ladder while it is planned. Without a `model`, the `reason` says why the source cannot go there."""

    ladder: Ladder
    model: TargetModel | None = None
    reason: str | None = None
    offers: list[Offer] = field(default_factory=list)
    #: By name: why a rung is left out.
    refusals: dict[str, str] = field(default_factory=dict)
    #: Whether the `reason` is that the tensors do not fit the config.
    doubts_source: bool = False


def is_model(checkpoint: Checkpoint) -> bool:
    """Tell it from loose arrays and graphs, which no runtime here would load whatever their schemes."""
    return checkpoint.gguf is not None or "model_type" in checkpoint.config


def advise(checkpoint: Checkpoint, ladders: Sequence[Ladder], options: Options, guidance: Guidance) -> dict[str, Any]:
    """Return `Report.advice`."""
    # An export rounds decoded weights to the model's dtype, so those are read again.
    largest = {} if checkpoint.is_quantized else dict(guidance.largest)
    try:
        check_exportable(checkpoint)
    except (ValueError, OSError) as error:
        runtimes = [_Runtime(ladder, reason=str(error)) for ladder in ladders]
    else:
        runtimes = [_opened(checkpoint, ladder, options, guidance, largest) for ladder in ladders]

    # One pass over the text serves all the runtimes.
    menus = menus_of(*(offer.candidates for runtime in runtimes for offer in runtime.offers))
    predicted = _predicted_losses(checkpoint, menus, options, guidance)

    # A loader is slow to import, so it is asked only about a source that looks damaged.
    asks_loader = any(runtime.doubts_source for runtime in runtimes)
    entries = []
    for runtime in runtimes:
        entry = {"target": runtime.ladder.target, "runtime": runtime.ladder.runtime}
        entry |= _planned(checkpoint, runtime, predicted, largest, options, guidance, asks_loader=asks_loader)
        entries.append(entry)

    with_rungs = [ladder for ladder, entry in zip(ladders, entries, strict=True) if entry["rungs"]]
    # --text is refused beside an imatrix.
    could_take_text = guidance.imatrix is None and could_write_text(checkpoint)
    rule = rule_in_words(with_rungs, has_kl=_predicts_kl(guidance), could_take_text=could_take_text)
    return {"rule": rule, "ladders": entries}


def _predicts_kl(guidance: Guidance) -> bool:
    """The rule's limit on the KL says nothing of embeddings, so those are judged by their weights' error."""
    if isinstance(guidance.engine, GgufOnText):
        return not guidance.engine.file.embeds
    return guidance.engine is not None


def _predicted_losses(checkpoint: Checkpoint, menus: Menus, options: Options, guidance: Guidance) -> Losses | None:
    if guidance.engine is None or not _predicts_kl(guidance) or not menus:
        return None
    if guidance.sensitivities is not None:
        return losses_from_kl(checkpoint, menus, kl_from_sensitivities(checkpoint, menus, guidance.sensitivities))
    by_weight = predict_kl(
        guidance.engine,
        checkpoint,
        menus,
        samples=len(guidance.engine.samples.tokens),
        seed=options.seed,
        will_calibrate=True,
        progress=options.workers.progress,
    )
    return losses_from_kl(checkpoint, menus, by_weight)


def _opened(
    checkpoint: Checkpoint, ladder: Ladder, options: Options, guidance: Guidance, largest: dict[str, float]
) -> _Runtime:
    """Go as far as `quantize` does before it needs losses. This adds what it scans to `largest`."""
    kind = TARGETS[ladder.target]
    if checkpoint.gguf is not None and not kind.takes_gguf:
        return _Runtime(ladder, reason="this is a GGUF. Analyze the original model.")
    has_text = guidance.engine is not None
    output = Output(f"model{kind.suffix}", imatrix=guidance.imatrix)
    # Looking up a family that has no record imports transformers, which takes seconds. A dense model's names say
    # enough, but only transformers knows how it loads experts.
    has_experts = any(checkpoint.architecture.role(name) is Role.EXPERT for name in checkpoint)
    try:
        if checkpoint.gguf is None and kind.takes_gguf:
            check_family_is_ours(checkpoint)
        if doubt := kind.why_not_advised(checkpoint):
            return _Runtime(ladder, reason=doubt)
        model = model_for(checkpoint, kind, output, inspect=has_text or has_experts)
        largest |= largest_magnitudes(model.matrices, model.target.architecture, options.workers, known=largest)
    except NeedsConverterError as error:
        return _Runtime(ladder, reason=_through_converter(error.cause, checkpoint, guidance))
    except (ValueError, OSError, ImportError) as error:
        return _Runtime(ladder, reason=str(error), doubts_source=isinstance(error, ConfigMismatchError))
    selection = Selection(
        options.include, options.exclude, calibrates=has_text, in_imatrix=frozenset(options.importance)
    )
    offers, refusals = offers_for(model, ladder.names, selection, largest)
    return _Runtime(ladder, model, None, offers, refusals)


def _through_converter(cause: str, checkpoint: Checkpoint, guidance: Guidance) -> str:
    """Its GGUF has other tensors than were measured, so no size is known, and the commonest preset stands in."""
    commands, folder = commands_for_converter()
    quantize = quantize_command(checkpoint.label, [*guidance.flags, "--llama-cpp", folder], "Q4_K_M", ".gguf")
    return f"{cause}. Quantize it through llama.cpp's converter: {commands} && {quantize}"


def _planned(
    checkpoint: Checkpoint,
    runtime: _Runtime,
    predicted: Losses | None,
    largest: Mapping[str, float],
    options: Options,
    guidance: Guidance,
    *,
    asks_loader: bool,
) -> Row:
    model = runtime.model
    if model is None or not runtime.offers:
        return _nothing_recommended(runtime.reason or next(iter(runtime.refusals.values())))
    menus = menus_of(*(offer.candidates for offer in runtime.offers))
    losses = predicted or losses_from_noise(model, menus, options.importance, options.workers)

    choices = {}
    refusals = dict(runtime.refusals)
    for offer in runtime.offers:
        try:
            choices[offer.name] = checked_choice(model, offer, losses, largest, asks_loader=asks_loader)
        except ValueError as error:
            refusals[offer.name] = str(error)
    # In the ladder's order: the reason of its plainest rung is most likely the model's own.
    refusals = {name: refusals[name] for name in runtime.ladder.names if name in refusals}
    if not choices:
        return _nothing_recommended(next(iter(refusals.values())))

    costs = weight_costs(model, options.importance)
    rungs = []
    for name, choice in choices.items():
        command = quantize_command(checkpoint.label, guidance.flags, name, model.target.suffix)
        rungs.append({"name": name, **rung_figures(choice, costs), "command": command})
    rungs.sort(key=lambda rung: rung["bytes"])

    notes = [f"No {name}: {reason}" for name, reason in refusals.items()]
    if checkpoint.is_quantized and model.target.is_own_kind(checkpoint):
        source_bytes = sum(file.stat().st_size for file in checkpoint.files)
        rungs = [rung for rung in rungs if rung["bytes"] <= _WORTH_REQUANTIZING * source_bytes]
        best = first_good_rung(runtime.ladder, rungs)
    else:
        best = first_good_rung(runtime.ladder, rungs) or least_lossy_rung(rungs)
    if checkpoint.is_quantized and rungs:
        notes.append("The source is already quantized, and these errors add to its own. The original would do better.")
    if best is None:
        reason = "it is already quantized, and no smaller file is good enough. Ship it as it is."
        return _nothing_recommended(reason) | {"rungs": rungs, "notes": notes}
    if note := on_kept_weights(best["name"], choices[best["name"]]):
        notes.append(note)
    worst = worst_tensors(choices[best["name"]], losses)
    return {"recommended": best["name"], "reason": None, "rungs": rungs, "worst": worst, "notes": notes}


def _nothing_recommended(reason: str) -> Row:
    return {"recommended": None, "reason": reason, "rungs": [], "worst": [], "notes": []}

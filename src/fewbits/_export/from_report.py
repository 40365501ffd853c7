"""The public `plan`: the planner, with the schemes and the losses of a report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from fewbits._checkpoints import Checkpoint, Tensor, open_source
from fewbits._checkpoints.selection import FEW_DIMENSIONS, Globs, as_globs
from fewbits._export.context import checked_context, memory_for
from fewbits._formats import Scheme, activations_named, as_scheme
from fewbits._planning import Plan
from fewbits._planning.activations import ActivationOptions
from fewbits._planning.candidates import Menus, candidates, menus_of
from fewbits._planning.choosing import choose
from fewbits._planning.globs import resolved_globs
from fewbits._planning.inputs import planned_inputs, with_typical_kl
from fewbits._planning.losses import Losses, priors_of
from fewbits._planning.priors import for_few_bits
from fewbits._planning.request import BitBudget, Budget, KlBudget, Selection, SizeBudget, tensor_types_from
from fewbits._planning.weights import left_out_by_globs
from fewbits._report import Report, Row
from fewbits._targets.model import Outline
from fewbits._targets.opening import check_exportable, model_for
from fewbits._targets.registry import TARGETS, target_named
from fewbits._targets.target import Output, Target
from fewbits._words import bytes_in


def plan(
    report: Report,
    *,
    bits: float | None = None,
    size: int | str | None = None,
    context: int | None = None,
    max_kl: float | None = None,
    target: str | None = None,
    tensor_types: Mapping[str, str | Scheme] | None = None,
    include: Globs = None,
    exclude: Globs = None,
) -> Plan:
    """Choose one of the report's schemes for each tensor, as `export` does for a budget.

    It goes by predicted KL if the report has that. Otherwise it goes by noise, times what such a tensor usually costs.

    Args:
        bits: the most bits a value, scales counted, as a mean over the tensors that are quantized.
        size: instead, the most bytes of the whole output, such as "4.5GB". The model must still be where the report
            says, since its tokenizer counts too.
        context: a number of tokens. `size` then counts memory: a GGUF, and the cache and buffers that llama.cpp
            needs for them.
        max_kl: instead, the smallest plan whose predicted KL is at most this. The prediction is without calibration.
        target: "compressed-tensors", "gguf" or "mlx". By default, the one that holds the most of the report's schemes.
        tensor_types: by glob, a scheme for the weights that it matches. The others' are chosen within what that leaves.
        include, exclude: globs on the names of tensors or modules. Only what `include` matches is quantized. A glob
            that matches no projection takes weights that are usually kept: `["*", "*embed*"]` adds the embedding.
    """
    if not isinstance(report, Report):
        raise TypeError(f"plan takes a Report, from analyze or Report.load, not {type(report).__name__}")
    budget = _budget_from(bits, size, max_kl)
    if report.actual is not None:
        raise ValueError("this report is a diff; a plan needs one from analyze")
    rows = [row for row in report.rows if row["kind"] == "tensor" and row.get("scheme")]
    kind = _likeliest_target(report, rows, context) if target is None else target_named(target)
    context = checked_context(context, kind, has_size=size is not None)
    model = _model_of(report, rows, kind, needs_files=isinstance(budget, SizeBudget))
    if context is not None and isinstance(budget, SizeBudget):
        budget = replace(budget, memory=memory_for(model, context))

    selection = Selection(
        as_globs(include, "include"), as_globs(exclude, "exclude"), tensor_types_from(tensor_types, kind)
    )
    for glob, tensor_type in selection.tensor_types.items():
        if not isinstance(tensor_type, Scheme):
            raise ValueError(f"a plan holds no conversion to {tensor_type.name}: keep {glob!r} with --exclude")
    rows = _usable_rows(rows, model, resolved_globs(model, selection))
    inputs = planned_inputs(rows, report.activations, model.target)
    planned = {name: activations_named(scheme) if scheme else None for name, scheme in inputs.activations.items()}
    selection = selection._replace(activations=ActivationOptions(planned=planned))
    if isinstance(budget, KlBudget):
        budget = replace(budget, of_activations=inputs.kl)

    losses = _losses_in(inputs.rows, model)
    offered = {name: list(by_scheme) for name, by_scheme in losses.by_tensor.items()}
    found = candidates(model, budget, selection, offered=offered)
    choice = choose(found, budget, _with_estimates(losses, menus_of(found)))

    chosen = choice.plan()
    # An export checks that every projection is listed, and those that the analysis skipped may be among them.
    skipped = [entry["name"] for entry in report.skipped if entry["reason"] != FEW_DIMENSIONS]
    return replace(
        chosen,
        schemes=chosen.schemes | {name: None for name in skipped if name not in chosen.schemes},
        activations={name: scheme for name, scheme in inputs.activations.items() if name in choice.schemes},
        kl=None if choice.kl is None else choice.kl + inputs.kl,
    )


def _budget_from(bits: float | None, size: int | str | None, max_kl: float | None) -> Budget:
    budgets: list[Budget] = []
    if bits is not None:
        budgets.append(BitBudget(bits))
    if size is not None:
        budgets.append(SizeBudget(bytes_in(size, "size")))
    if max_kl is not None:
        budgets.append(KlBudget(max_kl))
    if len(budgets) != 1:
        raise ValueError("give either bits or max_kl, or else size")
    return budgets[0]


def _likeliest_target(report: Report, rows: Sequence[Row], context: int | None) -> type[Target]:
    schemes = {as_scheme(row["scheme"]) for row in rows}
    kinds = [kind for kind in TARGETS.values() if kind.takes_gguf or not _is_of_a_gguf(report)]
    if context is not None:
        kinds = [kind for kind in kinds if kind.counts_context]
    return max(kinds, key=lambda kind: len([each for each in schemes if not kind.why_scheme_unsupported(each)]))


def _is_of_a_gguf(report: Report) -> bool:
    return report.source.partition("@")[0].lower().endswith(".gguf")


def _model_of(report: Report, rows: Sequence[Row], kind: type[Target], *, needs_files: bool) -> Outline:
    """Open the model, so that the plan is the one that `export` would make. Without it, the report must do."""
    if not needs_files and not _is_at_hand(report):
        return _outline_of(report, rows, kind)
    try:
        checkpoint = open_source(report.source, whole_model=True, check_outline=kind.check_config)
        check_exportable(checkpoint)
        model = model_for(checkpoint, kind, Output(Path(report.source).name))
        _check_is_the_same(model.source, rows)
    except (OSError, ValueError) as error:
        if not needs_files:
            return _outline_of(report, rows, kind)
        if isinstance(error, ValueError):
            raise
        raise ValueError(
            f"a size counts the tokenizer and the headers too, so the plan needs the model: {error}"
        ) from None
    return model


def _is_at_hand(report: Report) -> bool:
    """Tell whether the model is on this machine. A plan for bits is not worth a download."""
    if report.revision is None:
        return os.path.exists(os.path.expanduser(report.source))
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(report.source.partition("@")[0], "config.json", revision=report.revision)
    except ValueError:  # The source names a file in a repository.
        return False
    return isinstance(cached, str)


def _check_is_the_same(source: Checkpoint, rows: Sequence[Row]) -> None:
    for row in rows:
        name = row["name"]
        if name in source and source[name].shape != tuple(row["shape"]):
            raise ValueError(f"the report is of another model: {source.label} has {name} of shape {source[name].shape}")


def _outline_of(report: Report, rows: Sequence[Row], kind: type[Target]) -> Outline:
    tensors = {entry["name"]: Tensor(entry["name"], (), "float32", _unreadable) for entry in report.skipped}
    for row in rows:
        tensors[row["name"]] = Tensor(row["name"], tuple(row["shape"]), str(row.get("dtype")), _unreadable)
    # A report does not say whether the head is tied. It is safe to treat it so.
    config = {"model_type": report.model_type, "tie_word_embeddings": True}
    source = Checkpoint(report.source, list(tensors.values()), config, gguf={} if _is_of_a_gguf(report) else None)
    return Outline(source, kind.for_source(source, source.architecture), stored_bytes=report.source_bytes)


def _unreadable() -> NoReturn:
    raise ValueError("a report does not hold its tensors' values")


def _usable_rows(rows: Sequence[Row], model: Outline, selection: Selection) -> list[Row]:
    """Return the rows of the selected tensors that were measured as the target would store them."""
    left_out = left_out_by_globs(model, selection)
    usable = []
    refusal = f"the report of {model.source.label} has no projection left to quantize"
    for row in rows:
        name = row["name"]
        if name in left_out or name not in model.source or not model.writes(name):
            continue
        if row["nonfinite"]:
            raise ValueError(f"the report found NaN or infinity in {name}, so the model cannot be quantized")
        last_axis = len(row["shape"]) - 1
        input_axis = last_axis - 1 if model.target.architecture.is_transposed(name) else last_axis
        if row.get("axis", input_axis) in (input_axis, last_axis):
            usable.append(row)
        else:
            refusal = f"{model.target.name} holds blocks along rows, and the report's run along axis {row['axis']}"
    if not usable:
        raise ValueError(refusal)
    return usable


def _losses_in(rows: list[Row], model: Outline) -> Losses:
    rows = with_typical_kl(rows, model.target.architecture)
    priors = priors_of(model)

    def by_prior(row: Row) -> float:
        role = model.target.architecture.role(row["name"])
        return priors[row["name"]] * for_few_bits(role, as_scheme(row["scheme"])) * _noise_in(row)

    # A tensor without a predicted KL, as the embedding may be, gets its usual share beside the others.
    predicted = [row for row in rows if row.get("kl") is not None]
    expected = sum(by_prior(row) for row in predicted)
    kl_per_unit = sum(row["kl"] for row in predicted) / expected if expected else 1.0
    losses: dict[str, dict[Scheme, float]] = {}
    for row in rows:
        loss = kl_per_unit * by_prior(row) if row.get("kl") is None else row["kl"]
        losses.setdefault(row["name"], {})[as_scheme(row["scheme"])] = loss
    return Losses(losses, is_kl=bool(predicted), noise={})


def _with_estimates(losses: Losses, menus: Menus) -> Losses:
    """Estimate the loss of a pinned scheme that the report lacks from the nearest one. A bit more leaves a quarter."""
    by_tensor = {name: dict(losses.by_tensor.get(name, {})) for name in menus}
    for name, measured in by_tensor.items():
        for scheme in menus[name]:
            distances = {other: abs(other.format.bits - scheme.format.bits) for other in measured}
            if not distances:
                measured[scheme] = 0.0
            elif scheme not in measured:
                nearest = min(distances, key=distances.__getitem__)
                measured[scheme] = measured[nearest] * 4 ** (nearest.format.bits - scheme.format.bits)
    return losses._replace(by_tensor=by_tensor)


def _noise_in(row: Row) -> float:
    """Return the squared error over the signal, weighted by an imatrix if the report had one."""
    if row["exact"]:
        return 0.0
    decibels = max(row.get("weighted_sqnr") or row["sqnr"] or 0, -300)
    return float(10 ** (-decibels / 10))

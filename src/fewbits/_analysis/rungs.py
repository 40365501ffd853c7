"""A ladder's rungs: each is planned as `quantize` plans it, and refused where that would be. Nothing is written."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fewbits._ops.slabs import Importance
from fewbits._planning.activations import activation_options
from fewbits._planning.candidates import Candidates, candidates
from fewbits._planning.choosing import Choice, choose
from fewbits._planning.losses import Losses, priors_of
from fewbits._planning.noise import sink_ratio
from fewbits._planning.priors import for_sink
from fewbits._planning.request import Budget, Request, Selection, request_from
from fewbits._planning.weights import weights_to_quantize
from fewbits._report import Row
from fewbits._targets.encodings import encodings_for
from fewbits._targets.model import Outline, TargetModel

_MOST_WORST = 5


class Offer(NamedTuple):
    """What `quantize -f NAME` asks for, and what the planner may choose from."""

    name: str
    request: Request
    candidates: Candidates


def offers_for(
    model: TargetModel, names: Sequence[str], selection: Selection, largest: Mapping[str, float]
) -> tuple[list[Offer], dict[str, str]]:
    """Return the offers, and why each of the other names is refused. `largest` has each matrix's largest magnitude."""
    offers = []
    refusals = {}
    of_budgets = None
    for name in names:
        try:
            request = request_from(name, None, None, type(model.target))
            if isinstance(request, Budget):
                found = of_budgets = of_budgets or candidates(model, request, selection, scanned=largest)
            else:
                found = _candidates_of_one_scheme(model, request, selection)
        except ValueError as error:
            refusals[name] = str(error)
        else:
            offers.append(Offer(name, request, found))
    return offers, refusals


def _candidates_of_one_scheme(model: TargetModel, request: Request, selection: Selection) -> Candidates:
    """A preset may have the runtime round inputs too, which bears on what it can hold."""
    activations = activation_options(None, None, request, type(model.target), has_text=selection.calibrates)
    if activations.input_schemes:
        model = model.with_rounded_inputs()
    return candidates(model, request, selection._replace(activations=activations))


def checked_choice(
    model: TargetModel, offer: Offer, losses: Losses, largest: Mapping[str, float], *, asks_loader: bool
) -> Choice:
    """Raise ValueError if the export would be refused, or if its runtime would not load it.

    With `asks_loader`, the tensors' names and shapes are also tried in the runtime's loader, which takes seconds.
    """
    choice = choose(offer.candidates, offer.request, losses)
    layout = model.layout(choice.assignment)
    if layout.serving.command is None:
        raise ValueError(layout.serving.detail)
    # This refuses weights that the schemes' scales cannot follow.
    encodings = encodings_for(
        layout.schemes,
        largest,
        target=model.target,
        without_tensor_scale=layout.without_tensor_scale,
        importance={},
        seed=0,
        device=None,
        calibrating=offer.candidates.selection.calibrates,
    )
    if asks_loader:
        layout.dry_run_load(layout.quantized(encodings))
    return choice


def weight_costs(model: TargetModel, importance: Mapping[str, Importance]) -> dict[str, float]:
    """Return what a unit of relative error costs in each of the model's weights, whether or not a rung rounds it."""
    priors = priors_of(model)
    weights = weights_to_quantize(model, Selection(), embedding_and_head=True)
    names = [tensor.name for tensor in weights if model.writes(tensor.name)]
    return {name: priors[name] * for_sink(sink_ratio(name, importance.get(name))) for name in names}


def rung_figures(choice: Choice, costs: Mapping[str, float]) -> Row:
    """A weight that is kept counts with no error, so that the rungs of all runtimes can be compared."""
    error = None
    if choice.kl is None:
        error = math.sqrt(sum(choice.losses.values()) / (sum(costs.values()) or 1))
    return {
        "bytes": choice.nbytes,
        "bits": 8 * choice.nbytes / _written_values(choice.model),
        "error": error,
        "kl": choice.kl,
        "types": _shares_of_types(choice, list(costs)),
    }


def worst_tensors(choice: Choice, losses: Losses) -> list[Row]:
    total = sum(choice.losses.values())
    lossy = [name for name, loss in choice.losses.items() if loss > 0]
    lossy.sort(key=lambda name: -choice.losses[name])
    worst = []
    for name in lossy[:_MOST_WORST]:
        scheme = choice.schemes[name]
        loss = choice.losses[name]
        entry: Row = {"name": name, "type": scheme.format.name, "share": loss / total, "error": None, "kl": None}
        if losses.is_kl:
            entry["kl"] = loss
        else:
            entry["error"] = math.sqrt(losses.noise[name][scheme])
        worst.append(entry)
    return worst


def on_kept_weights(name: str, choice: Choice) -> str | None:
    """Say why most of the model is not quantized, if that is so."""
    source = choice.model.source
    kept = Counter[str]()
    for tensor, reason in choice.kept.items():
        if choice.model.writes(tensor):
            kept[reason] += math.prod(source[tensor].shape)
    share = kept.total() / _written_values(choice.model)
    if share <= 0.5:
        return None
    ((reason, _),) = kept.most_common(1)
    return f"{name} leaves {share:.0%} of the weights unquantized: {reason}."


def _written_values(model: Outline) -> int:
    return sum(math.prod(tensor.shape) for tensor in model.source.tensors if model.writes(tensor.name))


def _shares_of_types(choice: Choice, weights: Sequence[str]) -> dict[str, float]:
    values = Counter[str]()
    for name in dict.fromkeys([*weights, *choice.schemes]):
        tensor = choice.model.source[name]
        if name in choice.schemes:
            type_name = choice.schemes[name].format.name
        elif name in choice.assignment.dtypes:
            type_name = choice.assignment.dtypes[name].name
        else:
            type_name = "as stored"
        values[type_name] += math.prod(tensor.shape)
    return {type_name: count / values.total() for type_name, count in values.most_common()}

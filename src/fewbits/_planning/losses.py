"""The planner's second step: what each weight would cost the model in each of its schemes."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from fewbits._architectures import Role
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.axes import input_axes
from fewbits._checkpoints.tensor import have_equal_values
from fewbits._checkpoints.workers import Workers
from fewbits._engines.llama_cpp.opening import GgufOnText
from fewbits._engines.llama_cpp.sensitivity import Sensitivity, measured_sensitivities
from fewbits._engines.opening import OnText
from fewbits._formats import Scheme
from fewbits._formats.records import SUPER_BLOCK
from fewbits._ops.slabs import Importance
from fewbits._planning.candidates import Menus
from fewbits._planning.noise import relative_noise, sink_ratio
from fewbits._planning.priors import for_few_bits, for_sink, sensitivities
from fewbits._progress import Stage, begin
from fewbits._targets.encodings import seed_for
from fewbits._targets.model import Outline

if TYPE_CHECKING:
    from fewbits._engines.transformers.backward import LayerWatcher

ByWeight = Mapping[str, Mapping[Scheme, float]]

#: A file runs on CPUs and on GPUs, so what it loses only on a CPU counts half.
_SHARE_ON_CPUS = 0.5


class Losses(NamedTuple):
    """The losses of different weights add up."""

    by_tensor: ByWeight
    #: Whether they are predicted KL, in nats per token. Otherwise only their ratios mean anything.
    is_kl: bool
    #: If they come from noise: the squared error over the signal, before any prior.
    noise: ByWeight


def losses_from_noise(model: Outline, menus: Menus, importance: Mapping[str, Importance], workers: Workers) -> Losses:
    """Measure each weight's relative error on a sample of its rows, and multiply it by what such weights usually cost.

    `importance` comes from an imatrix, and may be empty. The rows are always the same ones.
    """
    begin(Stage.MEASURE)
    results = _noise_of(model.source, menus, importance, workers)

    priors = priors_of(model)
    noise = {}
    losses = {}
    for name, found in results.items():
        factor = priors[name] * for_sink(sink_ratio(name, importance.get(name)))
        noise[name] = dict(zip(menus[name], found, strict=True))
        role = model.target.architecture.role(name)
        losses[name] = {scheme: factor * for_few_bits(role, scheme) * ratio for scheme, ratio in noise[name].items()}
    return Losses(losses, is_kl=False, noise=noise)


def _noise_of(
    source: Checkpoint, menus: Menus, importance: Mapping[str, Importance], workers: Workers
) -> dict[str, list[float]]:
    axes = input_axes(source, [source[name] for name in menus], None)
    tasks = [((name,), menus[name], axis, importance.get(name)) for name, axis in zip(menus, axes, strict=True)]
    return dict(zip(menus, workers.run(relative_noise, [source], tasks), strict=True))


def priors_of(model: Outline) -> dict[str, float]:
    """Return what a unit of relative error usually costs in each tensor that is written."""
    shapes = {tensor.name: tensor.shape for tensor in model.source.tensors if model.writes(tensor.name)}
    priors = dict.fromkeys(model.source, 0.0)
    return priors | sensitivities(shapes, model.target.architecture)


def predict_kl(
    engine: OnText,
    source: Checkpoint,
    menus: Menus,
    *,
    samples: int,
    seed: int,
    will_calibrate: bool,
    progress: Callable[[int, int], object],
    watch: LayerWatcher | None = None,
) -> dict[str, list[float]]:
    """Run the model on the first `samples`. Return the KL of each weight that the text reached, in its menu's order.

    `watch` takes more from the backward pass, which only a folder has.
    """
    if isinstance(engine, GgufOnText):
        measured = measured_sensitivities(
            engine, menus.keys(), samples=samples, seed=seed, will_calibrate=will_calibrate, progress=progress
        )
        return kl_from_sensitivities(source, menus, measured)

    from fewbits._engines.transformers import sensitivity

    quick_menus = {name: _without_lattices(menu) for name, menu in menus.items()}
    axes = input_axes(source, [source[name] for name in menus], None)
    weights = {
        name: sensitivity.AsAnalyzed(axis or 0, seed_for(name, seed), quick_menus[name])
        for name, axis in zip(menus, axes, strict=True)
    }
    head = engine.stream.head_name
    embedding = engine.stream.embedding_name
    # A stored copy of a tied head is not written, so the embedding's error is the head's too.
    is_head_a_copy = embedding in menus and head not in menus and _is_copy(source, head, embedding)
    if is_head_a_copy:
        weights[head] = weights[embedding]
    tokens = engine.samples.tokens[:samples]
    predicted = sensitivity.predicted_kl(
        engine.stream,
        tokens,
        weights,
        seed,
        engine.scratch,
        progress,
        with_embedding_and_head=True,
        will_calibrate=will_calibrate,
        watch=watch,
    )
    if is_head_a_copy:
        predicted[embedding] = [sum(both) for both in zip(predicted[embedding], predicted.pop(head), strict=True)]
    known = {name: dict(zip(quick_menus[name], kls, strict=True)) for name, kls in predicted.items()}
    return _with_lattices(source, menus, known)


def _is_copy(source: Checkpoint, name: str | None, original: str) -> bool:
    if name is None or name not in source:
        return False
    return source[name].shape == source[original].shape and have_equal_values(source[name], source[original])


def _without_lattices(menu: Sequence[Scheme]) -> Sequence[Scheme]:
    """Gradients need each scheme's error in the whole weight, and lattices are too slow for that."""
    return [scheme for scheme in menu if not scheme.format._is_lattice] or menu


def _with_lattices(source: Checkpoint, menus: Menus, known: ByWeight) -> dict[str, list[float]]:
    """Complete each menu. A lattice's KL is that of the nearest known scheme, scaled by their errors on a sample."""
    nearest = {}
    for name, kls in known.items():
        if lattices := [scheme for scheme in menus[name] if scheme not in kls]:
            nearest[name] = {lattice: _nearest_in_bits(lattice, kls) for lattice in lattices}
    sampled = {name: list(dict.fromkeys([*pairs, *pairs.values()])) for name, pairs in nearest.items()}

    complete = {name: dict(kls) for name, kls in known.items()}
    for name, ratios in _noise_of(source, sampled, {}, Workers(None, lambda done, total: None)).items():
        noise = dict(zip(sampled[name], ratios, strict=True))
        for lattice, other in nearest[name].items():
            if noise[other]:
                complete[name][lattice] = known[name][other] * noise[lattice] / noise[other]
            else:
                # The other is exact here, so only the usual 6 dB a bit are left to go by.
                complete[name][lattice] = max(known[name].values()) * 4 ** (other.format.bits - lattice.format.bits)
    return {name: [kls[scheme] for scheme in menus[name]] for name, kls in complete.items()}


def _nearest_in_bits(scheme: Scheme, others: Iterable[Scheme]) -> Scheme:
    return min(others, key=lambda other: abs(other.format.bits - scheme.format.bits))


def kl_from_sensitivities(
    source: Checkpoint, menus: Menus, measured: Mapping[str, Sensitivity]
) -> dict[str, list[float]]:
    """As `predict_kl`, for a GGUF."""
    reached = {name: menu for name, menu in menus.items() if name in measured}
    predicted: dict[str, list[float]] = {}
    for name, ratios in _noise_of(source, reached, {}, Workers(None, lambda done, total: None)).items():
        factor, super_block_noise = measured[name]
        predicted[name] = []
        for scheme, ratio in zip(menus[name], ratios, strict=True):
            of_inputs = _SHARE_ON_CPUS * super_block_noise if scheme.format.block == SUPER_BLOCK else 0.0
            predicted[name].append(factor * (ratio + of_inputs))
    return predicted


def losses_from_kl(source: Checkpoint, menus: Menus, predicted: Mapping[str, Sequence[float]]) -> Losses:
    """Take the result of `predict_kl`. What the text never reached, such as an expert, gets the others' median."""
    reached = {name: dict(zip(menus[name], kls, strict=True)) for name, kls in predicted.items()}
    typical = {}
    for scheme in {scheme for menu in menus.values() for scheme in menu}:
        known = [kls[scheme] for kls in reached.values() if scheme in kls]
        typical[scheme] = statistics.median(known) if known else 0.0
    losses = {name: reached.get(name, typical) for name in menus}

    # A further table, such as Gemma's for each layer, is not measured either. It costs far more than a projection.
    tables = [name for name in menus if name not in reached and source.architecture.role(name) is Role.EMBEDDING]
    if tables and reached:
        priors = sensitivities(source.shapes, source.architecture)
        usual_prior = statistics.median(priors[name] for name in reached)
        for name in tables:
            losses[name] = {scheme: kl * priors[name] / usual_prior for scheme, kl in typical.items()}
    return Losses(losses, is_kl=True, noise={})

"""`--size`: the plan with the least loss whose whole output fits in a number of bytes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fewbits._analysis.axes import input_axes
from fewbits._analysis.noise import outlier_ratio, relative_noise
from fewbits._checkpoints import Tensor
from fewbits._export.assignment import candidates
from fewbits._export.drafts import Drafter
from fewbits._export.wanted import Size
from fewbits._formats import Scheme, as_scheme
from fewbits._ops.quantized import stored_bytes
from fewbits._planning import Plan, knapsack
from fewbits._planning.priors import for_outliers, sensitivities
from fewbits._progress import Stage, begin
from fewbits._words import size_in_words

#: By tensor: the schemes that it may get, and the loss under each.
Menus = Mapping[str, Sequence[Scheme]]
Losses = Mapping[str, Mapping[Scheme, float]]


class _Group(NamedTuple):
    """Tensors that get one scheme, and their bytes in each."""

    names: list[str]
    sizes: dict[Scheme, int]


def plan_for_size(
    size: Size,
    drafter: Drafter,
    losses_for: Callable[[Menus], Losses],
    *,
    is_kl: bool,
    menu: Callable[[Tensor], Iterable[str]] | None = None,
) -> Plan:
    """A size that cannot be reached is refused before `losses_for` is called, which may take long."""
    source, target, options = drafter.source, drafter.target, drafter.options
    tensors = candidates(source, target, options.include, options.exclude, with_ends=True)
    tensors = [tensor for tensor in tensors if target.mixes(source, tensor.name)]
    groups = _groups(drafter, tensors, menu or partial(_usual_menu, drafter))
    limit = size.limit
    if isinstance(limit, str):
        limit = drafter.writer.preset_size(
            limit, [t.name for t in tensors if target.adapted(t.name, t.shape, Scheme("q8_0"))]
        )

    def plan_of(chosen: Sequence[Scheme]) -> Plan:
        schemes = {name: str(scheme) for group, scheme in zip(groups, chosen, strict=True) for name in group.names}
        shapes = {
            tensor.name: tensor.shape for tensor in source.tensors if len(tensor.shape) > 1 or tensor.name in schemes
        }
        plan = Plan(schemes=dict.fromkeys(shapes) | schemes, shapes=shapes, source=source.label, target=target.name)
        values = sum(math.prod(shapes[name]) for name in schemes)
        return replace(plan, bits=8 * bytes_of(chosen) / values, nbytes=drafter.draft(plan).nbytes)

    def bytes_of(chosen: Sequence[Scheme]) -> int:
        return sum(group.sizes[scheme] for group, scheme in zip(groups, chosen, strict=True))

    chosen = [min(group.sizes, key=group.sizes.__getitem__) for group in groups]
    fewest, least = bytes_of(chosen), plan_of(chosen).nbytes or 0
    if limit < least:
        most = plan_of([max(group.sizes, key=group.sizes.__getitem__) for group in groups]).nbytes or 0
        raise ValueError(
            f"a size of {size_in_words(limit)} cannot be reached: {source.label} takes from {size_in_words(least)} "
            f"({least:,} bytes) to {size_in_words(most)} in {target.name}"
        )

    losses = losses_for({name: [*group.sizes] for group in groups for name in group.names})

    def loss(group: _Group, scheme: Scheme) -> float:
        return sum(losses[name][scheme] for name in group.names)

    priced = [
        [(cost, loss(group, each) * target.handicaps.get(each.format.name, 1)) for each, cost in group.sizes.items()]
        for group in groups
    ]
    # Headers and padding depend a little on the choice, so the room for the tensors is lowered until all fits.
    room = fewest + limit - least
    while True:
        picks = knapsack.choose(priced, room)
        plan = plan_of(best := [[*group.sizes][pick] for group, pick in zip(groups, picks, strict=True)])
        if (excess := (plan.nbytes or 0) - limit) <= 0:
            return replace(plan, kl=sum(map(loss, groups, best)) if is_kl else None)
        if (room := bytes_of(best) - excess) < fewest:
            return plan_of(chosen)


def losses_from_weights(drafter: Drafter, menus: Menus) -> Losses:
    """Each tensor's relative error, weighted by the imatrix if there is one, times what such tensors usually cost."""
    source, tensors = drafter.source, [drafter.source[name] for name in menus]
    tasks = [
        ((tensor.name,), menus[tensor.name], axis, drafter.importance.get(tensor.name))
        for tensor, axis in zip(tensors, input_axes(source, tensors, None), strict=True)
    ]
    begin(Stage.MEASURE)
    noises = drafter.options.workers.run(relative_noise, [source], tasks)
    weights = sensitivities(
        {name: source[name].shape for name in source if drafter.writer.writes(name)}, drafter.target.architecture
    )
    for name in menus:
        weights[name] *= for_outliers(outlier_ratio(drafter.importance.get(name)))
    return {
        name: {scheme: weights[name] * noise for scheme, noise in zip(menus[name], found, strict=True)}
        for name, found in zip(menus, noises, strict=True)
    }


def _usual_menu(drafter: Drafter, tensor: Tensor) -> Iterable[str]:
    menu = drafter.target.size_menu(tensor.name, tensor.shape)
    return map(str, drafter.asked.menu(menu)) if drafter.target.architecture.role(tensor.name).is_projection else menu


def _groups(drafter: Drafter, tensors: list[Tensor], menu: Callable[[Tensor], Iterable[str]]) -> list[_Group]:
    target, members = drafter.target, dict[str, dict[str, dict[Scheme, int]]]()
    refusal = f"{drafter.source.label} has no linear layer's weight left to quantize"
    for tensor in (tensor for tensor in tensors if drafter.writer.writes(tensor.name)):
        name, shape = tensor.name, tensor.shape
        objections = {scheme: target.objection(name, shape, scheme) for scheme in map(as_scheme, menu(tensor))}
        suited = [scheme for scheme, objection in objections.items() if not objection]
        suited = [scheme for scheme in suited if not target.misreads(name, scheme)] or suited
        if suited:
            axis = len(shape) - 1 - target.architecture.is_transposed(name)
            members.setdefault(target.format_group(name), {})[name] = {s: stored_bytes(shape, axis, s) for s in suited}
        elif objections:
            refusal = f"cannot quantize {name}: {next(iter(objections.values()))}"
    if not members:
        raise ValueError(refusal)
    groups = []
    for sizes in members.values():
        common = [scheme for scheme in next(iter(sizes.values())) if all(scheme in each for each in sizes.values())]
        if not common:
            raise ValueError(f"no scheme suits {min(sizes)} and all that must share its format")
        groups.append(_Group([*sizes], {scheme: sum(each[scheme] for each in sizes.values()) for scheme in common}))
    return groups

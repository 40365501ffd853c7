"""`--size`: the plan with the least loss whose whole output fits in a number of bytes."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from fewbits._checkpoints import Tensor
from fewbits._checkpoints.axes import input_axes
from fewbits._export.assignment import bytes_in_scheme, candidates
from fewbits._export.drafts import Drafter
from fewbits._export.reach import Reach
from fewbits._export.wanted import Size
from fewbits._formats import Scheme, as_scheme
from fewbits._planning import Plan, knapsack
from fewbits._planning.noise import outlier_ratio, relative_noise
from fewbits._planning.priors import for_outliers, sensitivities
from fewbits._progress import Stage, begin
from fewbits._words import size_in_words

#: By tensor: the schemes that it may get, and the loss under each.
Menus = Mapping[str, Sequence[Scheme]]
Losses = Mapping[str, Mapping[Scheme, float]]

#: Its scales follow any weight, so it is added where the usual schemes' do not.
_OF_ANY_RANGE = Scheme("mxfp4:scale=search")


class _Group(NamedTuple):
    """Tensors that get one scheme, and their bytes in each. None keeps them as they are stored."""

    names: list[str]
    sizes: dict[Scheme | None, int]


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
    reach = Reach(source, target, [name for group in groups for name in group.names], drafter.largest_magnitudes)
    groups = [_within_reach(group, drafter, reach, may_add=menu is None) for group in groups]

    def plan_of(chosen: Sequence[Scheme | None]) -> Plan:
        schemes: dict[str, str | None] = {}
        quantized_bytes = 0
        for group, scheme in zip(groups, chosen, strict=True):
            if scheme is not None:
                schemes |= dict.fromkeys(group.names, str(scheme))
                quantized_bytes += group.sizes[scheme]
        shapes = {
            tensor.name: tensor.shape for tensor in source.tensors if len(tensor.shape) > 1 or tensor.name in schemes
        }
        plan = Plan(schemes=dict.fromkeys(shapes) | schemes, shapes=shapes, source=source.label, target=target.name)
        nbytes = drafter.draft(plan).nbytes
        values = sum(math.prod(shapes[name]) for name in schemes)
        return replace(plan, bits=8 * quantized_bytes / values, nbytes=nbytes)

    def bytes_of(chosen: Sequence[Scheme | None]) -> int:
        return sum(group.sizes[scheme] for group, scheme in zip(groups, chosen, strict=True))

    smallest = [min(group.sizes, key=group.sizes.__getitem__) for group in groups]
    fewest = bytes_of(smallest)
    least = plan_of(smallest).nbytes or 0
    limit = size.limit
    if isinstance(limit, str):
        names = [tensor.name for tensor in tensors if target.fallback_for(tensor.name, tensor.shape, Scheme("q8_0"))]
        # A preset is no promise of bytes, and a tensor may need a larger type than it counts on.
        limit = max(drafter.writer.preset_size(limit, names), least)
    if limit < least:
        largest = [max(group.sizes, key=lambda each: group.sizes[each] if each else 0) for group in groups]
        most = plan_of(largest).nbytes or 0
        raise ValueError(
            f"a size of {size_in_words(limit)} cannot be reached: {source.label} takes from {size_in_words(least)} "
            f"({least:,} bytes) to {size_in_words(most)} in {target.name}"
        )

    menus = {name: [each for each in group.sizes if each] for group in groups for name in group.names}
    losses = losses_for({name: schemes for name, schemes in menus.items() if schemes})

    def loss(group: _Group, scheme: Scheme | None) -> float:
        return 0.0 if scheme is None else sum(losses[name][scheme] for name in group.names)

    def handicap(scheme: Scheme | None) -> float:
        return 1.0 if scheme is None else target.speed_penalty.get(scheme.format.name, 1.0)

    priced = [[(cost, loss(group, each) * handicap(each)) for each, cost in group.sizes.items()] for group in groups]
    # Headers and padding depend a little on the choice, so the room for the tensors is lowered until all fits.
    room = fewest + limit - least
    while True:
        picks = knapsack.choose(priced, room)
        plan = plan_of(best := [[*group.sizes][pick] for group, pick in zip(groups, picks, strict=True)])
        if (excess := (plan.nbytes or 0) - limit) <= 0:
            return replace(plan, kl=sum(map(loss, groups, best)) if is_kl else None)
        if (room := bytes_of(best) - excess) < fewest:
            return plan_of(smallest)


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
        objections = {scheme: target.why_unsupported(name, shape, scheme) for scheme in map(as_scheme, menu(tensor))}
        suited = [scheme for scheme, objection in objections.items() if not objection]
        suited = [scheme for scheme in suited if not target.loads_wrongly(name, scheme)] or suited
        if suited:
            own = {scheme: bytes_in_scheme(scheme, tensor, target) for scheme in suited}
            members.setdefault(target.format_group(name), {})[name] = own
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


def _within_reach(group: _Group, drafter: Drafter, reach: Reach, *, may_add: bool) -> _Group:
    """Without the schemes that cannot hold these tensors. If the most precise is one, they may also be kept."""
    sizes: dict[Scheme | None, int] = {
        scheme: size
        for scheme, size in group.sizes.items()
        if scheme and all(reach.holds(name, scheme) for name in group.names)
    }
    if max(group.sizes, key=group.sizes.__getitem__) not in sizes:
        tensors = [drafter.source[name] for name in group.names]
        if may_add:
            sizes[_OF_ANY_RANGE] = sum(bytes_in_scheme(_OF_ANY_RANGE, tensor, drafter.target) for tensor in tensors)
        sizes[None] = sum(tensor.nbytes for tensor in tensors)
    return _Group(group.names, sizes)

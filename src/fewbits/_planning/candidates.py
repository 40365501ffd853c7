"""The planner's first step: the schemes that each weight may get, and its bytes in each."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fewbits._checkpoints import Tensor
from fewbits._formats import FloatType, Scheme, as_scheme
from fewbits._planning import fixed
from fewbits._planning.globs import resolved_globs
from fewbits._planning.importance import check_imatrix_covers, weights_with_importance
from fewbits._planning.magnitudes import MOST_USUAL, Peaks, unusual_peaks
from fewbits._planning.plan import Plan
from fewbits._planning.request import Budget, Request, Selection
from fewbits._planning.weights import (
    left_out_by_globs,
    nothing_to_quantize,
    pinned_floats,
    weights_to_quantize,
    why_converted,
    why_unplanned,
)
from fewbits._targets.encodings import HEADROOM, float16_scales_follow
from fewbits._targets.layout import Assignment
from fewbits._targets.model import Outline
from fewbits._targets.target import Options

#: By weight: some schemes.
Menus = Mapping[str, Sequence[Scheme]]
#: A scheme for each group. None keeps the group as it is stored.
Picks = Sequence[Scheme | None]

#: Its scales follow any weight, so it is added where the usual schemes' do not.
_OF_ANY_RANGE = Scheme("mxfp4:scale=search")


class Group(NamedTuple):
    """Weights that get one scheme."""

    names: list[str]
    values: int
    #: Their bytes in each scheme that they may get. None keeps them as they are stored.
    sizes: dict[Scheme | None, int]


@dataclass(frozen=True)
class Candidates:
    model: Outline
    #: With its globs resolved to names.
    selection: Selection
    #: The weights that the request applies to, and in groups those that some scheme suits.
    weights: list[str]
    groups: list[Group]
    #: The weights that are only rounded to another float, and the reasons for weights that are not quantized.
    dtypes: Mapping[str, FloatType]
    kept: Mapping[str, str]
    peaks: Peaks
    #: The size of the output with the `smallest` picks.
    least_bytes: int = 0
    #: False if other schemes were offered, as by a report.
    has_usual_schemes: bool = True

    @property
    def smallest(self) -> Picks:
        return [min(group.sizes, key=group.sizes.__getitem__) for group in self.groups]

    @property
    def largest(self) -> Picks:
        """Return the most precise scheme of each group that has any."""
        return [max(filter(None, group.sizes), key=group.sizes.__getitem__, default=None) for group in self.groups]

    def bytes_of(self, picks: Picks) -> int:
        """Count only the groups' own codes and scales."""
        return sum(group.sizes[scheme] for group, scheme in zip(self.groups, picks, strict=True))

    def assignment(self, picks: Picks) -> Assignment:
        schemes: dict[str, Scheme] = {}
        for group, scheme in zip(self.groups, picks, strict=True):
            if scheme is not None:
                schemes |= dict.fromkeys(group.names, scheme)
        sites = self.selection.activations.sites(self.model.source, schemes, self.model.target)
        headroom = HEADROOM if self.selection.calibrates else 1
        largest = {matrix: headroom * max(peaks) for matrix, peaks in self.peaks.items()}
        return Assignment(schemes, self.dtypes, sites, largest)

    def output_bytes(self, picks: Picks) -> int:
        return self.model.output_bytes(self.assignment(picks))


def candidates(
    model: Outline,
    request: Request,
    selection: Selection,
    *,
    offered: Menus | None = None,
    scanned: Mapping[str, float] | None = None,
) -> Candidates:
    """List what each weight may get, and refuse what cannot be written. Every budget has the same candidates.

    Args:
        offered: the schemes for a budget to choose from, in place of the target's usual ones.
        scanned: the true largest magnitudes of matrices, if they have been read.
    """
    selection = resolved_globs(model, selection)
    if isinstance(request, Budget):
        found = _for_a_budget(model, selection, offered, scanned or {})
    elif isinstance(request, Plan):
        found = _without_choice(model, selection, fixed.by_plan(model, request, selection))
    else:
        found = _without_choice(model, selection, fixed.by_scheme(model, request, selection))
    if offered is None:
        check_imatrix_covers(model, found.assignment(found.smallest).schemes, selection)
    return replace(found, least_bytes=found.output_bytes(found.smallest), has_usual_schemes=offered is None)


def menus_of(*all_candidates: Candidates) -> Menus:
    """Gather the schemes whose losses are needed to choose among any of these."""
    menus: dict[str, dict[Scheme, None]] = {}
    for found in all_candidates:
        for group in found.groups:
            for name in group.names:
                menus.setdefault(name, {}).update(dict.fromkeys(filter(None, group.sizes)))
    return {name: list(schemes) for name, schemes in menus.items() if schemes}


def _without_choice(model: Outline, selection: Selection, settled: fixed.Fixed) -> Candidates:
    groups = []
    for name, scheme in settled.schemes.items():
        shape = model.source[name].shape
        groups.append(Group([name], math.prod(shape), {scheme: model.target.bytes_in(name, shape, scheme)}))
    return Candidates(model, selection, list(settled.schemes), groups, settled.dtypes, settled.kept, {})


def _for_a_budget(
    model: Outline, selection: Selection, offered: Menus | None, scanned: Mapping[str, float]
) -> Candidates:
    weights = weights_to_quantize(model, selection, embedding_and_head=True)
    dtypes = pinned_floats(model, selection)
    options = _options_by_weight(model, [each for each in weights if each.name not in dtypes], selection, offered)
    peaks = unusual_peaks(model, options)
    for name in options:
        for matrix in model.matrices_of(name):
            if scanned.get(matrix, 0) > MOST_USUAL:
                peaks.setdefault(matrix, []).append(scanned[matrix])

    groups = _grouped(model, options)
    if peaks and not model.target.widens_scales:
        groups = [_within_reach(model, group, peaks, selection, may_add=offered is None) for group in groups]
    others = [tensor for tensor in model.source.tensors if tensor.name not in options and len(tensor.shape) > 1]
    kept = {tensor.name: why_unplanned(model, tensor) for tensor in others}
    kept |= left_out_by_globs(model, selection) | why_converted(dtypes)
    return Candidates(model, selection, [tensor.name for tensor in weights], groups, dtypes, kept, peaks)


def _options_by_weight(
    model: Outline, weights: list[Tensor], selection: Selection, offered: Menus | None
) -> dict[str, Options]:
    """Leave out the weights that have none, unless they were asked for by name."""
    target = model.target
    weights = [tensor for tensor in weights if model.writes(tensor.name)]
    weights = [tensor for tensor in weights if selection.names(tensor.name) or target.mixes(model.source, tensor.name)]
    pins = _pins_with_their_groups(model, [tensor.name for tensor in weights], selection)
    with_importance = weights_with_importance(model, selection, is_for_later=offered is not None)
    found = {}
    refusal = nothing_to_quantize(model)
    for tensor in weights:
        name = tensor.name
        schemes: Sequence[Scheme]
        if name in pins:
            schemes = [pins[name]]
        else:
            schemes = _usual_schemes(model, tensor, selection) if offered is None else offered.get(name, ())
            if name not in with_importance:
                schemes = [scheme for scheme in schemes if scheme.format.name not in target.needs_importance]
        options = target.options(name, tensor.shape, schemes)
        if options.sizes:
            found[name] = options
        elif options.reason:
            refusal = ValueError(f"cannot quantize {name}: {options.reason}")
            if selection.names(name):
                raise refusal
    if not found:
        raise refusal
    return found


def _pins_with_their_groups(model: Outline, names: list[str], selection: Selection) -> dict[str, Scheme]:
    """Pin also the weights that must share a pinned one's scheme."""
    pins = {name: pin for name in names if isinstance(pin := selection.pinned.get(name), Scheme)}
    if not pins:
        return {}
    can_mix = _can_mix(model, names)
    keys = {name: model.target.format_group(name) if can_mix else "" for name in names}
    firsts: dict[str, str] = {}
    for name, scheme in pins.items():
        first = firsts.setdefault(keys[name], name)
        if pins[first] != scheme:
            raise ValueError(
                f"--tensor-type gives {pins[first]} to {first} and {scheme} to {name}, which need one type "
                f"in {model.target.runtimes}"
            )
    return {name: pins[firsts[key]] for name, key in keys.items() if key in firsts}


def _can_mix(model: Outline, names: Collection[str]) -> bool:
    """A weight that the runtime takes in no mix of formats makes one group of all."""
    return all(model.target.mixes(model.source, name) for name in names)


def _usual_schemes(model: Outline, tensor: Tensor, selection: Selection) -> list[Scheme]:
    schemes = [as_scheme(each) for each in model.target.usual_schemes(tensor.name, tensor.shape)]
    if selection.calibrates and model.source.gguf is not None:
        # Only llama.cpp's engine measures the rounding of inputs, which is where these gain.
        schemes += [each for each in map(as_scheme, model.target.with_finer_inputs) if each not in schemes]
    is_projection = model.target.architecture.role(tensor.name).is_projection
    return selection.activations.weight_schemes(schemes) if is_projection else schemes


def _grouped(model: Outline, options: Mapping[str, Options]) -> list[Group]:
    can_mix = _can_mix(model, options)
    members: dict[str, list[str]] = {}
    for name, own in options.items():
        members.setdefault(own.group if can_mix else "", []).append(name)

    groups = []
    for names in members.values():
        all_sizes = [options[name].sizes for name in names]
        shared = [scheme for scheme in all_sizes[0] if all(scheme in sizes for sizes in all_sizes)]
        if not shared:
            raise ValueError(f"no scheme suits {min(names)} and all that must share its format")
        values = sum(math.prod(model.source[name].shape) for name in names)
        groups.append(Group(names, values, {scheme: sum(sizes[scheme] for sizes in all_sizes) for scheme in shared}))
    return groups


def _within_reach(model: Outline, group: Group, peaks: Peaks, selection: Selection, *, may_add: bool) -> Group:
    """Drop the schemes whose scales cannot follow the group. If the most precise is one, the group may also be kept."""
    matrices = [matrix for name in group.names for matrix in model.matrices_of(name)]
    magnitudes = [peak * room for matrix in matrices for peak in peaks.get(matrix, ()) for room in (1, HEADROOM)]

    def follows(scheme: Scheme) -> bool:
        written = model.target.as_written(scheme)
        return all(float16_scales_follow(written.format, magnitude) for magnitude in magnitudes)

    sizes: dict[Scheme | None, int] = {each: size for each, size in group.sizes.items() if each and follows(each)}
    most_precise = max(group.sizes, key=group.sizes.__getitem__)
    if most_precise not in sizes:
        if pinned := [name for name in group.names if name in selection.pinned]:
            raise ValueError(
                f"the float16 scales of {most_precise} cannot follow {pinned[0]}. Pin it to mxfp4, or not at all."
            )
        tensors = [model.source[name] for name in group.names]
        if may_add:
            sizes[_OF_ANY_RANGE] = sum(model.target.bytes_in(each.name, each.shape, _OF_ANY_RANGE) for each in tensors)
        sizes[None] = sum(tensor.nbytes for tensor in tensors)
    return group._replace(sizes=sizes)

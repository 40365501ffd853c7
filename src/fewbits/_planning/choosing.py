"""The planner's last step: a scheme for each weight, with the least loss that the request allows."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from fewbits._formats import Scheme
from fewbits._planning import knapsack
from fewbits._planning.candidates import Candidates, Group, Picks
from fewbits._planning.importance import REMEDY, useless_without_importance
from fewbits._planning.losses import Losses
from fewbits._planning.plan import Plan
from fewbits._planning.request import BitBudget, KlBudget, Request, SizeBudget
from fewbits._targets.layout import Assignment
from fewbits._targets.memory import ContextMemory
from fewbits._targets.model import Outline
from fewbits._targets.presets import SizePreset
from fewbits._targets.spelling import spelling_in_export
from fewbits._words import counted, size_in_words

#: So that a budget of exactly a scheme's bits is not lost to rounding.
_TOLERANCE = 1 + 1e-12
#: No tensor is stored in more, and a larger budget could overflow.
_MOST_BITS = 64

#: With more groups than this there is a best plan for almost every number of bytes. Only those for a ladder of
#: sizes are then considered, whose rungs lie this share of the smallest size apart.
_FEW_GROUPS = 32
_RUNG = 1 / 1024
#: No scheme makes a matrix's part of the headers shorter, by more than this, than its smallest scheme does.
_HEADER_BYTES = 160
#: A speed penalty counts not at all below the first mean, and in full from the second. In a smaller file the fast
#: types would cost a tenth to a third more KL.
_BITS_WHERE_SPEED_COUNTS = (4.0, 4.5)


@dataclass(frozen=True)
class Choice:
    model: Outline
    assignment: Assignment
    #: The loss of each quantized weight, if `choose` was given any, and their sum if that is a KL.
    losses: Mapping[str, float]
    kl: float | None
    #: The size of the whole output, and the mean bits a value of the quantized weights.
    nbytes: int
    bits: float | None
    #: The reason for each weight that is not quantized, where its role is not the reason.
    kept: Mapping[str, str]
    pinned: Collection[str]
    #: What the runtime needs beside the output, if the request counted a context.
    memory: ContextMemory | None = None

    @property
    def schemes(self) -> Mapping[str, Scheme]:
        return self.assignment.schemes

    def plan(self) -> Plan:
        source = self.model.source
        shapes = {each.name: each.shape for each in source.tensors if len(each.shape) > 1 or each.name in self.schemes}
        spellings = {name: str(scheme) for name, scheme in self.schemes.items()}
        # An export would search for the scales of a pinned "mxfp4", though its glob named another rule.
        spellings |= {name: spelling_in_export(self.schemes[name]) for name in self.pinned if name in self.schemes}
        return Plan(
            schemes=dict.fromkeys(shapes) | spellings,
            shapes=shapes,
            source=source.label,
            target=self.model.target.name,
            bits=self.bits,
            kl=self.kl,
            nbytes=self.nbytes,
            memory=self.memory,
        )


def choose(found: Candidates, request: Request, losses: Losses | None = None) -> Choice:
    """Only a budget needs `losses`. This reads no weights, so it may be called for many budgets."""
    if not isinstance(request, BitBudget | SizeBudget | KlBudget):
        choice = _choice(found, found.smallest, found.least_bytes, losses)
        if isinstance(request, Plan) and found.model.target.counts_context:
            return replace(choice, memory=request.memory)
        return choice
    if losses is None:
        raise TypeError("a budget needs losses to choose by")
    if isinstance(request, SizeBudget):
        picks, nbytes = _within_size(found, _size_limit(found, request), losses)
        return replace(_choice(found, picks, nbytes, losses), memory=request.memory)
    if isinstance(request, BitBudget):
        picks = _within_bits(found, request, losses)
    else:
        picks = _within_kl(found, request, losses)
    return _choice(found, picks, found.output_bytes(picks), losses)


def room_for(found: Candidates, budget: BitBudget | SizeBudget) -> int:
    """Return the bytes that the budget leaves for the groups' codes and scales. Refuse one that cannot be met.

    This needs no losses, so an export calls it before the long work of finding those.
    """
    fewest = found.bytes_of(found.smallest)
    if isinstance(budget, SizeBudget):
        return fewest + _size_limit(found, budget) - found.least_bytes

    # A group that no scheme holds does not count towards the mean.
    never_quantized = [group for group in found.groups if not any(group.sizes)]
    as_stored = sum(group.sizes[None] for group in never_quantized)
    values = sum(group.values for group in found.groups if any(group.sizes))
    bits = min(max(budget.bits, 0), _MOST_BITS)
    room = as_stored + math.floor(bits * values / 8 * _TOLERANCE)
    if room < fewest:
        least = 8 * (fewest - as_stored) / max(values, 1)
        most = 8 * (found.bytes_of(found.largest) - as_stored) / max(values, 1)
        # Rounded up, so that the figure that is shown can be asked for.
        shown = math.ceil(least * 1e4 - 1e-6) / 1e4
        raise ValueError(
            f"{budget.bits:g} bits a value is impossible: these schemes give from {shown:g} to {most:.4g}, "
            f"scales counted{_why_narrow(found)}"
        )
    return room


def _why_narrow(found: Candidates) -> str:
    """Return the sentences that end a refusal, where the model itself would allow a wider range."""
    pinned = found.selection.pinned.keys()
    with_groups = pinned | {name for group in found.groups if pinned & group.names for name in group.names}
    sentences = ""
    if with_groups:
        sentences += f". --tensor-type fixes the type of {counted(len(with_groups), 'tensor')}"
    if not found.has_usual_schemes:
        sentences += ". Only the report's schemes count: analyze others with -f, or give the budget to quantize"
    elif not _has_importance(found) and _importance_would_add_schemes(found):
        sentences += ". With --text or --imatrix there are smaller types"
    return sentences


def _has_importance(found: Candidates) -> bool:
    return found.selection.calibrates or bool(found.selection.in_imatrix)


def _importance_would_add_schemes(found: Candidates) -> bool:
    target = found.model.target
    names = [name for group in found.groups for name in group.names if name not in found.selection.pinned]
    usual = {scheme for name in names for scheme in target.usual_schemes(name, found.model.source[name].shape)}
    return bool(usual & target.needs_importance)


def _size_limit(found: Candidates, budget: SizeBudget) -> int:
    model = found.model
    least = found.least_bytes
    if isinstance(budget.limit, str):
        return _size_of_preset(found, budget.limit)
    if budget.memory is not None:
        return _room_beside(budget.memory, budget.limit, found)
    if budget.limit < least:
        most = found.output_bytes(found.largest)
        raise ValueError(
            f"a size of {size_in_words(budget.limit)} cannot be reached: {model.source.label} takes from "
            f"{size_in_words(least)} ({least:,} bytes) to {size_in_words(most)} in {model.target.name}"
            f"{_why_narrow(found)}"
        )
    return budget.limit


def _room_beside(memory: ContextMemory, limit: int, found: Candidates) -> int:
    least = found.least_bytes + memory.nbytes
    if limit < least:
        raise ValueError(
            f"a size of {size_in_words(limit)} cannot be reached: {counted(memory.tokens, 'token')} take "
            f"{size_in_words(memory.cache)} of cache and {size_in_words(memory.buffers)} of buffers, and the smallest "
            f"file of {found.model.source.label} has {size_in_words(found.least_bytes)}. Give at least --size {least}, "
            f"or a shorter --context{_why_narrow(found)}"
        )
    return limit - memory.nbytes


def _size_of_preset(found: Candidates, preset: str) -> int:
    least = found.least_bytes
    selection = found.selection
    size = found.model.preset_size(preset, found.weights, selection.pinned, calibrates=selection.calibrates)
    target = found.model.target
    # Narrow rows fall back to other types. And where only a few tensors have such a type, others can take its place.
    has_such_types = bool(size.types & target.needs_importance)
    mix = target.presets[preset]
    is_built_on_them = isinstance(mix, SizePreset) and mix.pure_type in target.needs_importance
    if has_such_types and is_built_on_them and not _has_importance(found):
        raise ValueError(f"the mix {useless_without_importance([preset])}. {REMEDY}")
    # A preset is no promise of bytes: an outlier may need a larger type than it counts on.
    return max(size.nbytes, least)


def _within_size(found: Candidates, limit: int, losses: Losses) -> tuple[Picks, int]:
    """Return the best picks whose whole output fits, and the size of that."""
    # Headers and padding depend a little on the choice, so start with too much room and go down until all fits.
    matrices = sum(len(found.model.matrices_of(name)) for group in found.groups for name in group.names)
    room = found.bytes_of(found.smallest) + limit - found.least_bytes + _HEADER_BYTES * matrices
    for picks in _best_picks_from(room, found, losses):
        nbytes = found.output_bytes(picks)
        if nbytes <= limit:
            return picks, nbytes
    return found.smallest, found.least_bytes


def _within_bits(found: Candidates, budget: BitBudget, losses: Losses) -> Picks:
    room = room_for(found, budget)
    return next(picks for picks in _best_picks_from(room, found, losses) if found.bytes_of(picks) <= room)


def _best_picks_from(room: int, found: Candidates, losses: Losses) -> Iterator[Picks]:
    """Yield the picks with the least loss for ever fewer bytes, starting from the rung at or above `room`.

    Bits and sizes take their plans from this one series. That is why they give the same plan at equal bytes.
    """
    fewest = found.bytes_of(found.smallest)
    step = 1 if len(found.groups) <= _FEW_GROUPS else math.ceil(fewest * _RUNG)
    rung = math.ceil((room - fewest) / step)
    while rung >= 0:
        nbytes = fewest + rung * step
        picks = _picks(found, knapsack.choose(_priced(found, losses, nbytes), nbytes))
        yield picks
        rung = (found.bytes_of(picks) - 1 - fewest) // step


def _within_kl(found: Candidates, budget: KlBudget, losses: Losses) -> Picks:
    """Return the smallest picks. It is the same knapsack, with the KL as the cost and the bytes as the loss."""
    if not losses.is_kl:
        raise ValueError("this report predicts no KL; make one with: fewbits analyze MODEL --text FILE")
    options = [
        [(_loss(group, scheme, losses), float(size)) for scheme, size in group.sizes.items()] for group in found.groups
    ]
    room = budget.kl * _TOLERANCE - budget.of_activations
    least = sum(min(group)[0] for group in options)
    if room < least:
        most = sum(_loss(group, scheme, losses) for group, scheme in zip(found.groups, found.smallest, strict=True))
        # A little more, so that the figure that is shown can be asked for.
        lowest = (least + budget.of_activations) * 1.0005
        highest = max(most + budget.of_activations, lowest)
        raise ValueError(
            f"a KL of {budget.kl:g} is impossible: these schemes give from {lowest:.4g} to {highest:.4g}"
            f"{_why_narrow(found)}"
        )
    return _picks(found, knapsack.choose(options, room))


def _priced(found: Candidates, losses: Losses, nbytes: int) -> list[list[knapsack.Option]]:
    bits = 8 * nbytes / max(1, sum(group.values for group in found.groups))
    none, full = _BITS_WHERE_SPEED_COUNTS
    share = min(max((bits - none) / (full - none), 0), 1)
    penalties = {name: penalty**share for name, penalty in found.model.target.speed_penalty.items()}

    def priced_loss(group: Group, scheme: Scheme | None) -> float:
        return 0.0 if scheme is None else _loss(group, scheme, losses) * penalties.get(scheme.format.name, 1.0)

    return [[(size, priced_loss(group, scheme)) for scheme, size in group.sizes.items()] for group in found.groups]


def _loss(group: Group, scheme: Scheme | None, losses: Losses) -> float:
    return 0.0 if scheme is None else sum(losses.by_tensor[name][scheme] for name in group.names)


def _picks(found: Candidates, indices: list[int]) -> Picks:
    return [list(group.sizes)[index] for group, index in zip(found.groups, indices, strict=True)]


def _choice(found: Candidates, picks: Picks, nbytes: int, losses: Losses | None) -> Choice:
    assignment = found.assignment(picks)
    kept = dict(found.kept)
    quantized_bytes = 0
    values = 0
    for group, scheme in zip(found.groups, picks, strict=True):
        if scheme is None:
            kept |= dict.fromkeys(group.names, "the plan gives no scheme")
        else:
            quantized_bytes += group.sizes[scheme]
            values += group.values

    own_losses = {}
    if losses is not None:
        own_losses = {name: losses.by_tensor[name][scheme] for name, scheme in assignment.schemes.items()}
    return Choice(
        model=found.model,
        assignment=assignment,
        losses=own_losses,
        kl=sum(own_losses.values()) if losses is not None and losses.is_kl else None,
        nbytes=nbytes,
        bits=8 * quantized_bytes / values if values else None,
        kept=kept,
        pinned=found.selection.pinned,
    )

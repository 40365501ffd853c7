"""The multiple-choice knapsack: one option from each group, with the least total loss whose total cost fits."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

#: A cost and a loss.
Option = tuple[float, float]
#: Its value, its group, and the old and the new option.
_Upgrade = tuple[float, int, int, int]
#: The cost, the loss and the excess of an option, or of a choice for some of the groups.
_State = tuple[float, float, float]

#: Partial choices kept, over all groups. Only past this can the result be short of the best.
_MOST_STATES = 4_000_000


def choose(groups: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """The index of each group's option. The cheapest ones must fit."""
    # One huge group, such as an embedding, leaves a wide gap between the greedy choice and its bound, and the search
    # has to fill that gap. With that group's option fixed, the gap is narrow, and most options need no search at all.
    widest = max(range(len(groups)), key=lambda number: max(groups[number])[0] - min(groups[number])[0])
    others = [*groups[:widest], *groups[widest + 1 :]]
    upgrades = _upgrades(others)
    least_cost = sum(min(group)[0] for group in others)
    cheapest = min(groups[widest])

    branches = []
    for index, (cost, loss) in enumerate(groups[widest]):
        if least_cost + cost <= budget or (cost, loss) == cheapest:
            greedy, price = _greedy(others, upgrades, budget - cost)
            bound = loss + _least_priced_loss(others, price) - price * (budget - cost)
            branches.append((bound, index, greedy, price))

    best: list[int] = []
    least_loss = math.inf
    for bound, index, greedy, price in sorted(branches):
        if best and bound >= least_loss:
            break
        chosen = _search(others, budget - groups[widest][index][0], greedy, price)
        chosen.insert(widest, index)
        loss = sum(group[own][1] for group, own in zip(groups, chosen, strict=True))
        if not best or loss < least_loss:
            best = chosen
            least_loss = loss
    return best


def _least_priced_loss(groups: Sequence[Sequence[Option]], price: float) -> float:
    return sum(min(loss + price * cost for cost, loss in group) for group in groups)


def _search(groups: Sequence[Sequence[Option]], budget: float, greedy: list[int], price: float) -> list[int]:
    """Improve on the result of `_greedy`."""
    # With cost priced into the loss, no choice whose options are further above their groups' best than this can win.
    known = sum(group[index][1] for group, index in zip(groups, greedy, strict=True))
    slack = max(0.0, known - (_least_priced_loss(groups, price) - price * budget)) * (1 + 1e-9)

    # That leaves most groups one option, and only the others need a search.
    chosen = []
    open_groups = {}
    room = budget
    for number, group in enumerate(groups):
        excesses = _excesses(group, price)
        best = excesses.index(0)
        chosen.append(best)
        if sum(excess <= slack for excess in excesses) > 1:
            open_groups[number] = [(*option, excess) for option, excess in zip(group, excesses, strict=True)]
        else:
            room -= group[best][0]

    most_states = max(64, _MOST_STATES // max(len(open_groups), len(groups) // 4, 1))
    indices = _least_loss(list(open_groups.values()), room, slack, most_states)
    if indices is None:
        return greedy
    for number, index in zip(open_groups, indices, strict=True):
        chosen[number] = index
    loss = sum(group[index][1] for group, index in zip(groups, chosen, strict=True))
    return chosen if loss < known else greedy


def _excesses(group: Sequence[Option], price: float) -> list[float]:
    priced = [loss + price * cost for cost, loss in group]
    least = min(priced)
    return [each - least for each in priced]


def _least_loss(groups: Sequence[Sequence[_State]], room: float, slack: float, most_states: int) -> list[int] | None:
    """Extend partial choices a group at a time. Return None if no choice fits both the room and the slack."""
    if room < 0:
        return None
    # For each group: the least cost of all the groups after it.
    cheapest_rest = np.cumsum([0, *(min(group)[0] for group in groups[::-1])])[-2::-1]

    # The trail says how each state was reached.
    states = np.zeros((1, 3))
    trail = []
    for group, rest in zip(groups, cheapest_rest, strict=True):
        extended = (states[:, None] + np.array(group)).reshape(-1, 3)
        costs, losses, excesses = extended.T
        kept = np.flatnonzero((costs + rest <= room) & (excesses <= slack))
        if not kept.size:
            return None
        # In the order of cost, a state is worth keeping only if it has less loss than all before it.
        kept = kept[np.lexsort((losses[kept], costs[kept]))]
        ordered = losses[kept]
        is_better = np.ones(kept.size, bool)
        is_better[1:] = ordered[1:] < np.minimum.accumulate(ordered)[:-1]
        kept = kept[is_better]
        if kept.size > most_states:
            kept = kept[np.argsort(excesses[kept], kind="stable")[:most_states]]
        states = extended[kept]
        trail.append(kept.astype(np.int32))

    state = int(states[:, 1].argmin())
    chosen = []
    for group, steps in zip(groups[::-1], trail[::-1], strict=True):
        state, index = divmod(int(steps[state]), len(group))
        chosen.append(index)
    return chosen[::-1]


def _greedy(groups: Sequence[Sequence[Option]], upgrades: list[_Upgrade], budget: float) -> tuple[list[int], float]:
    """Take upgrades from the best value down. Return them, and the value of the first that did not fit."""
    chosen = [group.index(min(group)) for group in groups]
    left = budget - sum(min(group)[0] for group in groups)
    price = 0.0
    for value, number, old, new in upgrades:
        extra = groups[number][new][0] - groups[number][old][0]
        if chosen[number] == old and extra <= left:
            chosen[number] = new
            left -= extra
        else:
            price = price or value
    return chosen, price


def _upgrades(groups: Sequence[Sequence[Option]]) -> list[_Upgrade]:
    """The steps along each group's lower hull, best value first."""

    def value(old: Option, new: Option) -> float:
        return (old[1] - new[1]) / (new[0] - old[0])

    steps = []
    for number, group in enumerate(groups):
        hull: list[Option] = []
        for option in sorted(group):
            if not hull or option[1] < hull[-1][1]:
                while len(hull) > 1 and value(hull[-2], hull[-1]) <= value(hull[-1], option):
                    hull.pop()
                hull.append(option)
        steps += [(value(old, new), number, group.index(old), group.index(new)) for old, new in pairwise(hull)]
    return sorted(steps, key=lambda step: -step[0])

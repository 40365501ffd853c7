"""Which activation of a quantized graph stands for which of the original: by name, and else through the graph."""

import itertools
from collections.abc import Container, Iterable
from functools import cache
from typing import Any

from numpy.typing import NDArray

from fewbits._engines.graphs.activations import Activation, Activations
from fewbits._engines.graphs.graph import Role
from fewbits._engines.graphs.likeness import are_like_weights, corner_of

#: From the actual's activations to the reference's.
Partners = dict[Activation, Activation]


def match(reference: Activations, actual: Activations, certain: Partners) -> Partners:
    """Pair as many activations as can be, besides the `certain` pairs."""
    matcher = _Matcher(reference, actual)
    by_name = matcher.completed(certain, trusts_names=True)
    # Two exports that number their tensors give one name to different ones.
    by_graph = matcher.completed(certain, trusts_names=False)
    return max(by_name, by_graph, key=_agreeing_pairs)


def nearest_among(activation: Activation, chosen: Container[Activation]) -> frozenset[Activation]:
    """Follow the activation's sources back to the first that are `chosen`."""
    return frozenset(source for source in _ancestors(activation, chosen) if source in chosen)


def steps_to(activation: Activation, paired: Container[Activation]) -> list[Activation]:
    """List what is computed on the way from the nearest `paired` activations to this one, which comes last."""
    return [*(source for source in _ancestors(activation, paired) if source not in paired), activation]


def _ancestors(activation: Activation, last: Container[Activation]) -> set[Activation]:
    seen = set()
    waiting = list(activation.sources)
    while waiting:
        source = waiting.pop()
        if source not in seen:
            seen.add(source)
            if source not in last:
                waiting += source.sources
    return seen


def _agreeing_pairs(partners: Partners) -> int:
    """Count the pairs that the same kind of operator computes from the same pairs."""
    paired = set(partners.values())
    count = 0
    for theirs, ours in partners.items():
        sources = {partners[source] for source in nearest_among(theirs, partners)}
        kinds = {step.kind for step in steps_to(ours, paired)}
        if theirs.kind in kinds and sources == nearest_among(ours, paired):
            count += 1
    return count


class _Matcher:
    def __init__(self, reference: Activations, actual: Activations) -> None:
        self.reference = reference
        self.actual = actual
        self.namesakes = dict(self._namesakes())
        self.named = set(self.namesakes.values())
        self.by_recipe: dict[tuple[str | None, frozenset[Activation]], list[Activation]] = {}
        for ours in reference.all:
            if ours.is_real:
                self.by_recipe.setdefault((ours.kind, ours.sources), []).append(ours)
        self.weighted = [ours for ours in reference.all if ours.is_real and reference.weight_of(ours)]
        self.partners: Partners = {}
        self.taken: set[Activation] = set()
        self._corner = cache(_weight_corner)

    def completed(self, certain: Partners, *, trusts_names: bool) -> Partners:
        self.partners = dict(certain)
        self.taken = set(certain.values())
        if trusts_names:
            for theirs, ours in self.namesakes.items():
                self._pair(theirs, self._past_dropped_clamp(theirs, ours))
        for theirs in self.actual.all:
            if theirs.is_real and theirs not in self.partners and (found := self._counterpart(theirs)):
                self._pair_chains(_chain_from(theirs), _chain_from(found))
        return self.partners

    def _namesakes(self) -> Iterable[tuple[Activation, Activation]]:
        for theirs in self.actual.all:
            # The last form is the one that the model goes on with. onnxruntime adds the suffix to codes.
            names = [*reversed(theirs.forms), theirs.forms[0].removesuffix("_quantized")]
            ours = next((self.reference.of[name] for name in names if name in self.reference.of), None)
            if ours is not None and ours.is_real and theirs.is_real:
                yield theirs, ours

    def _past_dropped_clamp(self, theirs: Activation, ours: Activation) -> Activation:
        """A quantizer may leave a Relu's work to the grid before it, and keep the name of the Relu's input."""
        following = _chain_from(ours)[1:2]
        if not following or following[0].role is not Role.CLAMP or following[0] in self.named:
            return ours
        is_kept = any(reader.role is Role.CLAMP for reader in theirs.readers)
        has_grid = self.actual.graph.tensors[theirs.compared_form].grid is not None
        return following[0] if has_grid and not is_kept else ours

    def _pair(self, theirs: Activation, ours: Activation) -> None:
        if theirs not in self.partners and ours not in self.taken:
            self.partners[theirs] = ours
            self.taken.add(ours)

    def _counterpart(self, theirs: Activation) -> Activation | None:
        """Find the same kind of operator on the same sources. After a fusion, the weights alone pick up the trail."""
        sources = frozenset(self.partners[source] for source in nearest_among(theirs, self.partners))
        candidates = [ours for ours in self.by_recipe.get((theirs.kind, sources), ()) if self._is_free(theirs, ours)]
        if len(candidates) > 1:
            namesake = self.namesakes.get(theirs)
            return max(candidates, key=lambda ours: (self._share_weights(theirs, ours), ours is namesake))
        if candidates:
            return candidates[0]
        if self.actual.weight_of(theirs) is None:
            return None
        candidates = [ours for ours in self.weighted if ours.kind == theirs.kind and self._is_free(theirs, ours)]
        return next((ours for ours in candidates if self._share_weights(theirs, ours)), None)

    def _is_free(self, theirs: Activation, ours: Activation) -> bool:
        """Whether neither it nor what may be folded into it already has a partner elsewhere."""
        chain = _chain_from(ours)
        expected = {self.partners[link] for link in _chain_from(theirs) if link in self.partners}
        return ours not in self.taken and self.taken.intersection(chain) <= expected

    def _share_weights(self, theirs: Activation, ours: Activation) -> bool:
        our_corner = self._corner(self.reference, ours)
        their_corner = self._corner(self.actual, theirs)
        if our_corner is None or their_corner is None:
            return False
        return are_like_weights(our_corner, their_corner)

    def _pair_chains(self, theirs: list[Activation], ours: list[Activation]) -> None:
        """Pair two operators and their followers. Where one side has folded some of those, only the results pair."""
        last = theirs[-1].operator
        if last is not None and last.lacks_bias and any(link.role is Role.AFFINE for link in ours[1:]):
            ours = ours[:1]  # The bias has gone into the next operator.
        # From the ends backwards: the results are the same, and so is what the same operators made them from.
        for their_link, our_link in zip(reversed(theirs), reversed(ours), strict=False):
            self._pair(their_link, our_link)
            if their_link.kind != our_link.kind:
                break
        # From the starts onwards: nothing was folded into two links that the same operator follows.
        links = list(zip(theirs, ours, strict=False))
        for link, (their_next, our_next) in itertools.pairwise(links):
            if their_next.kind != our_next.kind:
                break
            self._pair(*link)


def _chain_from(activation: Activation) -> list[Activation]:
    """Return it with the biases, norms and clamps that follow it alone, which a quantizer may fold into it."""
    chain = [activation]
    while len(chain[-1].readers) == 1 and not chain[-1].is_output:
        follower = chain[-1].readers[0]
        if follower.role not in (Role.AFFINE, Role.CLAMP) or len(follower.sources) > 1:
            break
        chain.append(follower)
    return chain


def _weight_corner(activations: Activations, activation: Activation) -> NDArray[Any] | None:
    weight = activations.weight_values(activation)
    return None if weight is None else corner_of(weight)

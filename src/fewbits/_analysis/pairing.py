"""Which name on one side goes with which on the other, and what is left over."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from fewbits._checkpoints.selection import reason_to_leave_out
from fewbits._report import Row
from fewbits._report.gaps import ONLY_ACTUAL, ONLY_REFERENCE
from fewbits._words import first_few


@dataclass
class Pairing:
    """What the caller asked for: `names` from reference to actual, and globs on the reference's names."""

    names: Mapping[str, str]
    include: list[str]
    exclude: list[str]

    def partner_of(self, name: str) -> str:
        """A pair of names also pairs all that lies under them, as `a.weight` lies under `a`."""
        parts = name.split(".") if self.names else []
        for depth in range(len(parts), -1, -1):
            if (prefix := ".".join(parts[:depth])) in self.names:
                return ".".join(part for part in (self.names[prefix], *parts[depth:]) if part)
        return name

    def pair(
        self,
        reference: Collection[str],
        actual: Collection[str],
        labels: tuple[str, str],
        why_left_out: Callable[[str, list[str], list[str]], str | None] = reason_to_leave_out,
    ) -> tuple[dict[str, str], list[Row]]:
        """The chosen pairs, and every other name with its reason."""
        for side, label, given in zip((reference, actual), labels, (self.names, self.names.values()), strict=True):
            for name in given:
                if name and name not in side and not any(other.startswith(f"{name}.") for other in side):
                    raise ValueError(f"names gives {name!r}, but {label} has nothing of that name")
        partners = {name: self.partner_of(name) for name in reference}
        claimed = {partner for name, partner in partners.items() if partner != name}
        pairs, skipped = {}, []
        for name, partner in partners.items():
            is_alone = partner not in actual or (partner == name and name in claimed)
            if reason := why_left_out(name, self.include, self.exclude) or (is_alone and ONLY_REFERENCE):
                skipped.append({"name": name, "reason": reason})
            else:
                pairs[name] = partner
        taken = set(partners.values())
        for name in (name for name in actual if name not in taken):
            skipped.append({"name": name, "reason": why_left_out(name, self.include, self.exclude) or ONLY_ACTUAL})
        return pairs, skipped


def nothing_to_compare(labels: tuple[str, str], skipped: list[Row]) -> ValueError:
    reasons: dict[str, list[str]] = {}
    for entry in skipped:
        reasons.setdefault(entry["reason"], []).append(entry["name"])
    details = "; ".join(f"{reason}: {first_few(names, 2)}" for reason, names in reasons.items())
    hint = ". If the names differ, pair them with names= or --name" if ONLY_ACTUAL in reasons else ""
    return ValueError(f"nothing to compare between {labels[0]} and {labels[1]} ({details or 'no tensors'}){hint}")

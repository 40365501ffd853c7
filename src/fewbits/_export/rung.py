"""One output of an export, once its schemes are chosen. A ladder has several, and any other export has one."""

from collections.abc import Mapping
from typing import NamedTuple

from fewbits._checkpoints.tensor import Encoder, Encoding
from fewbits._planning import Plan
from fewbits._planning.choosing import Choice
from fewbits._planning.request import Budget, Request, Selection
from fewbits._targets.layout import Layout


class Rung(NamedTuple):
    request: Request
    #: What tells it from a ladder's other files, as in `-hf REPO:TAG`. It is empty outside a ladder.
    tag: str
    #: With its globs resolved to names.
    selection: Selection
    choice: Choice
    layout: Layout
    encodings: Mapping[str, Encoding]
    #: Gives the encodings for other largest magnitudes.
    encode: Encoder
    #: The command that would make it alone.
    recipe: str

    def plan(self) -> Plan | None:
        """Return the plan that was made, if a budget asked for one."""
        return self.choice.plan() if isinstance(self.request, Budget) else None

"""The planner: which scheme each weight gets.

`candidates` lists what each may get, `losses` says what each of those would cost, and `choose` picks.
"""

from fewbits._planning.plan import Plan

__all__ = ["Plan"]

"""Which scheme each tensor gets. Nothing here touches a tensor's values."""

from fewbits._planning.plan import Plan

__all__ = ["Plan"]

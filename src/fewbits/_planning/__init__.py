"""Which scheme each tensor gets, and what each target can hold. Nothing here touches a tensor."""

from fewbits._planning.plan import Plan
from fewbits._planning.roles import fused_group, is_expert, reason_to_keep
from fewbits._planning.targets import TARGETS, Target, target_named

__all__ = ["TARGETS", "Plan", "Target", "fused_group", "is_expert", "reason_to_keep", "target_named"]

"""Which scheme each tensor gets, and what each target can hold. Nothing here touches a tensor."""

from fewbits._architectures.architecture import fused_group, is_expert, reason_to_keep
from fewbits._checkpoints.targets import TARGETS, Target, target_named
from fewbits._planning.plan import Plan

__all__ = ["TARGETS", "Plan", "Target", "fused_group", "is_expert", "reason_to_keep", "target_named"]

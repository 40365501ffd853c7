"""The result of `divergence.score`, for callers that must load without torch."""

from fewbits._engines.score import Score

__all__ = ["Score"]

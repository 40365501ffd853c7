"""How far a model's predictions on some text are from the original's."""

from typing import NamedTuple


class Score(NamedTuple):
    #: The mean KL from the original, in nats per token, and its standard error.
    kl: float
    standard_error: float
    #: The share of positions at which both models find the same token the most likely.
    same_top: float
    original_perplexity: float
    perplexity: float
    tokens: int
    #: The 99th percentile of the tokens' KLs, and the largest.
    kl_p99: float
    kl_max: float

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.4g} nats per token (standard error {self.standard_error:.2g}), the same top token "
            f"{self.same_top:.1%} of the time, perplexity {self.perplexity:.2f} against {self.original_perplexity:.2f}"
        )

"""How far a model's predictions on some text are from the original's."""

import math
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

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.kl)

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.4g} nats per token (standard error {self.standard_error:.2g}), the same top token "
            f"{self.same_top:.1%} of the time, perplexity {self.perplexity:.2f} against {self.original_perplexity:.2f}"
        )


class EmbeddingScore(NamedTuple):
    """How far an embedding model's outputs are from the original's. An embedding that is not finite makes both NaN."""

    #: The mean cosine between the two models' embeddings of the same text, and the lowest.
    cosine: float
    worst_cosine: float
    #: How many were compared: one for each piece of text, or for each token if the file pools nothing.
    embeddings: int
    tokens: int
    #: Whether the model has a head above the embeddings, which the score leaves out: a reranker or a diffusion model.
    leaves_out_head: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.cosine)

    def __str__(self) -> str:
        head = ", below the model's head" if self.leaves_out_head else ""
        return (
            f"a mean cosine of {self.cosine:.6f} over {self.embeddings:,} embeddings{head}, "
            f"and {self.worst_cosine:.6f} at worst"
        )

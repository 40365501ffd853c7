"""Drawing tokens from a model's predictions."""

import torch


def drawn_tokens(probabilities: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    """Draw a token for each row, as [rows, 1]. `uniform` has the random numbers, so that no device decides them."""
    cumulative = probabilities.cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True)
    return tokens.clamp_(max=cumulative.shape[1] - 1)

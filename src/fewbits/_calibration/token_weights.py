"""What each token counts for in a projection's Hessian.

A few tokens, such as a sample's first, have a residual stream of many times the usual size, and all others attend to
them: see "Massive Activations in Large Language Models" (Sun and others, 2024). Their error reaches every token.
"""

import torch

#: The weight of such an attention sink, and the most that any token gets.
HEAVIEST = 8
#: A token whose stream is this many times the usual size is taken for a sink.
_SINK_SIZE = 4


def by_stream_size(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    """Return each token's weight, as [tokens, 1], from the residual stream before and after a layer.

    A norm divides by the stream's size, so error matters less where that is large.
    """
    size = torch.maximum(before.norm(dim=-1), after.norm(dim=-1)).reshape(-1, 1)
    return (size.median() / size).nan_to_num(1).clamp(max=HEAVIEST)


def with_sinks_raised(weights: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """Give attention sinks the heaviest weight, except in the layer that blows their stream up.

    There a sink counts as any token, since later norms undo an error in that size. If it counted for more, the error
    of the one huge weight that does this would be fed into all other tokens.
    """
    is_sink = weights <= 1 / _SINK_SIZE
    is_blown_up = weights <= by_stream_size(before, before) / _SINK_SIZE
    sink_weights = torch.where(is_blown_up, 1.0, HEAVIEST)
    return torch.where(is_sink, sink_weights, weights)


def capped(weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """Lower the weights of tokens whose input is huge, as a sink's can be. They would be all that a Hessian holds."""
    size: torch.Tensor = inputs.norm(dim=1, keepdim=True).float() * weights
    largest_allowed = HEAVIEST * size.median()
    return weights * (largest_allowed / size).nan_to_num(1).clamp(min=1e-6, max=1)


def cap_drift(drift: torch.Tensor, weights: torch.Tensor) -> None:
    """Scale an attention sink's drift down, in place. Repairing all of it would spoil every other token."""
    drift *= capped(weights, drift) / weights

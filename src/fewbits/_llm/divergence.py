"""The KL divergence from one model's predictions to those of the same model with other weights."""

from collections.abc import Callable

import torch

from fewbits._checkpoints import Checkpoint
from fewbits._llm.samples import in_batches
from fewbits._llm.scratch import Scratch
from fewbits._llm.stream import LayerStream, running


def divergence(
    reference: LayerStream,
    weights: Checkpoint,
    tokens: torch.Tensor,
    scratch: Scratch,
    progress: Callable[[int, int], object],
) -> float:
    """The mean, in nats per token."""
    actual, batches, flows, total = reference.of(weights), in_batches(tokens), [], 0.0
    with running():
        for number, stream in enumerate((reference, actual)):
            flows.append(flow := stream.start(batches, scratch))
            for layer in stream.layers():
                progress(number * len(stream) + layer.number, 2 * len(stream))
                flow.advance(layer)
        with reference.head(), actual.head(reference):
            for batch in flows[0].batches:
                for ours, theirs in zip(*(reference.chunks(flow.hidden[batch]) for flow in flows), strict=True):
                    expected = reference.logits(ours).log_softmax(-1)
                    gap = expected - actual.logits(theirs).log_softmax(-1)
                    total += float(gap.mul_(expected.exp_()).sum(-1).double().sum())
    return max(total / tokens.numel(), 0.0)

"""A backward pass, a layer at a time, of the loss on labels that are drawn from the model's own predictions.

The second moments of these gradients are the Fisher information, which is the curvature of the KL.
"""

from collections.abc import Callable, Iterator, Sequence

import torch

from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.transformers.drawing import drawn_tokens
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.scratch import Activations, Scratch
from fewbits._engines.transformers.snapshot import Snapshot
from fewbits._engines.transformers.stream import LayerStream


def backward_through(
    stream: LayerStream,
    batches: Sequence[torch.Tensor],
    seed: int,
    scratch: Scratch,
    progress: Callable[[int, int], object],
    kept: KeptFiles | None = None,
    at_embedding: Callable[[torch.Tensor, torch.Tensor], None] | None = None,
) -> Iterator[tuple[Layer, Callable[[], None]]]:
    """Each loaded layer, last first, with a function that the caller must call once its own hooks are on the layer.

    The function runs each batch forward and backward through the layer. With `kept`, a later call leaves out the
    layers that the caller has finished. At the end, `at_embedding` gets each batch and its first layer's gradient.
    """
    flow, steps = stream.start(batches, scratch), 4 * len(stream)
    # These grow with the model's depth, so they all go to disk.
    inputs = Activations(Scratch(0, scratch.folder))
    for layer in stream.layers():
        progress(layer.number, steps)
        for batch in flow.batches:
            inputs[layer.number, batch] = flow.hidden[batch]
        flow.advance(layer)

    gradients, generator = flow.hidden, torch.Generator().manual_seed(seed)
    snapshot = Snapshot(kept, [flow])
    left = snapshot.restore(stream.device).get("left", len(stream))
    if left == len(stream):
        with stream.head():
            for batch in flow.batches:
                gradients[batch] = _gradient_at_head(stream, flow.hidden[batch], generator)

    for layer in stream.layers(reversed(range(left))):
        progress(steps - 3 * (layer.number + 1), steps)

        def run(layer: Layer = layer) -> None:
            for batch in flow.batches:
                hidden = inputs[layer.number, batch].requires_grad_()
                with torch.enable_grad():
                    flow.run(layer, batch, hidden.clone()).backward(gradients[batch])
                gradients[batch] = torch.zeros_like(hidden) if hidden.grad is None else hidden.grad

        yield layer, run
        snapshot.save({"left": layer.number})

    if at_embedding is not None:
        with stream.embedding():
            for batch in flow.batches:
                at_embedding(batches[batch], gradients[batch])


def _gradient_at_head(stream: LayerStream, hidden: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not hidden.isfinite().all():
        raise ValueError("the model gives NaN or infinity on this text, so it has no gradients")
    gradient = torch.empty_like(hidden)
    for chunk, room in zip(stream.chunks(hidden), stream.chunks(gradient), strict=True):
        with torch.enable_grad():
            logits = stream.logits(chunk := chunk.detach().requires_grad_())
        probabilities = logits.detach().float().softmax(-1)
        draws = torch.rand(len(logits), 1, generator=generator, device="cpu").to(stream.device)
        labels = drawn_tokens(probabilities, draws)
        # The gradient of the cross-entropy.
        probabilities.scatter_add_(1, labels, torch.full_like(draws, -1))
        room.copy_(torch.autograd.grad(logits, chunk, probabilities.to(logits.dtype))[0])
    return gradient

"""A backward pass, a layer at a time, of the loss on labels that are drawn from the model's own predictions.

The second moments of these gradients are the Fisher information, which is the curvature of the KL.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch

from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._engines.transformers.drawing import drawn_tokens
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.scratch import Activations, Scratch
from fewbits._engines.transformers.snapshot import Snapshot
from fewbits._engines.transformers.stream import LayerStream

#: For progress: going back through a layer takes this many times as long as going forward.
_BACKWARD_STEPS = 3

#: Gives a context within which a layer's backward pass is run.
LayerWatcher = Callable[[Layer], AbstractContextManager[None]]


def backward_through(
    stream: LayerStream,
    batches: Sequence[torch.Tensor],
    seed: int,
    scratch: Scratch,
    progress: Callable[[int, int], object],
    kept: KeptFiles | None = None,
    at_embedding: Callable[[torch.Tensor, torch.Tensor], None] | None = None,
) -> Iterator[tuple[Layer, Callable[[], None]]]:
    """Yield each loaded layer, last first, with a function that runs each batch forward and backward through it.

    The caller must call that function, once its own hooks are on the layer. With `kept`, a later call leaves out the
    layers that the caller has finished. At the end, `at_embedding` gets each batch and its first layer's gradient.
    """
    steps = (1 + _BACKWARD_STEPS) * len(stream)
    states = stream.start(batches, scratch)
    layer_inputs = Activations(scratch.for_layer_inputs())
    for layer in stream.layers():
        progress(layer.number, steps)
        for batch in states.batches:
            layer_inputs[layer.number, batch] = states.hidden[batch]
        states.advance(layer)

    # The gradients take the place of the hidden states, so a snapshot of those saves them.
    gradients = states.hidden
    snapshot = Snapshot(kept, [states])
    layers_left = snapshot.restore(stream.device).get("left", len(stream))
    if layers_left == len(stream):
        generator = torch.Generator().manual_seed(seed)
        with stream.head():
            for batch in states.batches:
                gradients[batch] = _gradient_at_head(stream, states.hidden[batch], generator)

    def run_backward(layer: Layer) -> None:
        for batch in states.batches:
            hidden = layer_inputs[layer.number, batch].requires_grad_()
            with torch.enable_grad():
                states.run(layer, batch, hidden.clone()).backward(gradients[batch])
            gradients[batch] = torch.zeros_like(hidden) if hidden.grad is None else hidden.grad

    for layer in stream.layers(reversed(range(layers_left))):
        progress(steps - _BACKWARD_STEPS * (layer.number + 1), steps)
        yield layer, partial(run_backward, layer)
        snapshot.save({"left": layer.number})

    if at_embedding is not None:
        with stream.embedding():
            for batch in states.batches:
                at_embedding(batches[batch], gradients[batch])


def _gradient_at_head(stream: LayerStream, hidden: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not hidden.isfinite().all():
        raise ValueError("the model gives NaN or infinity on this text, so it has no gradients")
    gradient = torch.empty_like(hidden)
    for chunk, chunk_gradient in zip(stream.chunks(hidden), stream.chunks(gradient), strict=True):
        chunk = chunk.detach().requires_grad_()
        with torch.enable_grad():
            logits = stream.logits(chunk)
        probabilities = logits.detach().float().softmax(-1)
        uniform = torch.rand(len(logits), 1, generator=generator, device="cpu").to(stream.device)
        labels = drawn_tokens(probabilities, uniform)
        # The cross-entropy's gradient at the logits is the probabilities, less 1 at the label.
        probabilities.scatter_add_(1, labels, torch.full_like(uniform, -1))
        chunk_gradient.copy_(torch.autograd.grad(logits, chunk, probabilities.to(logits.dtype))[0])
    return gradient

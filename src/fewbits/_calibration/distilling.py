"""Learning a factor for each block's scale, so that the whole quantized model predicts what the original does.

The idea is that of the end-to-end phase of "EfficientQAT" (Chen and others, 2024), with the KL as the loss. The codes
stay as they are. Each step takes one sample forward and back through the model, a layer at a time.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from fewbits._calibration.effort import DISTILLING_STEPS, is_worth_distilling
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.kept_files import KeptFiles
from fewbits._checkpoints.rescaled import Factors, keep_factors, rescaled
from fewbits._engines.snapshot import finish
from fewbits._engines.transformers.backward import backward_through, taking_gradients
from fewbits._engines.transformers.opening import ModelOnText
from fewbits._engines.transformers.scorer import Scorer
from fewbits._engines.transformers.scratch import Activations, Scratch
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Location

#: Adam's first step in a factor's logarithm, which falls to zero, and how fast its two means forget.
_LEARNING_RATE = 4e-3
_GRADIENT_DECAY = 0.8
_SQUARE_DECAY = 0.99
#: Samples that take no step. The factors are kept only if they lower the KL on these.
_CHECKED_SAMPLES = 2


def blocks_to_distill(quantized: Checkpoint, model: ModelOnText) -> dict[str, int]:
    """Return the block length of each weight whose scales are learnt. With many bits, there are none."""
    # A model that is held whole never reads its weights again.
    if not model.stream.is_streamed or len(model.samples.tokens) <= _CHECKED_SAMPLES:
        return {}
    blocks = {}
    values = 0
    bits = 0.0
    for tensor in quantized.tensors:
        if tensor.encoding is None or tensor.name == model.stream.head_name:
            continue
        format = tensor.encoding.scheme.format
        rows, columns = tensor.shape
        values += rows * columns
        bits += rows * columns * format.bits
        if format._is_ggml:
            blocks[tensor.name] = format._block_in(columns)
    return blocks if is_worth_distilling(bits, values) else {}


class Teacher:
    """The original's last hidden states, on samples that are spread over the text. They serve every rung."""

    def __init__(self, model: ModelOnText) -> None:
        tokens = model.samples.tokens
        count = min(len(tokens), DISTILLING_STEPS + _CHECKED_SAMPLES)
        # A file's samples come before the model's own, and the last steps should not see only one kind.
        order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0), device="cpu")
        self.samples = tokens[order[:count]].split(1)
        self.stream = model.stream
        self.hidden = _last_hidden_states(self.stream, self.samples, model.scratch)


class Distillation:
    def __init__(self, teacher: Teacher, quantized: Checkpoint, blocks: Mapping[str, int], scratch: Scratch) -> None:
        self._teacher = teacher
        self._blocks = blocks
        self._scratch = scratch
        #: For each weight: its factors' logarithms, and Adam's means of their gradients and of those squared.
        self._state = Activations(scratch)
        for name, block in blocks.items():
            rows, columns = quantized[name].shape
            self._state[name] = torch.zeros(3, rows, columns // block)
        #: The factors that were read last. A weight is read in many slabs.
        self._cached: dict[str, Factors] = {}
        # It decodes what the file would hold, float16's rounding included.
        views = {name: rescaled(quantized[name], partial(self._factors, name)) for name in blocks}
        self._stream = teacher.stream.of(quantized.with_tensors(views))

    def run(self, kept: KeptFiles, progress: Callable[[int, int], object]) -> None:
        steps = len(self._teacher.samples) - _CHECKED_SAMPLES
        kl_before = self._checked_kl()
        for step in range(steps):
            progress(step, steps)
            self._step(step, steps)
        if self._checked_kl() < kl_before:
            for name in self._blocks:
                keep_factors(kept, name, self._factors(name))
        finish(kept, {})

    def _factors(self, name: str) -> Factors:
        factors = self._cached.get(name)
        if factors is None:
            factors = self._state[name][0].exp().cpu().numpy()
            self._cached = {name: factors}
        return factors

    def _step(self, step: int, steps: int) -> None:
        stream = self._stream
        sample = _CHECKED_SAMPLES + step
        batches = [self._teacher.samples[sample]]
        loss = partial(self._kl_gradient, sample)
        for layer, run_backward in backward_through(stream, batches, loss, self._scratch, lambda done, total: None):
            locations = stream.locations(layer, self._blocks)
            with taking_gradients(stream, locations, partial(self._learn, locations, step, steps)):
                run_backward()

    def _kl_gradient(self, sample: int, hidden: torch.Tensor) -> torch.Tensor:
        stream = self._stream
        original = self._teacher.stream
        gradient = torch.empty_like(hidden)
        chunks = map(stream.chunks, (hidden, self._teacher.hidden[sample], gradient))
        with original.head():
            for chunk, original_chunk, chunk_gradient in zip(*chunks, strict=True):
                chunk = chunk.detach().requires_grad_()
                with torch.enable_grad():
                    logits = stream.logits(chunk)
                # The KL's gradient at the logits is the difference of the probabilities.
                difference = logits.detach().softmax(-1).sub_(original.logits(original_chunk).softmax(-1))
                chunk_gradient.copy_(torch.autograd.grad(logits, chunk, difference)[0])
        return gradient

    def _learn(
        self, locations: Mapping[str, Location], step: int, steps: int, parameter: str, gradient: torch.Tensor
    ) -> None:
        """Take Adam's step for the weights in this parameter. It shows when their layer is next loaded."""
        for name, location in locations.items():
            if location.parameter != parameter:
                continue
            by_value = location.within(gradient) * self._stream.weight_at(location)
            by_block = by_value.unflatten(1, (-1, self._blocks[name])).sum(2)
            state = self._state[name]
            logarithms, mean, mean_square = state
            mean.lerp_(by_block, 1 - _GRADIENT_DECAY)
            mean_square.lerp_(by_block.square(), 1 - _SQUARE_DECAY)
            # Both means started from zero.
            direction = mean / (1 - _GRADIENT_DECAY ** (step + 1))
            size = (mean_square / (1 - _SQUARE_DECAY ** (step + 1))).sqrt()
            logarithms -= _LEARNING_RATE * (1 - step / steps) * direction / (size + 1e-8)
            self._state[name] = state
        self._cached = {}

    def _checked_kl(self) -> float:
        stream = self._stream
        original = self._teacher.stream
        samples = self._teacher.samples[:_CHECKED_SAMPLES]
        hidden = _last_hidden_states(stream, samples, self._scratch)
        scorer = Scorer(torch.cat(samples))
        with original.head(), stream.head():
            for sample in range(len(samples)):
                pairs = zip(stream.chunks(self._teacher.hidden[sample]), stream.chunks(hidden[sample]), strict=True)
                for original_chunk, chunk in pairs:
                    scorer.add(original.logits(original_chunk), stream.logits(chunk))
        return scorer.score().kl


def _last_hidden_states(stream: LayerStream, samples: tuple[torch.Tensor, ...], scratch: Scratch) -> Activations:
    states = stream.start(samples, scratch)
    for layer in stream.layers():
        states.advance(layer)
    return states.hidden

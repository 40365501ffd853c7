"""Predicting the KL of quantizing each projection alone, from one backward pass.

Each token's label is drawn from the model's own prediction. With g the gradient of the summed loss at a layer's output,
x its input and D the weight's error, g * (D x) is summed over a sample's tokens for each output row, and squared. The
prediction is the total over rows and samples, over twice the number of tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from fewbits._formats import Scheme
from fewbits._llm.language import LanguageModel
from fewbits._ops import fake_quantize


def predicted_kl(
    model: LanguageModel,
    options: Mapping[str, dict[str, Any]],
    schemes: Sequence[Scheme],
    seed: int,
    progress: Callable[[int, int], object],
) -> dict[str, list[float]]:
    """For each scheme, on those named weights that are projections. `options` has `fake_quantize`'s for each."""
    sums: dict[str, torch.Tensor] = {}

    def watch(name: str, weight: torch.Tensor) -> Callable[..., None]:
        def score(gradient: torch.Tensor, given: torch.Tensor) -> None:
            widened, is_transposed = weight.float(), not isinstance(projections[name], nn.Linear)
            # Summing over tokens first takes one product for all schemes. It is dropped before the next layer's.
            pair = gradient.flatten(0, -2), given.flatten(0, -2)
            product = pair[1].T @ pair[0] if is_transposed else pair[0].T @ pair[1]
            totals, error = (
                sums.setdefault(name, torch.zeros(len(schemes), dtype=torch.float64)),
                torch.empty_like(widened),
            )
            for index, scheme in enumerate(schemes):
                fake_quantize(widened, scheme, **options[name], out=error).sub_(widened)
                totals[index] += error.mul_(product).sum(0 if is_transposed else 1).double().square().sum()

        def hook(_: nn.Module, arguments: tuple[torch.Tensor], output: torch.Tensor) -> None:
            if output.requires_grad:
                given = [arguments[0].detach()]
                output.register_hook(lambda gradient: score(gradient, given.pop()))

        return hook

    projections, generator = model.projections(options), torch.Generator().manual_seed(seed)
    with model.running(), ExitStack() as hooks:
        for name, module in projections.items():
            hooks.enter_context(module.register_forward_hook(watch(name, module.weight)))  # type: ignore[arg-type]
        for done, sample in enumerate(model.samples):
            progress(done, len(model.samples))
            _backward(model, sample[None], generator)
    return {name: (totals / (2 * model.samples.numel())).tolist() for name, totals in sums.items()}


def _backward(model: LanguageModel, tokens: torch.Tensor, generator: torch.Generator) -> None:
    def track(_: nn.Module, arguments: Any, output: torch.Tensor) -> torch.Tensor:
        # A copy, which the model may change in place.
        return output.requires_grad_().clone()

    with torch.inference_mode(False), torch.enable_grad(), model.saving_weights_as_stored():
        with model.model.get_input_embeddings().register_forward_hook(track):
            hidden = model.hidden(tokens)
        if not hidden.isfinite().all():
            raise ValueError("the model gives NaN or infinity on this text, so no KL can be predicted")
        gradients: list[torch.Tensor] = []
        for chunk in model.chunks(hidden.detach()):
            predicted = model.log_probabilities(chunk := chunk.detach().requires_grad_())
            cumulative = predicted.detach().exp().cumsum_(-1)
            places = torch.rand(len(chunk), 1, generator=generator) * cumulative[:, -1:]
            labels = torch.searchsorted(cumulative, places, right=True).clamp_(max=cumulative.shape[1] - 1)
            gradients += torch.autograd.grad(predicted.gather(1, labels).sum(), chunk)
    hidden.backward(torch.cat(gradients).view_as(hidden))

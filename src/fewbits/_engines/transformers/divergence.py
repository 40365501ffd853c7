"""Scoring a model against the same model with its original weights."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fewbits._architectures import meta_model
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.runtime_rounding import Rounded
from fewbits._engines.transformers.products import running
from fewbits._engines.transformers.rounding import rounding_in
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.score import Score
from fewbits._engines.transformers.scratch import Scratch
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Weights, weightless_model
from fewbits._progress import Stage, begin

#: Neighbouring tokens' errors go together, so the standard error is that of the means of runs of this many.
_RUN = 64


def score(
    reference: LayerStream,
    weights: Checkpoint,
    tokens: torch.Tensor,
    scratch: Scratch,
    progress: Callable[[int, int], object],
    rounding: Mapping[str, Rounded],
    config: Any = None,
    reference_rounding: Mapping[str, Rounded] | None = None,
) -> Score:
    """`rounding` is what a runtime does, by site, as it runs the model with these `weights` and any other `config`."""
    begin(Stage.SCORE)
    actual = copy.copy(reference)
    actual.config = reference.config if config is None else config
    actual = actual.of(weights)
    batches = in_batches(tokens)
    flows = []
    figures = list[torch.Tensor]()
    with running(reference.device):
        for number, stream in enumerate((reference, actual)):
            flows.append(flow := stream.start(batches, scratch))
            for layer in stream.layers():
                progress(number * len(stream) + layer.number, 2 * len(stream))
                with rounding_in(stream, layer, rounding if stream is actual else reference_rounding or {}):
                    flow.advance(layer)
        with reference.head(), actual.head(reference):
            for batch in flows[0].batches:
                labels = batches[batch].roll(-1, 1).reshape(-1, 1).to(reference.device)
                for ours, theirs in zip(*(reference.chunks(flow.hidden[batch]) for flow in flows), strict=True):
                    expected, found = reference.logits(ours).log_softmax(-1), actual.logits(theirs).log_softmax(-1)
                    figures.append(_by_token(expected, found, labels[: len(expected)]).cpu())
                    labels = labels[len(expected) :]
    kl, same_top, *log_likelihoods = torch.cat(figures, 1).double()
    # A sample's last token has no label.
    perplexities = (float(each.view(tokens.shape)[:, :-1].mean().neg().exp()) for each in log_likelihoods)
    runs = torch.stack([run.mean() for run in torch.tensor_split(kl, max(2, len(kl) // _RUN))])
    error = float(runs.std()) / math.sqrt(len(runs))
    return Score(
        max(float(kl.mean()), 0.0), error, float(same_top.mean()), next(perplexities), next(perplexities), len(kl)
    )


def config_that_fits(reference: LayerStream, weights: Checkpoint, stated: Mapping[str, Any]) -> Any:
    """Parse a config.json. Return None unless it builds the reference's kind of model, and `weights` fill that."""
    cpu = torch.device("cpu")
    with meta_model.quietly():
        try:
            config = meta_model.parsed_config(stated)
            model = weightless_model(config, cpu)
        except Exception:  # transformers raises many kinds.
            return None
        filled = Weights(model, weights, reference.architecture, cpu).sources
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    expected = {key: tensor.shape for key, tensor in reference.model.state_dict().items()}
    fits = expected.items() <= shapes.items() and all(key in filled for key in shapes.keys() - expected.keys())
    return config if fits and type(model) is type(reference.model) else None


def _by_token(expected: torch.Tensor, found: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """From log-probabilities, which it uses up: the KL, whether the top tokens agree, and both log-likelihoods."""
    same_top = found.gather(1, expected.argmax(-1, keepdim=True))[:, 0] == found.amax(-1)
    likelihoods = [each.gather(1, labels)[:, 0] for each in (expected, found)]
    return torch.stack([found.sub_(expected).mul_(expected.exp_()).sum(-1).neg_(), same_top, *likelihoods])

"""Scoring a model against the same model with its original weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fewbits._architectures import meta_model
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.runtime_rounding import ActivationQuantizer
from fewbits._engines.precision import running
from fewbits._engines.score import Score
from fewbits._engines.transformers.activations import rounding_in
from fewbits._engines.transformers.hidden_states import HiddenStates
from fewbits._engines.transformers.samples import in_batches
from fewbits._engines.transformers.scorer import Scorer
from fewbits._engines.transformers.scratch import Scratch
from fewbits._engines.transformers.stream import LayerStream
from fewbits._engines.transformers.weights import Weights, weightless_model
from fewbits._progress import Stage, begin


def score(
    reference: LayerStream,
    weights: Checkpoint,
    tokens: torch.Tensor,
    scratch: Scratch,
    progress: Callable[[int, int], object],
    rounding: Mapping[str, ActivationQuantizer],
    config: Any = None,
    reference_rounding: Mapping[str, ActivationQuantizer] | None = None,
) -> Score:
    """Score the model that has these `weights`, and any other `config`, against the reference.

    `rounding` and `reference_rounding` say how each model's runtime quantizes activations, by site.
    """
    begin(Stage.SCORE)
    quantized = reference.of(weights, config)
    batches = in_batches(tokens)
    layers = len(reference)

    def last_hidden_states(
        stream: LayerStream, quantizers: Mapping[str, ActivationQuantizer], first_step: int
    ) -> HiddenStates:
        states = stream.start(batches, scratch)
        for layer in stream.layers():
            progress(first_step + layer.number, 2 * layers)
            with rounding_in(stream, layer, quantizers):
                states.advance(layer)
        return states

    scorer = Scorer(tokens)
    with running(reference.device):
        reference_states = last_hidden_states(reference, reference_rounding or {}, first_step=0)
        quantized_states = last_hidden_states(quantized, rounding, first_step=layers)
        with reference.head(), quantized.head(lender=reference):
            for batch in reference_states.batches:
                reference_chunks = reference.chunks(reference_states.hidden[batch])
                quantized_chunks = reference.chunks(quantized_states.hidden[batch])
                for reference_chunk, quantized_chunk in zip(reference_chunks, quantized_chunks, strict=True):
                    scorer.add(reference.logits(reference_chunk), quantized.logits(quantized_chunk))
    return scorer.score()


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
    reference_shapes = {key: tensor.shape for key, tensor in reference.model.state_dict().items()}
    keeps_shapes = reference_shapes.items() <= shapes.items()
    fills_additions = all(key in filled for key in shapes.keys() - reference_shapes.keys())
    if keeps_shapes and fills_additions and type(model) is type(reference.model):
        return config
    return None

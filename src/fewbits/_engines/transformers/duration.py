"""Estimating how long each stage that runs the model will take, by timing a small piece of it on its device.

The pieces are one of the model's own layers and its head on a few hundred tokens, and a corner of a Hessian and of a
weight. They are scaled by counts that follow from the model. The forecast corrects the result as the work goes on.
"""

import math
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import torch

from fewbits._architectures import Projection, Role
from fewbits._engines.memory import GRADIENT_BLOCK
from fewbits._engines.precision import gains_from_bfloat16, running
from fewbits._engines.solver_time import TIMED_TOKENS, SolverCounts, seconds_of, seconds_to_solve, time_solver
from fewbits._engines.transformers.attention import quick_layers
from fewbits._engines.transformers.hidden_states import Layer
from fewbits._engines.transformers.model_sizes import ModelSizes
from fewbits._engines.transformers.scratch import Scratch
from fewbits._engines.transformers.stream import LayerStream
from fewbits._progress import Stage


class Workload(NamedTuple):
    """The tokens of each kind of work."""

    #: Those that the model writes, those on which it is observed, and those on which it is scored.
    written: int
    observed: int
    scored: int
    sample_length: int
    #: GPTQ's first sweep and its refinements.
    sweeps: int
    #: The quantized models that are calibrated together, and those that are scored.
    rungs: int
    scored_files: int


class _ModelPace(NamedTuple):
    """Seconds a token through all the layers, or through the head. A pass that no stage makes has 0."""

    forward: float
    quick_forward: float
    #: Forward and back to the layer's input.
    backward: float
    quick_backward: float
    head: float
    #: The seconds to load all the layers once.
    loading: float


def seconds_by_stage(
    stream: LayerStream, sizes: ModelSizes, stages: Collection[Stage], work: Workload
) -> dict[Stage, float]:
    if not stages:
        return {}
    with running(stream.device):
        # The solver goes first, since it compiles the kernels that the layers use too.
        solver = time_solver(sizes.widest or 1, stream.device)
        model = _time_model(stream, sizes, stages, work)
        counts = _solver_counts(stream, sizes)
        solving = 0.0
        if Stage.CALIBRATE in stages:
            solving = seconds_to_solve(counts, solver, work.observed, work.sweeps, stream.device)

    # The model writes with its weights in bfloat16, where that is faster, and needs the head for every token.
    writing = model.forward + model.head
    if gains_from_bfloat16(stream.device):
        writing *= solver.in_layers / solver.in_float32
    # A pass forward keeps each layer's input. On the way back each layer runs again, and so does the head.
    # The gradients of the weights take the same products as a pass forward.
    quick_pass = model.quick_forward + 2 * model.head + model.quick_backward
    if Stage.CALIBRATE in stages:
        predicting = quick_pass + model.quick_forward
    else:
        predicting = model.forward + 2 * model.head + model.backward + model.forward
    moments = counts.gradient_moments * solver.in_layers
    # Calibration and the score each run the original once, and every quantized model.
    observing = (1 + work.rungs) * model.quick_forward
    scoring = (1 + work.scored_files) * (model.forward + model.head)

    seconds = {
        Stage.OWN_TEXT: model.loading + work.written * writing,
        Stage.PREDICT: 2 * model.loading + work.observed * predicting,
        Stage.GRADIENTS: 2 * model.loading + work.observed * (quick_pass + moments),
        Stage.CALIBRATE: work.rungs * (model.loading + solving) + work.observed * observing,
        Stage.SCORE: (1 + work.scored_files) * model.loading + work.scored * scoring,
    }
    if Stage.PREDICT in stages and Stage.GRADIENTS in stages:
        # One backward pass serves both.
        seconds[Stage.PREDICT] += work.observed * moments
        seconds[Stage.GRADIENTS] = 0.0
    return {stage: seconds[stage] for stage in stages}


def _time_model(stream: LayerStream, sizes: ModelSizes, stages: Collection[Stage], work: Workload) -> _ModelPace:
    """Time the first layer, which alone can run without the others, and the head."""
    device = stream.device
    tokens = _random_tokens(stream, work)
    states = stream.start([tokens], Scratch(math.inf))
    output = states.hidden[0]

    def run_forward(layer: Layer) -> None:
        nonlocal output
        output = states.run(layer, 0)

    def run_backward(layer: Layer) -> None:
        hidden = states.hidden[0].requires_grad_()
        with torch.enable_grad():
            states.run(layer, 0, hidden.clone()).backward(torch.ones_like(output))

    def time_pass(run: Callable[[Layer], None], layer: Layer, needed_by: Collection[Stage]) -> float:
        if not any(stage in stages for stage in needed_by):
            return 0.0
        return seconds_of(partial(run, layer), device) * len(stream) / tokens.numel()

    # Every backward pass of a calibration is in low precision.
    going_back = [Stage.PREDICT, Stage.GRADIENTS]
    calibrates = Stage.CALIBRATE in stages
    start = time.perf_counter()
    for layer in stream.layers([0]):
        # Later layers may hold experts. Those take longer to load, though a token passes through only a few.
        values = sum(parameter.numel() for parameter in layer.module.parameters())
        loading = (time.perf_counter() - start) * sizes.all_layers / max(values, 1)
        forward = time_pass(run_forward, layer, needed_by=stages)
        backward = time_pass(run_backward, layer, needed_by=[] if calibrates else going_back)
        with quick_layers(device):
            quick_forward = time_pass(run_forward, layer, needed_by=[Stage.GRADIENTS, Stage.CALIBRATE])
            quick_backward = time_pass(run_backward, layer, needed_by=going_back if calibrates else [])
    return _ModelPace(forward, quick_forward, backward, quick_backward, _time_head(stream, output), loading)


def _random_tokens(stream: LayerStream, work: Workload) -> torch.Tensor:
    """Make whole samples, since attention's time grows with their length. The model's own text is not written yet."""
    total = max(work.written, work.observed)
    samples = max(1, min(TIMED_TOKENS, total) // work.sample_length)
    vocabulary = stream.config.get_text_config().vocab_size
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocabulary, (samples, work.sample_length), generator=generator, device="cpu")


def _time_head(stream: LayerStream, hidden: torch.Tensor) -> float:
    chunk = stream.chunks(hidden)[0]
    with stream.head():
        seconds = seconds_of(lambda: stream.logits(chunk).log_softmax(-1), stream.device)
    return seconds / stream.positions_in(chunk)


def _solver_counts(stream: LayerStream, sizes: ModelSizes) -> SolverCounts:
    architecture = stream.architecture
    counts = SolverCounts()
    for name, shape in stream.checkpoint.shapes.items():
        role = architecture.role(name)
        if not role.is_projection or len(shape) < 2:
            continue
        matrices = math.prod(shape[:-2])
        outputs, inputs = shape[-2:]
        if architecture.is_transposed(name):
            outputs, inputs = inputs, outputs
        counts.add_weight(matrices * outputs * inputs, inputs)

        if role is Role.EXPERT:
            share_of_tokens = sizes.routed / max(sizes.experts, 1)
        else:
            share_of_tokens = 1
            # Like a Hessian, these are symmetric, and only half is summed.
            counts.gradient_moments += outputs * min(outputs, GRADIENT_BLOCK) / 2

        shares_input = architecture.part(name) in (Projection.K, Projection.V, Projection.KV, Projection.GATE)
        if not shares_input:
            counts.add_inputs(matrices, inputs, outputs, share_of_tokens)
    return counts

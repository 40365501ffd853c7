"""How much an error in each of a GGUF's weights costs. `perturbing.py` has the method."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.files.gguf.read import read_gguf
from fewbits._engines.llama_cpp.gguf_file import GgufFile, gguf_file_of
from fewbits._engines.llama_cpp.lanes import ContentFolder, scratch_folder
from fewbits._engines.llama_cpp.opening import GgufOnText, could_write
from fewbits._engines.llama_cpp.probes import Probes, probes_of
from fewbits._engines.llama_cpp.process import Progress, in_llama_cpp
from fewbits._engines.llama_cpp.weight_errors import RandomErrors, StoredErrors, WeightErrors
from fewbits._progress import Stage, begin

#: From the source as matrices, the errors for each probe.
_ErrorsOf = Callable[[Checkpoint, int], Sequence[WeightErrors]]


class Sensitivity(NamedTuple):
    #: The weight's KL over its relative squared error. For an embedding model, one minus the cosine stands for KL.
    factor: float
    #: If it will be calibrated: what a type with super-blocks adds to that error on a CPU, by rounding the inputs.
    super_block_noise: float = 0.0


def measured_sensitivities(
    model: GgufOnText, names: Collection[str], *, samples: int, seed: int, will_calibrate: bool, progress: Progress
) -> dict[str, Sensitivity]:
    """Measure them on the first `samples`. A weight that no token reaches is left out."""
    # A prompt's tokens get no error. Only calibration spares the attention sink among them.
    after_prompt = will_calibrate and could_write(model.checkpoint)
    probes = probes_of(model.samples.tokens[:samples], embeds=model.file.embeds, after_prompt=after_prompt)
    errors_of = partial(_random_errors, seed, will_calibrate)
    return _measure(model, probes, names, errors_of, progress, rounds_inputs=will_calibrate)


def blame(model: GgufOnText, actual: Checkpoint, names: Collection[str], progress: Progress) -> dict[str, float]:
    """Return the KL that each weight would cause if it alone were as in the `actual` GGUF."""
    probes = probes_of(model.samples.tokens, embeds=model.file.embeds, after_prompt=False)
    errors_of = partial(_stored_errors, gguf_file_of(actual))
    found = _measure(model, probes, names, errors_of, progress, rounds_inputs=False)
    return {name: each.factor for name, each in found.items()}


def _measure(
    model: GgufOnText,
    probes: Probes,
    names: Collection[str],
    errors_of: _ErrorsOf,
    progress: Progress,
    *,
    rounds_inputs: bool,
) -> dict[str, Sensitivity]:
    begin(Stage.PREDICT)
    with scratch_folder(model.spill) as scratch:
        work = partial(_losses, model.file, probes, frozenset(names), errors_of, rounds_inputs, scratch)
        return in_llama_cpp(model.file.label, work, progress)


# The rest runs in llama.cpp's process.


def _losses(
    file: GgufFile, probes: Probes, names: Collection[str], errors_of: _ErrorsOf, rounds_inputs: bool, scratch: Path
) -> dict[str, Sensitivity]:
    from fewbits._engines.llama_cpp.capture import captured, mapped_model
    from fewbits._engines.llama_cpp.input_rounding import super_block_noise
    from fewbits._engines.llama_cpp.perturbing import losses_by_weight
    from fewbits._engines.llama_cpp.replay import replaying

    source = read_gguf(file.path, file.label, as_matrices=True)
    folder = ContentFolder(scratch)
    with mapped_model(file) as model:
        graph, lanes = captured(model, file.embeds, probes.tokens, folder, probes.prompt_length)
        with replaying(graph, folder) as replay:
            noise = super_block_noise(replay, lanes, source, names) if rounds_inputs else {}
            losses = losses_by_weight(replay, lanes, errors_of(source, len(lanes)), source, names)
    return {name: Sensitivity(loss, noise.get(name, 0.0)) for name, loss in losses.items()}


def _random_errors(seed: int, will_calibrate: bool, source: Checkpoint, probes: int) -> list[RandomErrors]:
    return [RandomErrors(source, [seed, probe], will_calibrate=will_calibrate) for probe in range(probes)]


def _stored_errors(actual: GgufFile, source: Checkpoint, probes: int) -> list[StoredErrors]:
    return [StoredErrors(source, read_gguf(actual.path, actual.label, as_matrices=True))] * probes

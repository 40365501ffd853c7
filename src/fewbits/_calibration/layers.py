"""Quantizing a language model's projections in the order that they run, on the inputs that they will really get."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from fewbits._calibration.gptq import Factored, round_weight, rounding_block
from fewbits._calibration.hessian import Hessian
from fewbits._calibration.observing import Observer
from fewbits._calibration.repair import Repair
from fewbits._checkpoints import Checkpoint
from fewbits._checkpoints.overlay import Overlay
from fewbits._checkpoints.tensor import Encoding
from fewbits._llm.opening import ModelOnText
from fewbits._llm.samples import in_batches
from fewbits._llm.stream import running
from fewbits._ops import dequantize
from fewbits._words import counted, first_few


def calibrate(
    model: ModelOnText, encodings: Mapping[str, Encoding], overlay: Overlay, progress: Callable[[int, int], object]
) -> Checkpoint:
    """The model's checkpoint, with the calibrated weights over it. What was left out goes in the model's notes."""
    stream, batches, unrepaired = model.stream, in_batches(model.samples.tokens), 0
    with running():
        original, quantized = (stream.start(batches, model.scratch) for _ in range(2))
        for layer in stream.layers():
            progress(layer.number, len(stream))
            locations = stream.locations(layer, encodings)
            names = {
                stream.model.get_submodule(at.parameter.rpartition(".")[0]): name for name, at in locations.items()
            }
            observer = Observer(layer, original, quantized, model.scratch)
            for group in observer.groups:
                if wanted := {names[module]: module for module in group if module in names}:
                    _calibrate_group(observer, group, wanted, encodings, overlay)
                    unrepaired += 0 if observer.branches else len(wanted)
            observer.finish()

    calibrated = overlay.over(stream.checkpoint)
    if unrepaired:
        model.notes.append(
            f"Calibration did not repair earlier error in {counted(unrepaired, 'projection')}: their layers are not a "
            "plain sum of branches. Expect a slightly higher KL."
        )
    if others := [name for name in encodings if calibrated[name].encoding is None]:
        model.notes.append(f"Rounded without calibration, since no linear layer ran them: {first_few(others, 2)}.")
    return calibrated


def _calibrate_group(
    observer: Observer,
    group: list[nn.Module],
    projections: Mapping[str, nn.Module],
    encodings: Mapping[str, Encoding],
    overlay: Overlay,
) -> None:
    """Observe, solve, replace."""
    first = group[0].get_parameter("weight")
    hessian, repair = Hessian(first.shape[1]), Repair(first)
    for seen in observer.observe(group):
        hessian.add(seen.inputs)
        repair.add(seen)
    damped, unit = hessian.damped()

    factored: Factored | None = None
    for name, module in projections.items():
        weight, encoding = module.get_parameter("weight"), encodings[name]
        block = rounding_block(encoding.scheme, weight.shape[1])
        if factored is None or factored.block != block:
            factored = Factored(damped, block)
        repaired = repair.applied(weight, factored, unit)
        result = round_weight(repaired * 2.0**-encoding.exponent, factored, encoding.scheme, encoding.tensor_scale)
        overlay.put(name, result, encoding)
        weight.copy_(torch.from_numpy(dequantize(result)).mul_(2.0**encoding.exponent))

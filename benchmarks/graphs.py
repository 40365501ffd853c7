"""`diff --inputs` against onnxruntime's debugger, its memory, and whether it finds planted faults."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_static
from tokenizers import Tokenizer
from torch.nn.utils.fusion import fuse_conv_bn_eval

import fewbits
from figures import ROOT, Table, parse_options
from resnet import resnet18
from timing import FEWBITS_WITH_PEAK, run

sys.path.append(str(ROOT))  # For tests.support.
from tests.support.graph_models import FAULTS, FORMATS, INPUT, Network, Reader, Step, with_fault, write_pair

SAMPLES = 64
TOKENS = 64
ROUNDS = 3
MINILM = "Xenova/all-MiniLM-L6-v2"
DEBUGGER = Path(__file__).with_name("onnxruntime_debugger.py")


def images(count, size):
    """Smooth blotches with some grain, since white noise excites few of a trained model's filters."""
    generator = torch.Generator().manual_seed(0)
    blotches = torch.randn(count, 3, size // 16, size // 16, generator=generator)
    grain = torch.randn(count, 3, size, size, generator=generator)
    return (torch.nn.functional.interpolate(blotches, size, mode="bicubic") + grain / 5).numpy()


def resnet(folder, text):
    path = folder / "resnet.onnx"
    torch.onnx.export(resnet18(), torch.zeros(1, 3, 224, 224), path, input_names=[INPUT], dynamo=False)
    return path, {INPUT: images(10 * SAMPLES, 224)}


def minilm(folder, text):
    path = folder / "minilm.onnx"
    path.write_bytes(Path(hf_hub_download(MINILM, "onnx/model.onnx")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_truncation()
    ids = np.resize(tokenizer.encode(text).ids, (10 * SAMPLES, TOKENS))
    return path, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def against_debugger(make, text):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        original, arrays = make(folder, text)
        quantized = folder / "int8.onnx"
        calibration = [{name: array[[-number]] for name, array in arrays.items()} for number in range(1, 17)]
        quantize_static(original, quantized, Reader(calibration), per_channel=make is resnet)
        np.savez(folder / "few.npz", **{name: array[:SAMPLES] for name, array in arrays.items()})
        np.savez(folder / "many.npz", **arrays)
        del arrays

        ours = (*FEWBITS_WITH_PEAK, "diff", original, quantized, "-o", folder / "report.json", "--inputs")
        theirs = (sys.executable, DEBUGGER, original, quantized, folder / "few.npz")
        many = run(*ours, folder / "many.npz")
        our_runs = []
        their_runs = []
        for _ in range(ROUNDS):
            our_runs.append(run(*ours, folder / "few.npz"))
            their_runs += [run(*theirs, "optimized"), run(*theirs, "plain")]
        report = fewbits.Report.load(folder / "report.json")
        debugged = json.loads(their_runs[-1].output.splitlines()[0])
        # The debugger subtracts a weight's zero point in int8, which wraps.
        for stored in onnx.load(quantized).graph.initializer:
            if stored.name.endswith("_zero_point") and onnx.numpy_helper.to_array(stored).any():
                debugged["weights"].pop(stored.name.removesuffix("_zero_point"), None)
    best = min(our_runs, key=lambda finished: finished.seconds)
    their_best = min(their_runs, key=lambda finished: finished.seconds)
    gaps = sqnr_gaps(report, debugged)
    return [
        f"{best.seconds:.1f} s",
        f"{their_best.seconds:.1f} s",
        f"{their_best.seconds / best.seconds:.1f}",
        f"{best.peak_megabytes:.0f} MB",
        f"{many.peak_megabytes:.0f} MB",
        f"{their_best.peak_megabytes / 1000:.1f} GB",
        f"{max(gaps):.3f} dB over {len(gaps)}",
    ]


def sqnr_gaps(report, debugged):
    gaps = []
    for row in report.rows:
        errors = debugged["activations"].get(row["name"], {})
        pairs = [
            (row["sqnr"], errors.get("xmodel_err")),
            (row.get("rounding_sqnr"), errors.get("qdq_err")),
            (row.get("weight_sqnr"), debugged["weights"].get(row.get("weight"))),
        ]
        gaps += [abs(ours - theirs) for ours, theirs in pairs if None not in (ours, theirs)]
    return gaps


def resnet_network():
    """ResNet-18 with its norms folded, and with the padding that all three formats have."""
    model = resnet18()

    def convolution(name, module, norm, source, relu=False):
        fused = fuse_conv_bn_eval(module, norm).requires_grad_(False)
        return Step(name, "conv", (source,), fused.weight.numpy(), fused.bias.numpy(), relu, module.stride[0])

    steps = [convolution("conv1", model.conv1, model.bn1, INPUT, relu=True), Step("pool", "pool", ("conv1",), stride=2)]
    for name, block in model.named_modules():
        if not hasattr(block, "conv2"):
            continue
        shortcut = steps[-1].name
        steps.append(convolution(f"{name}.conv1", block.conv1, block.bn1, shortcut, relu=True))
        steps.append(convolution(f"{name}.conv2", block.conv2, block.bn2, f"{name}.conv1"))
        if block.downsample is not None:
            steps.append(convolution(f"{name}.downsample", *block.downsample, shortcut))
            shortcut = f"{name}.downsample"
        steps.append(Step(name, "add", (f"{name}.conv2", shortcut), relu=True))
    steps.append(Step("mean", "mean", (steps[-1].name,)))
    steps.append(Step("fc", "linear", ("mean",), model.fc.weight.numpy(force=True), model.fc.bias.numpy(force=True)))
    return Network(tuple(steps), images(4, 64))


def planted(network, suffix, fault):
    first = 0
    right_cause = 0
    for layer in network.layers:
        with tempfile.TemporaryDirectory() as folder:
            original, quantized, inputs = write_pair(Path(folder), suffix, *with_fault(network, layer, fault))
            worst = max(fewbits.diff(original, quantized, inputs=inputs).rows, key=lambda row: row["effect"])
        if worst["layer"] == layer:
            first += 1
            right_cause += worst["cause"] == FAULTS[fault]
        else:
            print(f"{fault} in {layer}: first is {worst['layer']}", file=sys.stderr)
    return f"{first} and {right_cause} of {len(network.layers)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evaluation", help="a text file, for MiniLM to read")
    parser.add_argument("--only", choices=("debugger", "faults"))
    options = parse_options(parser)
    if options.only != "faults":
        text = Path(options.evaluation).read_text(encoding="utf-8")
        table = Table("graphs", options)
        models = {"ResNet-18": resnet, "all-MiniLM-L6-v2": minilm}
        rows = [[name, *table.measure(name, against_debugger, make, text)] for name, make in models.items()]
        memory = ["memory", f"with {10 * SAMPLES} samples", "the debugger's"]
        table.finish(["model", "fewbits", "debugger", "times as fast", *memory, "largest gap in SQNR"], rows)
    if options.only != "debugger":
        table = Table("graph-faults", options)
        network = resnet_network()
        rows = [
            [suffix, *(table.measure(f"{suffix} {fault}", planted, network, suffix, fault) for fault in FAULTS)]
            for suffix in FORMATS
        ]
        table.finish(["format", "spoiled weight", "clipped range", "outlier channel"], rows)

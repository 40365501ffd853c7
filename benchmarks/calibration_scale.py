"""Calibration's time and peak memory as models grow: in depth, to a real 1.7B, and to the width of a 70B."""

import argparse
import re
import tempfile
from argparse import Namespace
from pathlib import Path

from huggingface_hub import snapshot_download

from figures import Table, parse_options
from generated_llama import LLAMA_70B, Width, generate_llama
from models import SMOLLM
from timing import FEWBITS_WITH_PEAK, run, use_threads

SMOLLM_WIDTH = Width(576, 1536, heads=9, kv_heads=3)


def calibrated(model: str | Path, options: Namespace, *flags: object) -> list[str]:
    """Return the cells for processor minutes, peak GB and KL."""
    texts = "--text", options.calibration, "--eval-text", options.evaluation
    with tempfile.TemporaryDirectory() as work:
        output = "--target", "compressed-tensors", "-o", Path(work, "out")
        done = run(*FEWBITS_WITH_PEAK, "quantize", model, "-f", "mxfp4", *texts, *flags, *output)
    kl = re.search(r"KL (\S+) nats", done.output)[1]
    return [f"{done.processor_seconds / 60:.1f}", f"{done.peak_megabytes / 1000:.2f}", kl]


def random_calibrated(width: Width, layers: int, options: Namespace, *flags: object, **settings: object) -> list[str]:
    """The model has SmolLM2's tokenizer. Its KL means nothing, and is left out."""
    donor = Path(snapshot_download(SMOLLM, allow_patterns=["config.json", "tokenizer*.json"]))
    with tempfile.TemporaryDirectory() as work:
        model = generate_llama(Path(work, "model"), width, layers, donor=donor, **settings)
        minutes, peak, _ = calibrated(model, options, *flags)
    return [minutes, peak, ""]


def shallow(options: Namespace) -> list[str]:
    return ["3 random layers of SmolLM2-135M, 4 samples", *random_calibrated(SMOLLM_WIDTH, 3, options, "--samples", 4)]


def deep(options: Namespace) -> list[str]:
    return ["the same with 30 layers", *random_calibrated(SMOLLM_WIDTH, 30, options, "--samples", 4)]


def real(options: Namespace) -> list[str]:
    cells = calibrated("HuggingFaceTB/SmolLM2-1.7B-Instruct", options, "--effort", options.effort)
    return [f"SmolLM2-1.7B-Instruct, 3.4 GB on disk, `{options.effort}`", *cells]


def wide(options: Namespace) -> list[str]:
    head = {"vocab_size": 128256, "tie_word_embeddings": False}
    cells = random_calibrated(LLAMA_70B, 2, options, "--effort", options.effort, **head)
    return [f"2 random layers of a 70B Llama's width, `{options.effort}`", *cells]


if __name__ == "__main__":
    cases = {case.__name__: case for case in (shallow, deep, real, wide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--effort", default="fast")
    parser.add_argument("--row", action="append", choices=cases)
    options = parse_options(parser)
    use_threads(1)
    table = Table("calibration-scale", options)
    rows = [table.measure(name, cases[name], options) for name in options.row or cases]
    table.finish(["model", "processor minutes", "peak GB", "KL"], rows)

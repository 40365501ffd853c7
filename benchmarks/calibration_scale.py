"""Calibration's time and peak memory as models grow: in depth, to a real 1.7B, and to the width of a 70B."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from scale import PEAK
from timing import against, print_machine, print_table, run

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}


def calibrated(model, options, work, *flags):
    """Seconds, peak GB, and the printed KL."""
    command = "quantize", model, "-f", "mxfp4", "--target", "compressed-tensors", "-o", tempfile.mkdtemp(dir=work)
    texts = "--text", options.calibration, "--eval-text", options.evaluation
    output, seconds = run(sys.executable, "-c", PEAK, *command, *texts, *flags)
    peak = int(re.search(r"VmHWM:\s*(\d+)", output)[1]) * 1024 / 1e9
    return seconds, peak, re.search(r"KL (\S+) nats", output)[1]


def random_llama(work, **sizes):
    """SmolLM2's config and tokenizer, with other sizes."""
    folder, config = tempfile.mkdtemp(dir=work), transformers.AutoConfig.from_pretrained(SMALL, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return folder


def depth(options, work):
    shallow, deep = (
        calibrated(random_llama(work, num_hidden_layers=n), options, work, "--samples", 4) for n in (3, 30)
    )
    ratio = deep[1] / shallow[1]
    times, peaks = f"{shallow[0]:.0f}, {deep[0]:.0f}", f"{shallow[1]:.2f}, {deep[1]:.2f}"
    return [
        "3 and 30 random layers of SmolLM2-135M, 4 samples",
        times,
        peaks,
        f"ratio {ratio:.2f}, {against(ratio, at_most=1.3)}",
        "",
    ]


def real(options, work):
    seconds, peak, kl = calibrated("HuggingFaceTB/SmolLM2-1.7B-Instruct", options, work, "--effort", options.effort)
    return [f"SmolLM2-1.7B-Instruct, `{options.effort}`", f"{seconds:.0f}", f"{peak:.2f}", against(peak, at_most=3), kl]


def wide(options, work):
    model = random_llama(
        work, **LLAMA_70B, head_dim=128, num_hidden_layers=2, vocab_size=128256, tie_word_embeddings=False
    )
    seconds, peak, _ = calibrated(model, options, work, "--effort", options.effort)
    return [
        f"2 random layers of a 70B Llama, `{options.effort}`",
        f"{seconds:.0f}",
        f"{peak:.2f}",
        against(peak, at_most=16),
        "",
    ]


if __name__ == "__main__":
    parts = {part.__name__: part for part in (depth, real, wide)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--effort", default="fast")
    parser.add_argument("--only", action="append", choices=parts)
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as work:
        rows = [parts[name](options, Path(work)) for name in options.only or parts]
    print_table(["model", "seconds", "peak GB", "target", "KL"], rows)

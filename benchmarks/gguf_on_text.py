"""Calibrating a GGUF in llama.cpp, against calibrating its folder: KL, time and memory. See docs/performance.md."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path

import gguf
import numpy as np
import psutil

import fewbits
from figures import Table, parse_options
from gguf_models import LENGTH, SCORED_CHUNKS, Model, write_gguf
from models import EXPERTS, GRANITE, SMOLLM
from peers import OLDER, current_sources, sources_of
from timing import FEWBITS, run, use_threads

#: Each has a model, and the options that both routes get.
CELLS = {
    "181": (GRANITE, ("--size", 181_679_072)),
    "237": (GRANITE, ("--size", 237_560_800)),
    "experts": (EXPERTS, ("-f", "Q4_K_M", "--samples", 8)),
}


def calibrated(cell: str, route: str, sources: Path, options: Namespace, work: Path) -> dict[str, float]:
    """Make a file with the fewbits in `sources`. Return its bytes, its KL and the processor seconds that it took."""
    name, flags = CELLS[cell]
    model = Model(name, options, work)
    source = model.bf16 if route == "gguf" else name
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "calibrated.gguf")
        done = run(*FEWBITS, "quantize", source, *flags, "--text", options.calibration, "-o", path, PYTHONPATH=sources)
        return {"bytes": path.stat().st_size, "kl": model.kl(path), "seconds": done.processor_seconds}


def kl(options: Namespace, work: Path) -> None:
    table = Table("gguf-on-text-kl", options)
    rows = []
    for cell in options.cell or CELLS:
        from_folder, from_gguf = (
            table.measure(f"{cell}, {route}", calibrated, cell, route, current_sources(), options, work)
            for route in ("folder", "gguf")
        )
        name, _ = CELLS[cell]
        kls = f"{from_folder['kl']:#.3g}", f"{from_gguf['kl']:#.3g}", f"{from_gguf['kl'] / from_folder['kl']:.2f}"
        rows.append([Path(name).name, f"{from_gguf['bytes'] / 1e6:.0f}", *kls])
    table.finish(["model", "MB", "KL from the folder", "from the GGUF", "ratio"], rows)


def kl_with_priors(options: Namespace, work: Path) -> float:
    """Calibrate the types that the priors choose, in place of those from measured sensitivity."""
    name, (_, size) = CELLS["237"]
    model = Model(name, options, work)
    plan = fewbits.export(model.bf16, None, model.folder / "uncalibrated.gguf", size=size, imatrix=model.imatrix).plan
    path = model.folder / "priors.gguf"
    fewbits.export(model.bf16, plan, path, text=options.calibration)
    return model.kl(path)


def routes(options: Namespace, work: Path) -> None:
    table = Table("gguf-on-text-routes", options)
    ours = table.measure("gguf", calibrated, "237", "gguf", current_sources(), options, work)
    priors = table.measure("priors", kl_with_priors, options, work)
    older = table.measure("older", calibrated, "237", "folder", sources_of(OLDER, work / "older"), options, work)
    rows = [
        ["from the GGUF", f"{ours['seconds']:,.0f}", f"{ours['kl']:#.3g}"],
        ["the same with the types that the priors and an imatrix choose", "", f"{priors:#.3g}"],
        [f"from the folder, at revision {OLDER}", f"{older['seconds']:,.0f}", f"{older['kl']:#.3g}"],
    ]
    table.finish(["granite-4.0-350m at 237 MB", "processor seconds", "KL"], rows)


def memory(options: Namespace, work: Path) -> None:
    def peak(layers: int, vocabulary: int, width: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            source = random_llama(Path(folder, "random.gguf"), layers, vocabulary, width)
            flags = "--bits", 4, "--text", options.calibration, "--samples", 4, "--effort", "fast"
            return peak_megabytes(*FEWBITS, "quantize", source, *flags, "-o", Path(folder, "out.gguf"))

    table = Table("gguf-on-text-memory", options)
    peak(1, 1000, 256)  # This may compile kernels.
    rows = []
    for sizes in ((2, 25_000, 512), (20, 25_000, 512), (1, 25_000, 1024), (1, 250_000, 1024)):
        megabytes = table.measure(str(sizes), peak, *sizes)
        rows.append([*(f"{size:,}" for size in sizes), f"{megabytes:.0f}"])
    table.finish(["layers", "vocabulary", "width", "peak MB"], rows)


def peak_megabytes(*command):
    """Sample the memory of a command and its children, apart from mapped files."""
    process = psutil.Popen([*map(str, command)], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        try:
            statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in (process, *process.children(True))]
        except (OSError, psutil.Error):
            continue
        lines = (line.split() for status in statuses for line in status.splitlines())
        peak = max(peak, sum(int(words[1]) for words in lines if words[0] in ("RssAnon:", "RssShmem:")))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command} failed")
    return peak * 1024 / 1e6


def random_llama(path, layers, vocabulary, width):
    """Its tokenizer has the bytes, and as many other pieces as it takes."""
    random = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_head_count(width // 64)
    writer.add_layer_norm_rms_eps(1e-5)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    kinds = [gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces + [f"piece{number}" for number in range(vocabulary - len(pieces))])
    writer.add_token_types(kinds + [gguf.TokenType.NORMAL] * (vocabulary - len(kinds)))

    shapes = {"token_embd": (vocabulary, width), "output_norm": (width,)}
    for layer in range(layers):
        own = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (width, width))
        own |= {"ffn_gate": (2 * width, width), "ffn_up": (2 * width, width), "ffn_down": (width, 2 * width)}
        own |= dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    for name, shape in shapes.items():
        values = random.standard_normal(shape, np.float32) * shape[-1] ** -0.5
        writer.add_tensor(f"{name}.weight", values.astype(np.float16) if len(shape) > 1 else values + 1)
    write_gguf(writer)
    return path


def diff(options: Namespace, work: Path) -> None:
    table = Table("gguf-diff", options)
    model = Model(SMOLLM, options, work)
    actual = model.plain_file("Q4_K_M")
    flags = "--text", options.evaluation, "--samples", SCORED_CHUNKS, "--seq-len", LENGTH
    report = model.made("diff.json", lambda out: (*FEWBITS, "diff", model.bf16, actual, *flags, "-o", out))
    ours = json.loads(report.read_text())["kl"]
    rows = [["`fewbits diff`", f"{ours:.5f}"], ["llama-perplexity", f"{model.kl(actual):.5f}"]]
    table.finish(["llama-quantize's Q4_K_M of SmolLM2, scored by", "KL"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kl, routes, memory, diff)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--cell", action="append", choices=CELLS)
    options = parse_options(parser)
    use_threads(1)
    with tempfile.TemporaryDirectory() as work:
        for name in options.only or parts:
            parts[name](options, Path(work))

"""How long calibration takes: against an older revision, against llm-compressor, and on two threads.

Each part is a table of its own. All but `threads` use one core, so two processes can each take one with --only.
"""

import argparse
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from figures import ROOT, Table, parse_options
from generated_llama import LLAMA_8B, LLAMA_70B, Width, generate_llama
from models import SMOLLM
from peers import LENGTH, OLDER, SAMPLES, current_sources, run_llm_compressor, sources_of
from timing import FEWBITS, run, use_threads

TINY_LLAMA = ROOT / "examples" / "tiny-llama"
#: One layer's share of an 8B's 128,256 tokens, so that the head costs in proportion.
VOCABULARY = 4000
#: Small, yet wide enough for every type of GGUF.
WARM_UP_WIDTH = Width(512, 1024, heads=4, kv_heads=1)

#: From a model's folder and a folder to write in, to the flags that say what to make.
Request = Callable[[Path, Path], list[object]]


def as_int4(model: Path, folder: Path) -> list[object]:
    return ["-f", "int4:block=128", "--target", "compressed-tensors", "--effort", "default", "-o", folder / "out"]


def as_gguf(model: Path, folder: Path) -> list[object]:
    values = (model / "model.safetensors").stat().st_size // 2
    return ["--size", round(values * 4.5 / 8), "--effort", "default", "-o", folder / "out.gguf"]


def as_fast_mxfp4(model: Path, folder: Path) -> list[object]:
    return ["-f", "mxfp4", "--target", "compressed-tensors", "--effort", "fast", "-o", folder / "out"]


def one_layer(folder: Path, width: Width) -> Path:
    return generate_llama(folder, width, 1, donor=TINY_LLAMA, vocab_size=VOCABULARY, tie_word_embeddings=False)


def layer_of_an_8b(options: Namespace, work: Path) -> Path:
    divisor = options.width_divisor
    width = Width(*(max(1, size // divisor) for size in LLAMA_8B))
    return one_layer(work / "model", width)


def seconds_to_quantize(sources: Path, model: Path | str, request: Request, text: str) -> tuple[float, float]:
    """Return the seconds on the clock and the processor's, after a run on a tiny model that compiles the kernels."""

    def quantize(source: Path | str, samples: int) -> tuple[float, float]:
        # In a new folder there is no kept work to go on from.
        with tempfile.TemporaryDirectory() as folder:
            flags = [*request(Path(source), Path(folder)), "--text", text, "--samples", samples, "--seq-len", LENGTH]
            done = run(*FEWBITS, "quantize", source, *flags, PYTHONPATH=sources)
        return done.seconds, done.processor_seconds

    with tempfile.TemporaryDirectory() as folder:
        quantize(one_layer(Path(folder, "tiny"), WARM_UP_WIDTH), samples=2)
    return quantize(model, SAMPLES)


def multiply_adds(width: Width) -> float:
    """Count the large products in calibrating one layer. Only the ratio of two such counts is used."""
    tokens = SAMPLES * LENGTH
    matrices = [shape for shape in width.layer.values() if len(shape) == 2]
    # q, k and v share their input, and so do gate and up.
    inputs = [width.hidden, width.hidden, width.hidden, width.intermediate]

    # The original's and the quantized model's forward passes, and two more with a backward pass.
    passes = 5 * tokens * sum(rows * columns for rows, columns in matrices)
    hessians = tokens * sum(columns**2 for columns in inputs)
    factoring = sum(columns**3 / 3 for columns in inputs)
    # In triangular products, GPTQ's three sweeps take four, and repairing earlier layers' errors two.
    solving = 6 * sum(rows * columns**2 / 2 for rows, columns in matrices)
    return passes + hessians + factoring + solving


def compared(label: str, theirs: float, ours: float, digits: int = 0) -> list[str]:
    return [label, f"{theirs:.{digits}f}", f"{ours:.{digits}f}", f"{ours / theirs:.2f}"]


def against_older(table: Table, request: Request, options: Namespace, work: Path) -> None:
    model = layer_of_an_8b(options, work)
    older = sources_of(options.older, work / "older")
    job = model, request, options.calibration
    their_clock, their_processor = table.measure("older", seconds_to_quantize, older, *job)
    our_clock, our_processor = table.measure("now", seconds_to_quantize, current_sources(), *job)

    rows = [
        compared("one layer, seconds", their_clock, our_clock),
        compared("one layer, processor seconds", their_processor, our_processor),
    ]
    # Each model's work, in layers of an 8B.
    models = {"an 8B": 32, "a 70B": 80 * multiply_adds(LLAMA_70B) / multiply_adds(LLAMA_8B)}
    for name, layers in models.items():
        hours = their_clock * layers / 3600, our_clock * layers / 3600
        rows.append(compared(f"{name}, hours, extrapolated", *hours, digits=1))
    table.finish(["work", options.older, "now", "ratio"], rows)


def int4(options: Namespace, work: Path) -> None:
    against_older(Table("calibration-int4", options), as_int4, options, work)


def gguf(options: Namespace, work: Path) -> None:
    against_older(Table("calibration-gguf", options), as_gguf, options, work)


def fast(options: Namespace, work: Path) -> None:
    from huggingface_hub import snapshot_download

    def peer() -> tuple[float, float]:
        done = run_llm_compressor(
            options.peer_python, "llm_compressor_gptq.py", model, options.calibration, "mxfp4", work / "peer"
        )
        return done.seconds, done.processor_seconds

    # Neither side's time may hold the download.
    model = options.model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    table = Table("calibration-fast", options)
    theirs = table.measure("llm-compressor", peer)
    ours = table.measure("fast", seconds_to_quantize, current_sources(), model, as_fast_mxfp4, options.calibration)
    rows = [compared(*row) for row in zip(("seconds", "processor seconds"), theirs, ours, strict=True)]
    table.finish([Path(options.model).name, "llm-compressor", "`fast`", "ratio"], rows)


def threads(options: Namespace, work: Path) -> None:
    table = Table("calibration-threads", options)
    job = current_sources(), layer_of_an_8b(options, work), as_int4, options.calibration
    times = {}
    for count in (1, 2):
        use_threads(count)
        times[count] = table.measure(f"threads: {count}", seconds_to_quantize, *job)

    one_thread, _ = times[1]
    rows = [
        [str(count), f"{clock:.0f}", f"{processor:.0f}", f"{one_thread / clock:.2f}"]
        for count, (clock, processor) in times.items()
    ]
    table.finish(["threads", "seconds", "processor seconds", "times as fast"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (int4, gguf, fast, threads)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("--older", default=OLDER, help="a checkout or a git revision to time against")
    parser.add_argument("--peer-python", help="a Python that has llm-compressor; without one `fast` is left out")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--model", default=SMOLLM, help="a hub id or a folder, for `fast`")
    parser.add_argument("--width-divisor", type=int, choices=(1, 2, 4, 8, 16), default=1, help="shrinks the layer")
    options = parse_options(parser)
    if not options.peer_python:
        if "fast" in (options.only or ()):
            parser.error("`fast` needs --peer-python")
        del parts["fast"]
    for name in options.only or parts:
        use_threads(1)
        with tempfile.TemporaryDirectory() as work:
            parts[name](options, Path(work))

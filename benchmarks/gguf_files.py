"""Our GGUF files against llama-quantize's: KL at equal size, error, speed and memory. See docs/performance.md."""

import argparse
import compileall
import json
import re
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from gguf_models import CELLS, FEWBITS, GRANITE, ROOT, Model
from timing import against, print_machine, print_table, run


def cells(options, routes):
    """Yield each cell's model, the figures of the peer's best file, and our file by each route."""
    for name in options.model or CELLS:
        sizes = [size for size in CELLS[name] if size in (options.size or CELLS[name])]
        if not sizes:
            continue
        model = Model(name, options)
        ladders = [model.ours(sizes, route) for route in routes]
        for size, *files in zip(sizes, *ladders, strict=True):
            yield model, model.their_best(size), files


def kl(options):
    rows, points, routes = [], {}, options.route or ("imatrix", "text")
    for model, theirs, files in cells(options, routes):
        ours = [model.kl(path) for path in files]
        rows.append([model.folder.name, f"{theirs.nbytes / 1e6:.0f}", theirs.recipe, f"{theirs.kl:.4f}"])
        for found in ours:
            rows[-1] += [f"{found:.4f}", f"{found / theirs.kl:.2f}"]
        points.setdefault(model.name, []).append((model.bits_a_value(theirs.nbytes), theirs.kl, *ours))
        print(rows[-1], file=sys.stderr, flush=True)
    columns = [heading for route in routes for heading in (f"ours, `--{route}`", "ratio")]
    print_table(["model", "MB", "llama-quantize's best", "its KL", *columns], rows)
    if options.picture:
        draw(points[GRANITE], routes, options.picture)


def draw(points, routes, path):
    import plotly.graph_objects as go
    from playwright.sync_api import sync_playwright

    bits, *curves = zip(*points, strict=True)
    figure = go.Figure()
    names = "llama-quantize --imatrix, best settings", *(f"fewbits --size --{route}" for route in routes)
    for name, curve, colour in zip(names, curves, ("#7f7f7f", "#56b4e9", "#0072b2"), strict=False):
        figure.add_scatter(x=bits, y=curve, name=name, line_color=colour)
    ticks = [digit / 10**power for power in range(4) for digit in (1, 2, 5)]
    figure.update_layout(
        template="simple_white",
        title=f"{GRANITE.partition('/')[2]}: lower is better",
        xaxis={"title": "bits a value, over the whole file", "range": [min(bits) * 0.97, max(bits) * 1.03]},
        yaxis={"title": "KL from the original, nats per token", "type": "log", "tickvals": ticks, "showgrid": True},
        legend={"x": 1, "xanchor": "right"},
        margin={"t": 50, "r": 20},
        font_size=15,
    )
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_content(figure.to_html(default_width=760, default_height=440, config={"staticPlot": True}))
        page.locator(".plotly-graph-div").screenshot(path=path)


def error(options):
    """On the first rows of every matrix of granite's, with its own imatrix."""
    import numpy as np

    import fewbits
    from fewbits._checkpoints import open_source
    from fewbits._checkpoints.files.gguf.imatrix import read_imatrix
    from tests.support.ggml_encoder import LATTICES, TYPES, ggml_round_trip

    model = Model(GRANITE, options)
    checkpoint, entries, rows = open_source(model.bf16), read_imatrix(model.imatrix).entries, []
    for name in options.type or TYPES + LATTICES:
        ratios = []
        for tensor in (tensor for tensor in checkpoint.tensors if tensor.name in entries):
            weight, importance = tensor.rows(0, 16).converted(np.float32), entries[tensor.name]
            decoded = (
                fewbits.fake_quantize(weight, name, importance=importance),
                ggml_round_trip(weight, name, importance),
            )
            ours, theirs = (np.sum(np.square(each - weight, dtype=float) * importance) for each in decoded)
            ratios.append(ours / theirs)
        rows.append(
            [name.upper(), f"{statistics.mean(ratios):.3f}", f"{max(ratios):.3f}", against(max(ratios), at_most=1)]
        )
    print_table(["type", "weighted error over ggml's", "in the worst matrix", "target"], rows)


def seconds_to_write(model, name, rounds):
    """Ours and llama-quantize's, the best of `rounds` in turn. A first run of ours compiles, and reads the source."""
    # To llama-quantize the preset IQ2_S means the type IQ2_XS, and IQ2_M the type IQ2_S.
    preset = "IQ2_M" if name == "IQ2_S" else name
    flags = "--pure", "--imatrix", model.imatrix_with_embedding
    out = model.folder / "timed.gguf"

    def seconds_of(*command):
        _, seconds = run(*command)
        out.unlink()
        return seconds

    ours = *FEWBITS, model.bf16, *flags, "-f", name, "-o", out
    theirs = "llama-quantize", *flags, model.bf16, out, preset
    seconds_of(*ours)
    pairs = [(seconds_of(*ours), seconds_of(*theirs)) for _ in range(rounds)]
    return map(min, zip(*pairs, strict=True))


def speed(options):
    """With bytecode, as pip installs it."""
    from tests.support.ggml_encoder import LATTICES

    compileall.compile_dir(ROOT / "src", quiet=1)
    model, rows = Model(GRANITE, options), []
    for name in options.type or ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", *LATTICES]:
        is_lattice = name in LATTICES
        # llama-quantize takes minutes over a lattice.
        ours, theirs = seconds_to_write(model, name.upper(), rounds=1 if is_lattice else 3)
        target = against(theirs / ours, at_least=4 if is_lattice else 3)
        rows.append([name.upper(), f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}", target])
        print(rows[-1], file=sys.stderr, flush=True)
    print_table(["type", "our seconds", "llama-quantize's", "times as fast", "target"], rows)


def memory(options):
    """Random models of 2 and 20 layers, with an embedding that grows as much."""
    import gguf
    import numpy as np

    from scale import PEAK

    values, peaks = np.random.default_rng(0).normal(0, 0.02, (4096, 2048)).astype(np.float16), []
    for factor in (1, 1, 10):  # The first run may compile kernels.
        source, out = options.work / "random.gguf", options.work / "random-q.gguf"
        writer = gguf.GGUFWriter(source, "llama")
        writer.add_tensor("token_embd.weight", np.tile(values, (factor, 1)))
        for layer in range(2 * factor):
            for name in ("ffn_gate", "ffn_up", "ffn_down"):
                writer.add_tensor(f"blk.{layer}.{name}.weight", values)
        for step in (
            writer.write_header_to_file,
            writer.write_kv_data_to_file,
            writer.write_tensors_to_file,
            writer.close,
        ):
            step()
        output = run(sys.executable, "-c", PEAK, "quantize", source, "--size", source.stat().st_size // 3, "-o", out)[0]
        peaks.append(int(re.search(r"VmHWM:\s*(\d+)", output)[1]) * 1024 / 1e6)
        source.unlink(), out.unlink()
    ratio = peaks[2] / peaks[1]
    row = [
        "`--size`, from 117 MB and 1.17 GB",
        f"{peaks[1]:.0f}, {peaks[2]:.0f}",
        f"{ratio:.2f}",
        against(ratio, at_most=1.3),
    ]
    print_table(["work", "peak MB", "ratio", "target"], [row])


def inference(options):
    """llama-bench: a prompt of 256 tokens, and 32 generated ones. The best of four rounds, taken in turn."""

    def tokens_per_second(path):
        results = json.loads(run("llama-bench", "-m", path, "-p", 256, "-n", 32, "-r", 2, "-o", "json")[0])
        return [max(result["samples_ts"]) for result in results]

    rows = []
    for model, best, (our_file,) in cells(options, (options.route or ["text"])[-1:]):
        files = model.their_file(best.recipe), our_file
        rounds = [[*map(tokens_per_second, files)] for _ in range(4)]
        rates = [[*map(max, *of_file)] for of_file in zip(*rounds, strict=True)]
        ratios = [ours / theirs for theirs, ours in zip(*rates, strict=True)]
        figures = [f"{best.nbytes / 1e6:.0f}", *(f"{ratio:.2f}" for ratio in ratios)]
        rows.append([model.folder.name, *figures, against(min(ratios), at_least=0.9)])
    print_table(["model", "MB", "prompt", "generation", "target"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kl, error, speed, memory, inference)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--model", action="append", choices=CELLS)
    parser.add_argument("--size", action="append", type=int, metavar="MB")
    parser.add_argument("--type", action="append", type=str.lower, help="for error and speed")
    parser.add_argument("--route", action="append", choices=("imatrix", "text"))
    parser.add_argument("--effort", default="default")
    parser.add_argument("--samples", type=int, default=16, help="for the route with text")
    parser.add_argument(
        "--work", type=Path, help="a folder that keeps the files, so that a later run goes on from them"
    )
    parser.add_argument("--picture", help="a .png to draw granite's KL in")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        options.work = options.work or Path(temporary)
        for name in options.only or parts:
            parts[name](options)

"""Our GGUF files against llama-quantize's: KL at equal size, error, speed and memory. See docs/performance.md."""

import argparse
import json
import statistics
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import gguf
import numpy as np

import fewbits
from fewbits._checkpoints import open_source
from fewbits._checkpoints.files.gguf.imatrix import read_imatrix
from fewbits._kernels import cpu
from figures import Table, parse_options
from gguf_models import RECIPES, Model, PeerFile, write_gguf
from models import EXPERTS, GRANITE
from peers import current_sources
from timing import FEWBITS, FEWBITS_WITH_PEAK, run, use_threads

#: The sizes, in MB, that the page's table has for each model.
SIZES = {GRANITE: (125, 144, 181, 237), EXPERTS: (462, 530)}
ROUTES = ("text", "imatrix")
K_TYPES = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS")
LATTICES = ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
SMALL_BLOCKS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0")
ERROR_HEADINGS = ("type", "error over ggml's", "in the worst matrix")
THREADS = 2


def their_best(table: Table, options: Namespace, work: Path) -> Iterator[tuple[Model, list[PeerFile]]]:
    """Yield each model, with the peer's best file at each of its sizes."""
    for name in options.model or SIZES:
        model = Model(name, options, work)
        sizes = [size for size in RECIPES[name] if size in (options.size or SIZES.get(name, RECIPES[name]))]
        best = []
        for size in sorted(sizes):
            tried = [table.measure(f"{name}, {recipe}", model.their_figures, recipe) for recipe in RECIPES[name][size]]
            best.append(min((PeerFile(*each) for each in tried), key=lambda file: file.kl))
        if best:
            yield model, best


def our_files(model: Model, theirs: Sequence[PeerFile], route: str, options: Namespace) -> list[Path]:
    """Return a file within the bytes of each of the peer's, which are in order of size. They are one ladder."""
    if route == "imatrix":
        flags = [model.bf16, "--imatrix", model.imatrix]
    else:
        samples = options.samples or (8 if model.name == EXPERTS else 16)
        flags = [model.name, "--text", options.calibration, "--effort", options.effort, "--samples", samples]
    for file in theirs:
        flags += ["--size", file.nbytes]
    if len(theirs) == 1:
        return [model.made(f"{route}.gguf", lambda out: (*FEWBITS, "quantize", *flags, "-o", out))]
    ladder = model.made(route, lambda out: (*FEWBITS, "quantize", *flags, "-o", out))
    rungs = [path for path in ladder.glob("*.gguf") if "imatrix" not in path.name]
    return sorted(rungs, key=lambda path: path.stat().st_size)


def kl(options: Namespace, work: Path) -> None:
    def our_kls(model: Model, theirs: Sequence[PeerFile], route: str) -> list[float]:
        return [model.kl(path) for path in our_files(model, theirs, route, options)]

    table = Table("gguf-kl", options)
    routes = options.route or ROUTES
    rows = []
    for model, theirs in their_best(table, options, work):
        by_route = [table.measure(f"{model.name}, {route}", our_kls, model, theirs, route) for route in routes]
        for file, *kls in zip(theirs, *by_route, strict=True):
            row = [model.label, f"{file.nbytes / 1e6:.0f}", file.recipe.replace("+", ", "), f"{file.kl:#.3g}"]
            for ours in kls:
                row += [f"{ours:#.3g}", f"{ours / file.kl:.2f}"]
            rows.append(row)
    columns = [heading for route in routes for heading in (f"ours, `--{route}`", "ratio")]
    table.finish(["model", "MB", "its preset, embedding", "its KL", *columns], rows)


def error_cells(model: Model, name: str) -> list[str]:
    """Compare the errors on the first rows of every matrix, weighted by the model's own imatrix."""
    from tests.support.ggml_encoder import ggml_round_trip

    entries = read_imatrix(model.imatrix).entries
    ratios = []
    for tensor in open_source(model.bf16).tensors:
        if tensor.name not in entries:
            continue
        weight = tensor.rows(0, 16).converted(np.float32)
        importance = entries[tensor.name]
        decoded = (
            fewbits.fake_quantize(weight, name.lower(), importance=importance),
            ggml_round_trip(weight, name.lower(), importance),
        )
        ours, theirs = (np.sum(np.square(each - weight, dtype=float) * importance) for each in decoded)
        ratios.append(ours / theirs)
    return [f"{statistics.mean(ratios):.3f}", f"{max(ratios):.3f}"]


def speed_cells(model: Model, name: str, rounds: int) -> list[str]:
    """Time both programs, the best of `rounds` in turn. A first run of ours compiles, and reads the source."""
    # To llama-quantize the preset IQ2_S means the type IQ2_XS, and IQ2_M the type IQ2_S.
    preset = "IQ2_M" if name == "IQ2_S" else name
    flags = "--pure", "--imatrix", model.imatrix_with_embedding
    out = model.folder / "timed.gguf"

    def seconds_of(*command: object) -> float:
        seconds = run(*command).seconds
        out.unlink()
        return seconds

    our_command = *FEWBITS, "quantize", model.bf16, *flags, "-f", name, "-o", out
    their_command = "llama-quantize", *flags, model.bf16, out, preset, THREADS
    seconds_of(*our_command)
    pairs = [(seconds_of(*our_command), seconds_of(*their_command)) for _ in range(rounds)]
    ours, theirs = map(min, zip(*pairs, strict=True))
    return [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}"]


def error_and_speed(table: Table, types: Sequence[str], rounds: int, options: Namespace, work: Path) -> None:
    def row(name: str) -> list[str]:
        return [name, *error_cells(model, name), *speed_cells(model, name, rounds)]

    current_sources()  # With bytecode, as pip installs it.
    model = Model(GRANITE, options, work)
    rows = [table.measure(name, row, name) for name in chosen(types, options)]
    table.finish([*ERROR_HEADINGS, "seconds", "llama-quantize's", "times as fast"], rows)


def chosen(types: Sequence[str], options: Namespace) -> list[str]:
    return [name for name in types if name in (options.type or types)]


def k_types(options: Namespace, work: Path) -> None:
    # The lead depends on the width of the vectors, so the page has a table for AVX-512 and one for the rest.
    is_wide = "512" in cpu.processor().instruction_set
    table = Table("gguf-k-types-avx512" if is_wide else "gguf-k-types", options)
    error_and_speed(table, K_TYPES, 3, options, work)


def lattices(options: Namespace, work: Path) -> None:
    # llama-quantize takes minutes over a lattice, so there is one round.
    error_and_speed(Table("gguf-lattices", options), LATTICES, 1, options, work)


def small_blocks(options: Namespace, work: Path) -> None:
    table = Table("gguf-small-blocks", options)
    model = Model(GRANITE, options, work)
    rows = [[name, *table.measure(name, error_cells, model, name)] for name in chosen(SMALL_BLOCKS, options)]
    table.finish(ERROR_HEADINGS, rows)


def peak_of_size(factor: int) -> float:
    """Return the peak MB of `--size` on a random model of `2 * factor` layers, whose embedding grows as much."""
    values = np.random.default_rng(0).normal(0, 0.02, (4096, 2048)).astype(np.float16)
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "random.gguf")
        writer = gguf.GGUFWriter(source, "llama")
        writer.add_tensor("token_embd.weight", np.tile(values, (factor, 1)))
        for layer in range(2 * factor):
            for name in ("ffn_gate", "ffn_up", "ffn_down"):
                writer.add_tensor(f"blk.{layer}.{name}.weight", values)
        write_gguf(writer)
        flags = "--size", source.stat().st_size // 3, "-o", Path(folder, "out.gguf")
        return run(*FEWBITS_WITH_PEAK, "quantize", source, *flags).peak_megabytes


def memory(options: Namespace, work: Path) -> None:
    table = Table("gguf-memory", options)
    peak_of_size(1)  # This may compile kernels.
    sources = {"117 MB": 1, "1.17 GB": 10}
    rows = [[size, f"{table.measure(size, peak_of_size, factor):.0f}"] for size, factor in sources.items()]
    table.finish(["`--size`, from a source of", "peak MB"], rows)


def inference(options: Namespace, work: Path) -> None:
    """Run llama-bench on a prompt of 256 tokens, and 32 generated ones. The page has no table of this."""

    def tokens_a_second(path: Path) -> list[float]:
        results = json.loads(run("llama-bench", "-m", path, "-p", 256, "-n", 32, "-r", 2, "-o", "json").output)
        return [max(result["samples_ts"]) for result in results]

    def ratios(ours: Path, theirs: Path) -> list[str]:
        rounds = [[tokens_a_second(ours), tokens_a_second(theirs)] for _ in range(4)]
        our_best, their_best = np.max(rounds, axis=0)
        return [f"{ratio:.2f}" for ratio in our_best / their_best]

    table = Table("gguf-inference", options, publish=False)
    route = (options.route or ROUTES)[0]
    rows = []
    for model, theirs in their_best(table, options, work):
        for file, ours in zip(theirs, our_files(model, theirs, route, options), strict=True):
            cells = table.measure(f"{model.name}, {file.nbytes}", ratios, ours, model.their_file(file.recipe))
            rows.append([model.label, f"{file.nbytes / 1e6:.0f}", *cells])
    table.finish(["model", "MB", "our file's rate over the peer's: prompt", "generation"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kl, k_types, lattices, small_blocks, memory, inference)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--model", action="append", choices=RECIPES)
    parser.add_argument("--size", action="append", type=int, metavar="MB")
    parser.add_argument("--type", action="append", type=str.upper, choices=K_TYPES + LATTICES + SMALL_BLOCKS)
    parser.add_argument("--route", action="append", choices=ROUTES)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--samples", type=int, help="for the route with text; by default 16, or 8 with experts")
    options = parse_options(parser)
    use_threads(THREADS)
    with tempfile.TemporaryDirectory() as work:
        for name in options.only or parts:
            parts[name](options, Path(work))

"""Calibrating a GGUF in llama.cpp, against calibrating its folder: KL, time and memory. See docs/performance.md."""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np
import psutil

import fewbits
from gguf_models import EXPERTS, FEWBITS, GRANITE, LENGTH, ROOT, SCORED_CHUNKS, SMOLLM, Model
from timing import against, print_machine, print_table, run

#: Each has a model, and the options that both routes get.
CELLS = {
    "181": (GRANITE, ("--size", 181_679_072)),
    "237": (GRANITE, ("--size", 237_560_800)),
    "experts": (EXPERTS, ("-f", "Q4_K_M", "--samples", 8)),
}
#: The release whose folder route is the peer for time.
RELEASE = "f69395e"


def calibrated(cell, route, options, command=FEWBITS):
    """Return the file, and the processor seconds that it took to make."""
    name, flags = CELLS[cell]
    model = Model(name, options)
    source = model.bf16 if route == "gguf" else name
    path = model.folder / f"{cell}-from-{route}.gguf"
    seconds = path.with_suffix(".seconds")
    if not path.exists():
        before = processor_seconds()
        run(*command, source, *flags, "--text", options.calibration, "-o", path)
        seconds.write_text(str(processor_seconds() - before))
    return path, float(seconds.read_text())


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def kl(options):
    rows = []
    for cell in options.cell or CELLS:
        model = Model(CELLS[cell][0], options)
        files = [calibrated(cell, route, options)[0] for route in ("folder", "gguf")]
        from_folder, from_gguf = map(model.kl, files)
        ratio = from_gguf / from_folder
        figures = f"{from_folder:.4f}", f"{from_gguf:.4f}", f"{ratio:.2f}", against(ratio, at_most=1.15)
        rows.append([model.folder.name, f"{files[1].stat().st_size / 1e6:.0f}", *figures])
    print_table(["model", "MB", "KL from the folder", "from the GGUF", "ratio", "target"], rows)


def priors(options):
    """Calibrate the types that the priors choose, in place of those from measured sensitivity."""
    model = Model(GRANITE, options)
    path = model.folder / "237-priors.gguf"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=model.folder) as folder:
            _, size = CELLS["237"][1]
            plan = fewbits.export(model.bf16, None, Path(folder, "plain.gguf"), size=size, imatrix=model.imatrix).plan
        fewbits.export(model.bf16, plan, path, text=options.calibration)
    figures = [f"{model.kl(each):.4f}" for each in (calibrated("237", "gguf", options)[0], path)]
    print_table(["KL with measured sensitivity", "with the priors and an imatrix"], [figures])


def speed(options):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        _, theirs = calibrated("237", RELEASE, options, ("env", f"PYTHONPATH={folder}/src", *FEWBITS))
    _, ours = calibrated("237", "gguf", options)
    row = [f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}", against(ours / theirs, at_most=1)]
    print_table([f"processor seconds from the folder, at {RELEASE}", "from the GGUF", "ratio", "target"], [row])


def memory(options):
    def peak(layers, vocabulary, width):
        with tempfile.TemporaryDirectory(dir=options.work) as folder:
            source = random_llama(Path(folder, "random.gguf"), layers, vocabulary, width)
            flags = "--bits", 4, "--text", options.calibration, "--samples", 4, "--effort", "fast"
            return peak_megabytes(*FEWBITS, source, *flags, "-o", Path(folder, "out.gguf"))

    peak(1, 1000, 256)  # This may compile kernels.
    shallow = peak(2, 25_000, 512)
    deep = peak(20, 25_000, 512)
    narrow = peak(1, 25_000, 1024)
    wide = peak(1, 250_000, 1024)
    ratio = deep / shallow
    more = round(wide - narrow)
    rows = [
        ["2 and 20 layers", f"{shallow:.0f}, {deep:.0f}", f"{ratio:.2f} times", against(ratio, at_most=1.3)],
        ["25,000 and 250,000 tokens", f"{narrow:.0f}, {wide:.0f}", f"{more} more", against(more, at_most=1000)],
    ]
    print_table(["models", "peak MB", "the larger", "target"], rows)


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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def diff(options):
    model = Model(SMOLLM, options)
    actual = model.made("plain-Q4_K_M.gguf", lambda out: ("llama-quantize", model.bf16, out, "Q4_K_M"))
    flags = "--text", options.evaluation, "--samples", SCORED_CHUNKS, "--seq-len", LENGTH
    report = model.made("diff.json", lambda out: (*FEWBITS[:-1], "diff", model.bf16, actual, *flags, "-o", out))
    ours = json.loads(report.read_text())["kl"]
    theirs = model.kl(actual)
    apart = 100 * abs(ours / theirs - 1)
    row = [f"{theirs:.5f}", f"{ours:.5f}", f"{apart:.1f}", against(apart, at_most=2)]
    print_table(["llama-perplexity's KL", "`diff`'s", "per cent apart", "target"], [row])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (kl, priors, speed, memory, diff)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=os.path.abspath, help="a text file")
    parser.add_argument("evaluation", type=os.path.abspath, help="another, to score on")
    parser.add_argument("--only", action="append", choices=parts)
    parser.add_argument("--cell", action="append", choices=CELLS)
    parser.add_argument("--work", type=Path, help="a folder that keeps the files, so that a later run goes on")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as temporary:
        options.work = options.work or Path(temporary)
        for name in options.only or parts:
            parts[name](options)

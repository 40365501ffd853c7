"""Folders for MLX against those of mlx_lm.convert, in no more bytes. docs/performance.md gives the method."""

import argparse
import copy
import tempfile
from argparse import Namespace
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import mlx_lm
import numpy as np
import torch
from huggingface_hub import snapshot_download
from mlx.utils import tree_flatten
from mlx_lm.convert import QUANT_RECIPES, mixed_quant_predicate_builder
from mlx_lm.utils import load_model, quantize_model

from fewbits._checkpoints import open_source
from figures import Table, parse_options
from models import GRANITE, SMOLLM
from scoring import Scorer
from timing import FEWBITS, run, use_threads

GROUPS = (32, 64, 128)
#: Settings with less than this share of a cell's bytes are not scored.
LEAST_SHARE = 0.9


class Setting(NamedTuple):
    bits: int
    group: int
    recipe: str | None = None
    mode: str = "affine"

    def __str__(self) -> str:
        if self.mode != "affine":
            return self.mode
        return f"{self.recipe or f'{self.bits} bits'}, groups of {self.group}"


SETTINGS = (
    *(Setting(bits, group) for bits in (2, 3, 4) for group in GROUPS),
    *(Setting(4, group, recipe) for recipe in QUANT_RECIPES for group in GROUPS),
    Setting(4, 32, mode="mxfp4"),
    Setting(4, 16, mode="nvfp4"),
)


def tensor_bytes(source: Path, setting: Setting) -> int:
    """MLX is lazy, so this rounds nothing."""
    model, config = load_model(source, lazy=True)
    predicate = setting.recipe and mixed_quant_predicate_builder(setting.recipe, model, setting.group)
    with redirect_stdout(StringIO()):
        quantize_model(model, config, setting.group, setting.bits, setting.mode, quant_predicate=predicate)
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


def weight_file_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def scored(scorer: Scorer, folder: Path) -> dict[str, float]:
    """The tests hold fewbits' reader of these folders to mlx-lm's logits."""
    model = copy.deepcopy(scorer.model)
    decoded = open_source(folder)
    for name, parameter in model.named_parameters():
        parameter.data = torch.from_numpy(decoded[name].read().converted(np.float32))
    return {"kl": scorer.of_model(model), "bytes": weight_file_bytes(folder)}


def theirs(source: Path, setting: Setting, scorer: Scorer) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as work, redirect_stdout(StringIO()):
        out = Path(work, "out")
        options = {"q_bits": setting.bits, "q_group_size": setting.group, "q_mode": setting.mode}
        mlx_lm.convert(str(source), str(out), quantize=True, quant_predicate=setting.recipe, **options)
        return scored(scorer, out)


def ours(source: Path, size: int, flags: list[str], scorer: Scorer) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as work:
        out = Path(work, "out")
        run(*FEWBITS, "quantize", source, "--target", "mlx", "--size", size, *flags, "-o", out)
        return scored(scorer, out)


def bytes_beside_weights(source: Path) -> int:
    """`--size` counts the tokenizer and the card too. The two programs copy different files, so neither's count."""
    with tempfile.TemporaryDirectory() as work:
        out = Path(work, "out")
        run(*FEWBITS, "quantize", source, "-f", "mlx4:scale=minmax", "-o", out)
        return folder_bytes(out) - weight_file_bytes(out)


def compare(name: str, model: str, options: Namespace) -> None:
    table = Table(f"mlx-{name}", options)
    source = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.safetensors"]))
    scorer = Scorer(source, options.evaluation)
    sizes = {setting: tensor_bytes(source, setting) for setting in SETTINGS}
    beside_weights = bytes_beside_weights(source)

    rows = []
    for bits in (3, 4):
        most = sizes[Setting(bits, 64)]
        rivals = [setting for setting, size in sizes.items() if LEAST_SHARE * most <= size <= most]
        scores = {setting: table.measure(str(setting), theirs, source, setting, scorer) for setting in rivals}
        best = min(scores, key=lambda setting: scores[setting]["kl"])
        peer = scores[best]
        row = [str(bits), f"{peer['bytes'] / 1e6:.1f}", f"{best}, of {len(rivals)}", f"{peer['kl']:#.3g}"]
        for label, flags in {"with text": ["--text", options.calibration], "without": []}.items():
            found = table.measure(f"{bits} bits, {label}", ours, source, peer["bytes"] + beside_weights, flags, scorer)
            assert found["bytes"] <= peer["bytes"]
            row += [f"{found['kl']:#.3g}", f"{found['kl'] / peer['kl']:.2f}"]
        rows.append(row)
    headings = ["MB", "its best setting", "its KL", "ours, `--text`", "ratio", "ours, without", "ratio"]
    table.finish([f"{Path(model).name}, bits", *headings], rows)


if __name__ == "__main__":
    models = {"smollm": SMOLLM, "granite": GRANITE}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--only", action="append", choices=models)
    options = parse_options(parser)
    use_threads(1)
    for name in options.only or models:
        compare(name, models[name], options)

"""The KL of one calibration, with and without distilled scales. See docs/performance.md."""

import argparse
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

# gguf.py would hide the gguf package, so the package goes first.
HERE = Path(__file__).resolve().parent
sys.path[:] = [*(each for each in sys.path if Path(each).resolve() != HERE), str(HERE), str(HERE.parent)]

import fewbits  # noqa: E402
from fewbits._calibration import loop  # noqa: E402
from gguf_models import GRANITE, Model  # noqa: E402
from timing import print_machine, print_table  # noqa: E402


def compare(options):
    model = Model(options.model, options)
    plain = model.folder / f"{options.type}-plain.gguf"
    distilled = model.folder / f"{options.type}-distilled.gguf"

    def export(path):
        settings = {"effort": "max", "samples": options.samples, "seq_len": options.seq_len, "pure": True}
        fewbits.export(options.model, options.type, path, text=options.calibration, **settings)

    # It is cut off as distilling starts, so that both files go on from the same codes.
    with patch.object(loop, "Teacher", side_effect=KeyboardInterrupt), suppress(KeyboardInterrupt):
        export(distilled)
    shutil.copytree(*(path.with_name(f".{path.name}.fewbits-resume") for path in (distilled, plain)))
    with patch.object(loop, "blocks_to_distill", return_value={}):
        export(plain)
    export(distilled)

    before, after = model.kl(plain), model.kl(distilled)
    row = [model.folder.name, options.type, f"{before:.4f}", f"{after:.4f}", f"{after / before:.2f}"]
    print_table(["model", "type", "KL without distilling", "with it", "ratio"], [row])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("evaluation", help="another, to score on")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--type", default="IQ2_S")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the files")
    print_machine()
    compare(parser.parse_args())

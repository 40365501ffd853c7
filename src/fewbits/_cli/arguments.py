"""The commands and their flags, in argparse: Typer and the Pydantic that it loads add 0.15 s to every run."""

from argparse import ArgumentParser
from typing import NoReturn

from fewbits._version import __version__

VISQ_METRICS = ("mpeir", "mse", "tae", "srmse")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See '{self.prog} --help'.")


def parser() -> ArgumentParser:
    # No abbreviations: a flag that works today must not become ambiguous when another is added.
    root = _Parser(
        "fewbits", description="Quantize checkpoints to few-bit formats, and see where it hurts.", allow_abbrev=False
    )
    root.add_argument("--version", action="version", version=f"fewbits {__version__}")
    commands = root.add_subparsers(dest="command", title="commands", metavar="COMMAND", required=True)

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)

    _analyze(command("analyze", "measure each scheme's error on a checkpoint's tensors"))
    _diff(command("diff", "compare two checkpoints, arrays or visq dump folders"))
    _show(command("show", "show a saved JSON report again, or convert it"))
    command("formats", "list the formats, and the options of a scheme")
    command("doctor", "show versions and hardware, and check the kernels")
    return root


def _analyze(command: ArgumentParser) -> None:
    command.add_argument("source", metavar="SOURCE", help="a safetensors, .npy or .npz file, a folder, or a hub id")
    command.add_argument(
        "-f",
        "--format",
        dest="schemes",
        action="append",
        metavar="SCHEME",
        help="such as mxfp4:scale=search (see 'fewbits formats'); repeatable; by default six from 4 to 8 bits",
    )
    _outputs(command)
    _selection(command)
    command.add_argument("--axis", type=int, metavar="N", help="block along this axis, not each input dimension")
    command.add_argument("--seed", type=int, default=0, metavar="N", help="for stochastic schemes (default: 0)")


def _diff(command: ArgumentParser) -> None:
    command.epilog = "Circle model files are not read: compare the dump folders that visq makes from them."
    command.add_argument("reference", metavar="REFERENCE", help="anything that analyze reads, or a visq dump folder")
    command.add_argument("actual", metavar="ACTUAL", help="what to compare with it")
    _outputs(command)
    _selection(command)
    summary = "pair two names, and all under them; repeatable"
    command.add_argument("--name", dest="names", action="append", default=[], metavar="OLD=NEW", help=summary)
    command.add_argument("--min-sqnr", type=float, metavar="DB", help="exit with status 1 if any tensor is below this")
    for metric in VISQ_METRICS:
        flags = f"--{metric}-output", f"--{metric}_output"
        command.add_argument(*flags, metavar="FILE", help=f"write {metric.upper()} as visq's JSON")


def _show(command: ArgumentParser) -> None:
    command.add_argument("report", metavar="REPORT", help="a report saved as JSON")
    _outputs(command)


def _outputs(command: ArgumentParser) -> None:
    summary = "also write the full report: .json, .html, .csv or .dot; repeatable"
    command.add_argument("-o", "--output", dest="outputs", action="append", default=[], metavar="FILE", help=summary)


def _selection(command: ArgumentParser) -> None:
    command.add_argument("--include", action="append", metavar="GLOB", help="take only matching tensors; repeatable")
    command.add_argument("--exclude", action="append", metavar="GLOB", help="leave out matching tensors; repeatable")

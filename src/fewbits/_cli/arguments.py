"""The commands and their flags, in argparse: Typer and the Pydantic that it loads add 0.15 s to every run."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, _ActionsContainer
from typing import Any, NoReturn

from fewbits._text.names import TypedName
from fewbits._version import __version__

VISQ_METRICS = ("mpeir", "mse", "tae", "srmse")
_TARGETS = ("compressed-tensors", "gguf", "mlx")
_BITS = "the most bits a value, scales counted, as a mean over the tensors that are quantized"
_SIZE = "the most bytes of the whole output, such as 4.5GB or 700MiB"
_CONTEXT = "for GGUF: --size then counts memory: the file, and llama.cpp's cache and buffers for N tokens"
_KEPT = (
    "Routers and vision towers are not quantized. In a GGUF and for MLX, the embedding and the head are. "
    "compressed-tensors keeps them, except that a budget takes an untied head. To add a tensor to the rest, name it: "
    "--include '*' --include '*embed*'."
)
#: What each `--help` starts with.
_INVOCATIONS = {
    "": (
        "analyze MODEL -o report.html  # what should I ship?",
        "quantize MODEL --size 4.5GB --text auto -o model.gguf  # write it",
        "diff ORIGINAL QUANTIZED --text FILE  # audit someone else's",
    ),
    "analyze": (
        "analyze MODEL -o report.html",
        "analyze MODEL -f Q4_K_M -f W4A16 -f nvfp4",
        "analyze MODEL --text auto -o report.json  # with predicted KL",
    ),
    "diff": (
        "diff ORIGINAL QUANTIZED -o diff.html",
        "diff ORIGINAL QUANTIZED --text FILE --max-kl 0.1  # a gate for CI",
        "diff float.onnx int8.onnx --inputs data.npz  # the worst layer",
    ),
    "plan": (
        "plan report.json --size 4.5GB --target gguf -o plan.json",
        "plan report.json --bits 5 -o plan.json",
    ),
    "quantize": (
        "quantize MODEL -f Q4_K_M -o out.gguf  # llama.cpp",
        "quantize MODEL --size 4.5GB --text auto -o out.gguf  # calibrated",
        "quantize MODEL -f FP8_DYNAMIC -o out  # vLLM",
    ),
    "show": ("show report.json", "show report.json -o report.html"),
    "formats": ("formats",),
    "doctor": ("doctor",),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See '{self.prog} --help'.")


def parsed(arguments: list[str]) -> dict[str, Any]:
    """The command's name, and its options as the Python function names them."""
    options = vars(parser().parse_args(arguments))
    for option, flag in (("samples", "--samples"), ("seq_len", "--seq-len")):
        if option in options and not (options["text"] or options.get("eval_text")):
            way_out = "give --text or --eval-text" if "eval_text" in options else "give --text a file, or auto"
            raise ValueError(f"{flag} says how much of a text to run on: {way_out}")
    if options["command"] == "quantize":
        _check_what_to_make(options)
    if pins := options.get("tensor_types"):
        options["tensor_types"] = dict(pins)
        if len(options["tensor_types"]) < len(pins):
            raise ValueError("--tensor-type gives one glob twice")
    return options


def _check_what_to_make(options: dict[str, Any]) -> None:
    flags = {"-f": "schemes", "--size": "sizes", "--bits": "bits", "--plan": "plan"}
    given = [flag for flag, option in flags.items() if options[option] is not None]
    if not given:
        raise ValueError("one of -f, --size, --bits and --plan is required. See 'fewbits quantize --help'.")
    if len(given) > 1 and given != ["-f", "--size"]:
        raise ValueError(f"{given[-1]} is not allowed with {given[0]}. See 'fewbits quantize --help'.")


def parser() -> ArgumentParser:
    # No abbreviations: a flag that works today must not become ambiguous when another is added.
    root = _Parser(
        "fewbits",
        _usage(""),
        description="Quantize checkpoints to few-bit formats, and see where it hurts.",
        allow_abbrev=False,
    )
    root.add_argument("--version", action="version", version=f"fewbits {__version__}")
    commands = root.add_subparsers(dest="command", title="commands", metavar="COMMAND", required=True, prog="fewbits")

    def command(name: str, summary: str) -> ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            usage=_usage(name),
            description=f"{summary[0].upper()}{summary[1:]}.",
            allow_abbrev=False,
        )

    _analyze(command("analyze", "say what to ship, and measure each scheme's error"))
    _diff(command("diff", "compare two checkpoints, graph models, arrays or dump folders"))
    _plan(command("plan", "choose a scheme for each tensor, within a budget"))
    _quantize(command("quantize", "write a quantized checkpoint that a runtime loads"))
    _show(command("show", "show a saved JSON report again, or convert it"))
    command("formats", "list the formats, the presets, and what each target holds")
    command("doctor", "show versions and hardware, and check the kernels")
    return root


def _usage(command: str) -> str:
    return "\n       ".join(f"fewbits {invocation}" for invocation in _INVOCATIONS[command])


def _analyze(command: ArgumentParser) -> None:
    command.add_argument(
        "source", metavar="SOURCE", help="a folder, a hub id, or a file: safetensors, GGUF, ONNX, .pt, .npy"
    )
    command.add_argument(
        "-f",
        "--format",
        dest="schemes",
        action="append",
        metavar="SCHEME",
        help="a scheme such as mxfp4:scale=search, or a preset such as Q4_K_M or W4A16 (see 'fewbits formats'); "
        "repeatable; by default six schemes from 4 to 8 bits, and advice for each runtime",
    )
    _text(command, "predict each projection's KL on this text")
    _imatrix(command)
    _activations(command, "with --text, also predict the KL of rounding each projection's inputs")
    _outputs(command)
    _selection(command)
    command.add_argument("--axis", type=int, metavar="N", help="block along this axis, not each input dimension")
    _seed_and_device(command)
    _scheduler(command)


def _diff(command: ArgumentParser) -> None:
    command.epilog = (
        "The gates also fail on a setting, tokenizer or chat template that changes the output, and on what could not "
        "be compared. --exclude also takes tokenizer, chat_template, activations, or a setting's name."
    )
    summary = "anything that analyze reads, a visq dump folder, or with --inputs a .tflite or .circle file"
    command.add_argument("reference", metavar="REFERENCE", help=summary)
    command.add_argument("actuals", nargs="+", metavar="ACTUAL", help="what to compare with it; several give one table")
    _outputs(command)
    _selection(command)
    summary = "run two .onnx, .tflite or .circle files on these: an .npz, an .npy, a folder of them, or visq's .h5"
    command.add_argument("--inputs", metavar="FILE", help=summary)
    summary = "with --inputs, try each layer alone on this many samples; by default 1 to 32, by the model's size"
    command.add_argument("--probes", type=int, metavar="N", help=summary)
    summary = "pair two names, and all under them; repeatable"
    command.add_argument("--name", dest="names", action="append", default=[], metavar="OLD=NEW", help=summary)
    command.add_argument("--min-sqnr", type=float, metavar="DB", help="exit with status 1 if any tensor is below this")
    _text(command, "measure the KL from the reference model on this text")
    command.add_argument("--max-kl", type=float, metavar="X", help="exit with status 1 if that KL is above this")
    summary = "for an embedding model's GGUF, exit with status 1 if the mean cosine on that text is below this"
    command.add_argument("--min-cosine", type=float, metavar="X", help=summary)
    command.add_argument("--device", metavar="NAME", help="a GPU to compare on, such as cuda or cuda:1; needs torch")
    _scheduler(command)
    for metric in VISQ_METRICS:
        flags = f"--{metric}-output", f"--{metric}_output"
        command.add_argument(*flags, metavar="FILE", help=f"write {metric.upper()} as visq's JSON")


def _plan(command: ArgumentParser) -> None:
    command.epilog = _KEPT
    command.add_argument("report", metavar="REPORT", help="a JSON report from analyze, best made with --text")
    budget = command.add_mutually_exclusive_group(required=True)
    budget.add_argument("--bits", type=float, metavar="N", help=_BITS)
    budget.add_argument("--size", metavar="SIZE", help=_SIZE)
    summary = "the smallest plan within this predicted KL; the prediction is without calibration, which lowers it"
    budget.add_argument("--max-kl", type=float, metavar="X", help=summary)
    command.add_argument("--context", type=int, metavar="N", help=_CONTEXT)
    command.add_argument(
        "--target", choices=_TARGETS, help="by default, the one that holds most of the report's schemes"
    )
    command.add_argument("-o", "--output", required=True, metavar="FILE", help="the plan, as JSON that you can edit")
    _tensor_types(command)
    _selection(command)


def _quantize(command: ArgumentParser) -> None:
    command.add_argument("source", metavar="SOURCE", help="a model's folder or hub id, or a GGUF")

    ladder = "Several -f or --size, mixed too, make OUT a folder with a GGUF for each, a card and an imatrix."
    choice = command.add_argument_group("what to make", f"Give -f, --size, --bits or --plan. {ladder}")
    summary = (
        "a name of llama-quantize's (Q4_K_M, Q8_0, BF16), one of llm-compressor's (W4A16, FP8_DYNAMIC), or a scheme "
        "for every projection (nvfp4, mlx4, int4:block=64); see 'fewbits formats'"
    )
    choice.add_argument("-f", "--format", dest="schemes", action="append", metavar="NAME", help=summary)
    choice.add_argument("--size", dest="sizes", action="append", metavar="SIZE", help=_SIZE)
    choice.add_argument("--bits", type=float, metavar="N", help=_BITS)
    choice.add_argument("--plan", metavar="FILE", help="a scheme for each tensor, from 'fewbits plan'")
    summary = "with -f, for GGUF: every projection in one type, so that Q4_K is that type and not the size of a mix"
    choice.add_argument("--pure", action="store_true", help=summary)
    choice.add_argument("--context", type=int, metavar="N", help=_CONTEXT)

    output = command.add_argument_group("output")
    output.add_argument("-o", "--output", required=True, metavar="OUT", help="the folder or file to make")
    summary = (
        "a folder for vLLM and transformers, a llama.cpp file, or a folder for mlx-lm; by default gguf if OUT ends "
        "in .gguf, and mlx for -f mlx2 to mlx8"
    )
    output.add_argument("--target", choices=_TARGETS, help=summary)
    summary = "the largest output file (default: 5GB in a folder; a GGUF is not split)"
    output.add_argument("--shard-size", metavar="SIZE", help=summary)

    converter = command.add_argument_group("llama.cpp's converter, for GGUF")
    summary = (
        "a checkout of llama.cpp, to convert a family that fewbits does not, and a vision model's projector "
        "(default: FEWBITS_LLAMA_CPP)"
    )
    converter.add_argument("--llama-cpp", metavar="DIR", help=summary)
    summary = "write no projector; otherwise it is mmproj-OUT, and --size does not count it"
    converter.add_argument("--no-mmproj", dest="mmproj", action="store_false", help=summary)

    calibration = command.add_argument_group("calibration and scoring")
    _text(calibration, "calibrate on this text, which is far more accurate")
    summary = "how long calibration may take; max adds text of the model's own"
    calibration.add_argument("--effort", choices=("fast", "default", "max"), default="default", help=summary)
    _imatrix(calibration)
    summary = "score the result on this text, which is never calibrated on; works without --text; repeatable"
    calibration.add_argument("--eval-text", action="append", type=TypedName, metavar="FILE", help=summary)

    at_run_time = command.add_argument_group("activations and cache, for vLLM")
    _activations(at_run_time, "have the runtime round each projection's inputs")
    at_run_time.add_argument("--kv-cache", metavar="fp8", help="have it round its keys and values; needs --text")

    tensors = command.add_argument_group("which tensors", _KEPT)
    _tensor_types(tensors)
    _selection(tensors)

    running = command.add_argument_group("how it runs")
    _seed_and_device(running)
    _scheduler(running)


def _show(command: ArgumentParser) -> None:
    command.add_argument("report", metavar="REPORT", help="a report saved as JSON")
    _outputs(command)


def _outputs(command: ArgumentParser) -> None:
    summary = "also write the full report: .json, .html, .csv or .dot; repeatable"
    command.add_argument("-o", "--output", dest="outputs", action="append", default=[], metavar="FILE", help=summary)


def _text(command: _ActionsContainer, purpose: str) -> None:
    kinds = "plain text, JSON, CSV, Parquet, a folder, a hub data set, or auto for the model's own"
    summary = f"{purpose}: {kinds}; repeatable; needs the extra torch, or for a GGUF llama"
    command.add_argument("--text", action="append", type=TypedName, metavar="FILE", help=summary)
    for flag, summary in (
        ("--samples", "samples of the text (default: 16)"),
        ("--seq-len", "tokens in a sample (default: 512)"),
    ):
        command.add_argument(flag, type=int, default=SUPPRESS, metavar="N", help=summary)


def _activations(command: _ActionsContainer, purpose: str) -> None:
    schemes = "fp8_e4m3 or int8 (by token; static with :block=tensor), fp8_e4m3:block=128, nvfp4, mxfp4 or mxfp8"
    command.add_argument("--activations", metavar="SCHEME", help=f"{purpose}: {schemes}")


def _imatrix(command: _ActionsContainer) -> None:
    command.add_argument("--imatrix", metavar="FILE", help="in place of --text: llama-imatrix's file; needs no torch")


def _seed_and_device(command: _ActionsContainer) -> None:
    command.add_argument("--seed", type=int, default=0, metavar="N", help="for all that is random (default: 0)")
    command.add_argument("--device", metavar="NAME", help="a GPU to quantize on, such as cuda or cuda:1; needs torch")


def _scheduler(command: _ActionsContainer) -> None:
    command.add_argument("--scheduler", metavar="ADDRESS", help="work on this Dask cluster, which sees the same files")


def _tensor_types(command: _ActionsContainer) -> None:
    summary = "pin the weights that match, such as 'blk.*.ffn_down*=q6_k'; a budget chooses the rest; repeatable"
    command.add_argument(
        "--tensor-type", dest="tensor_types", action="append", type=_glob_and_type, metavar="GLOB=TYPE", help=summary
    )


def _glob_and_type(argument: str) -> tuple[str, str]:
    # A scheme's options have equals signs too, so the first one ends the glob.
    glob, _, spelling = argument.partition("=")
    if not glob or not spelling:
        raise ArgumentTypeError(f"{argument!r} is not GLOB=TYPE, such as '*.down_proj=int8'")
    return glob, spelling


def _selection(command: _ActionsContainer) -> None:
    for flag, verb in (("--include", "take only"), ("--exclude", "leave out")):
        command.add_argument(flag, action="append", metavar="GLOB", help=f"{verb} these tensors or modules; repeatable")

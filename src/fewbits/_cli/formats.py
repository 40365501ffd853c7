"""`fewbits formats`."""

import textwrap
from collections.abc import Iterable, Iterator

from fewbits._cli.output import plain_console
from fewbits._formats import ALIASES, FORMATS, ROUNDINGS, scale_rules
from fewbits._report.terminal import table
from fewbits._targets.presets import SchemePreset, SizePreset
from fewbits._targets.registry import TARGETS
from fewbits._targets.spelling import spelling_in_export
from fewbits._targets.target import Target

_WIDTH = 80
_ON_SIZE_PRESETS = (
    "Each is a mix of the types above, of the size that llama-quantize gives it. With --pure it is one type. "
    "IQ1 and IQ2 need --text or --imatrix."
)


def run() -> int:
    formats = table("format", "bits/value", "element", "block", "scale", "defaults", left=(0, 2, 4, 5))
    for name, format in FORMATS.items():
        scale = format.scale_type.name + (" x float32" if format.has_tensor_scale else "")
        scale += f" x {format.sub_scale_type.name}" if format.sub_scale_type else ""
        block = f"{format.block}/{format.sub_block}" if format.sub_scale_type else str(format.block)
        defaults = f"{format.default_scale}, {format.default_rounding}"
        formats.add_row(name, f"{format.bits:.2f}", format.element.name, block, scale, defaults)
    power_rules = ", ".join(scale_rules(FORMATS["mxfp4"]))
    console = plain_console()
    console.print(formats)
    console.print(
        "A scheme is a format with options, such as mx4:scale=floor,block=16.\n"
        f"  scale=     for e8m0: {power_rules}\n"
        "             otherwise: the format's default, search\n"
        f"  rounding=  {', '.join(ROUNDINGS)}\n"
        "  block=     how many values share a scale; or row, or tensor; for fp8, 128x128\n"
        "Integers take scale_fits=bfloat16. GGUF's own types, from q4_0 on, take nothing.\n"
        "mlx2 to mlx8 take block=32, 64 or 128, and scale_type=float16.\n"
        f"{', '.join(f'{alias} means {name}' for alias, name in ALIASES.items())}. "
        "MX4_QUANT_ROUNDING_MODE sets mx4's default scale rule."
    )
    for target in TARGETS.values():
        console.print("", *_on_target(target), sep="\n", soft_wrap=True)
    return 0


def _on_target(target: type[Target]) -> Iterator[str]:
    yield f"The target {target.name}, for {target.runtimes}:"
    yield _listed("holds", [*target.formats, *target.conversions])
    if target.aliases:
        yield _listed("aliases", [f"{alias} means {name}" for alias, name in target.aliases.items()])
    sizes = [name.upper() for name, preset in target.presets.items() if isinstance(preset, SizePreset)]
    if sizes:
        yield _listed("presets", sizes)
        yield _listed("", [_ON_SIZE_PRESETS])
    for preset in target.presets.values():
        if isinstance(preset, SchemePreset):
            yield _listed(preset.name, [_meaning_of(preset)])


def _meaning_of(preset: SchemePreset) -> str:
    meaning = spelling_in_export(preset.weights)
    if preset.smaller_blocks:
        meaning += f"; where rows need it, {' or '.join(map(str, preset.smaller_blocks))}"
    if preset.activations:
        meaning += f" --activations {preset.activations.name}"
    if preset.activations and preset.activations.is_static:
        meaning += " --text"
    return meaning


def _listed(heading: str, entries: Iterable[str]) -> str:
    start = f"  {heading:<13}"
    return textwrap.fill(
        ", ".join(entries), _WIDTH, initial_indent=start, subsequent_indent=" " * len(start), break_on_hyphens=False
    )

"""`fewbits formats`."""

from fewbits._cli.output import plain_console
from fewbits._formats import ALIASES, FORMATS, ROUNDINGS, scale_rules
from fewbits._report.terminal import table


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
        f"{', '.join(f'{alias} means {name}' for alias, name in ALIASES.items())}. "
        "MX4_QUANT_ROUNDING_MODE sets mx4's default scale rule."
    )
    return 0

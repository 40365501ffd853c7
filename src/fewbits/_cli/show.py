"""`fewbits show`."""

from fewbits._cli.output import publish
from fewbits._report import Comparison, check_comparison_destination, check_destination, load_either


def run(report: str, outputs: list[str]) -> int:
    for output in outputs:
        check_destination(output, report)
    loaded = load_either(report)
    for output in outputs:
        if isinstance(loaded, Comparison):
            check_comparison_destination(output, loaded.source, *(each.actual for each in loaded.reports))
        else:
            check_destination(output, loaded.source, loaded.actual)
    publish(loaded, outputs)
    return 0

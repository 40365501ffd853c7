"""`fewbits show`."""

from fewbits._cli.output import publish
from fewbits._report import Report, check_destination


def run(report: str, outputs: list[str]) -> int:
    for output in outputs:
        check_destination(output, report)
    loaded = Report.load(report)
    for output in outputs:
        check_destination(output, loaded.source, loaded.actual)
    publish(loaded, outputs)
    return 0

"""`fewbits show`."""

from fewbits._cli.output import publish
from fewbits._report import Report, check_destination


def run(report: str, outputs: list[str]) -> int:
    for output in outputs:
        check_destination(output)
    publish(Report.load(report), outputs)
    return 0

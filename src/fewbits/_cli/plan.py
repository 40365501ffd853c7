"""`fewbits plan`."""

from typing import Any

from fewbits._cli.output import described, plain_console
from fewbits._export import plan
from fewbits._outputs import check_output
from fewbits._report import Report
from fewbits._words import printable


def run(report: str, output: str, **options: Any) -> int:
    loaded = Report.load(report)
    check_output(output, report, loaded.source)
    chosen = plan(loaded, **options)
    chosen.save(output)
    plain_console().print(
        f"{described(chosen, had_text=chosen.kl is not None)}\nWrote {printable(output)}", soft_wrap=True
    )
    return 0

"""`fewbits plan`."""

from typing import Any

from fewbits._analysis import plan
from fewbits._cli.output import plain_console
from fewbits._files import check_folder, is_same_file
from fewbits._report import Report
from fewbits._words import printable


def run(report: str, output: str, **options: Any) -> int:
    if is_same_file(check_folder(output), report):
        raise ValueError(f"{output} is the report itself; name another file for the plan")
    chosen = plan(Report.load(report), **options)
    chosen.save(output)
    plain_console().print(f"{chosen}\nWrote {printable(output)}", soft_wrap=True)
    return 0

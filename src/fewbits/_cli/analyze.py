"""`fewbits analyze`."""

from typing import Any

from fewbits._analysis import analyze
from fewbits._cli.cluster import cluster
from fewbits._cli.output import publish
from fewbits._cli.progress import progress_shown
from fewbits._report import check_destination
from fewbits._text.names import names_in


def run(source: str, schemes: list[str] | None, outputs: list[str], scheduler: str | None, **options: Any) -> int:
    for output in outputs:
        check_destination(output, source, *names_in(options["text"]), options["imatrix"])
    with cluster(scheduler) as executor, progress_shown() as progress:
        report = analyze(source, schemes, executor=executor, progress=progress, **options)
    publish(report, outputs)
    return 0

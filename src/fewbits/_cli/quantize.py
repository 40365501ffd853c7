"""`fewbits quantize`."""

import sys
from dataclasses import replace
from typing import Any

from fewbits._cli.cluster import cluster
from fewbits._cli.output import described, plain_console
from fewbits._cli.progress import progress_shown
from fewbits._export import Exported, VerificationError, export
from fewbits._planning import Plan
from fewbits._words import printable


def run(
    source: str,
    schemes: list[str] | None,
    sizes: list[str] | None,
    plan: str | None,
    output: str,
    scheduler: str | None,
    **options: Any,
) -> int:
    wanted: list[str] | str | Plan | None
    if len(schemes or ()) + len(sizes or ()) > 1:
        wanted = schemes
        options["size"] = sizes
    else:
        wanted = schemes[0] if schemes else None if plan is None else Plan.load(plan)
        options["size"] = sizes[0] if sizes else None
    try:
        with cluster(scheduler) as executor, progress_shown() as progress:
            written = export(source, wanted, output, executor=executor, progress=progress, **options)
    except VerificationError as error:
        print(f"failed: {printable(str(error))}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    summary = str(written)
    if isinstance(written, Exported) and written.plan:
        # The summary divides the memory too.
        chosen = replace(written.plan, memory=None)
        summary = f"{described(chosen, had_text=bool(options.get('text')))}\n\n{summary}"
    plain_console().print(summary, soft_wrap=True)
    return 0

"""`fewbits quantize`."""

import sys
from dataclasses import replace
from typing import Any

from fewbits._cli.cluster import cluster
from fewbits._cli.output import described, plain_console
from fewbits._cli.progress import progress_shown
from fewbits._export import VerificationError, export
from fewbits._planning import Plan
from fewbits._words import printable


def run(
    source: str, schemes: list[str] | None, plan: str | None, output: str, scheduler: str | None, **options: Any
) -> int:
    if schemes and len(schemes) > 1:
        raise ValueError("quantize takes one scheme; for a mix, use --size, --bits or --plan")
    wanted = schemes[0] if schemes else None if plan is None else Plan.load(plan)
    try:
        with cluster(scheduler) as executor, progress_shown() as progress:
            written = export(source, wanted, output, executor=executor, progress=progress, **options)
    except VerificationError as error:
        print(f"failed: {printable(str(error))}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    summary = str(written)
    if written.plan:
        # The summary divides the memory too.
        chosen = replace(written.plan, memory=None)
        summary = f"{described(chosen, had_text=bool(options.get('text')))}\n\n{summary}"
    plain_console().print(summary, soft_wrap=True)
    return 0

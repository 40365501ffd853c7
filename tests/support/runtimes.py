"""Which tests run an export in a real runtime, and the manual's table of them. Run this file to rewrite the table."""

import itertools
from importlib import import_module
from types import SimpleNamespace

from tests.support import ROOT
from tests.support.families import EVERY_FAMILY

TRANSFORMERS, VLLM, LLAMA_CPP, MLX = RUNTIMES = (
    "compressed-tensors in transformers",
    "compressed-tensors in vLLM's loader",
    "GGUF in llama.cpp",
    "MLX in mlx-lm",
)
PAGE, START = ROOT / "docs" / "runtimes.md", "| family |"


def runs_in(runtime, claim):
    """`claim(case)` gives the family, by its name or `model_type`, and the formats that this case runs, or None."""

    def noted(test):
        test.runs_in = runtime, claim
        return test

    return noted


def spelled(scheme, activations=None, kv_cache=None, **_):
    return " + ".join(filter(None, [scheme, activations, kv_cache and f"{kv_cache} cache"]))


def claims_of(test):
    (runtime, claim), axes = test.runs_in, []
    for mark in (mark for mark in getattr(test, "pytestmark", ()) if mark.name == "parametrize"):
        names, values = mark.args
        axes.append(
            [{names: each} if isinstance(names, str) else dict(zip(names, each, strict=True)) for each in values]
        )
    for parts in itertools.product(*axes):
        if found := claim(SimpleNamespace(**{key: value for part in parts for key, value in part.items()})):
            family, *formats = found
            yield EVERY_FAMILY[family].model_type if family in EVERY_FAMILY else family, runtime, formats


def table():
    cells = {}
    for path in sorted(ROOT.glob("tests/**/*.py")):
        if "\n@runs_in(" in path.read_text():
            module = import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            for test in (each for each in vars(module).values() if hasattr(each, "pytestmark")):
                for family, runtime, formats in claims_of(test) if hasattr(test, "runs_in") else ():
                    cells.setdefault(family, {}).setdefault(runtime, set()).update(formats)
    rows = [
        [family, *(", ".join(f"`{each}`" for each in sorted(cells[family].get(runtime, ()))) for runtime in RUNTIMES)]
        for family in dict.fromkeys([*(each.model_type for each in EVERY_FAMILY.values()), *cells])
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (["family", *RUNTIMES], ["---"] * (1 + len(RUNTIMES)), *rows))


def page():
    return PAGE.read_text().partition(START)[0] + table()


if __name__ == "__main__":
    PAGE.write_text(page())

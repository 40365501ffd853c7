"""The choice of the cases that `make test` runs."""

from itertools import combinations, product

import pytest

from tests.support import ROOT, run_python
from tests.support.slow_cases import covering

MARKED = """
import pytest

@pytest.mark.{marker}
@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("letter", "ab")
def test_it(letter, number): ...
"""


@pytest.mark.parametrize(
    ("sizes", "strength", "most"),
    [((2, 10, 4), 2, 40), ((3, 3, 3, 3), 2, 15), ((4, 3), 2, 12), ((5,), 2, 5), ((32, 3), 1, 32), ((2, 3, 2), 1, 3)],
)
def test_few_cases_hold_every_combination(sizes, strength, most):
    cases = list(product(*map(range, sizes)))
    chosen = [cases[place] for place in covering(cases, strength)]
    assert len(chosen) <= most
    for axes in combinations(range(len(sizes)), min(strength, len(sizes))):
        found = {tuple(case[axis] for axis in axes) for case in chosen}
        assert found == set(product(*(range(sizes[axis]) for axis in axes)))


def collected(folder, marker, *options):
    (folder / "test_marked.py").write_text(MARKED.format(marker=marker))
    settings = "-c", ROOT / "pyproject.toml", "--rootdir", folder, "-p", "tests.support.slow_cases"
    arguments = "-m", "pytest", "--collect-only", "-q", *settings, *options, "test_marked.py"
    return run_python(*arguments, cwd=folder, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1).stdout


@pytest.mark.parametrize(
    ("marker", "expected"),
    [("each_value", ["a-2", "b-1"]), ("quick_cases('a-*', 'b-2')", ["b-1"]), ("slow_cases('*-2')", ["a-2", "b-2"])],
)
def test_a_marker_makes_these_cases_slow(tmp_path, marker, expected):
    lines = collected(tmp_path, marker, "-m", "slow").splitlines()
    assert [line for line in lines if "::" in line] == [f"test_marked.py::test_it[{case}]" for case in expected]


def test_a_glob_that_matches_no_case_is_an_error(tmp_path):
    assert "test_it has no case that matches 'c-*'" in collected(tmp_path, "quick_cases('a-*', 'c-*')")

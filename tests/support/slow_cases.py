"""A pytest plugin that marks some cases of a test `slow`, as the markers in pyproject.toml ask."""

from fnmatch import fnmatchcase
from itertools import combinations

import pytest

#: By marker: how many parameters have all the combinations of their values among the quick cases.
STRENGTHS = {"pairwise": 2, "each_value": 1}


def covering(cases, strength):
    """Return the places of few cases that hold all the values that any `strength` parameters take together."""
    uncovered = [set(combinations(enumerate(case), min(strength, len(case)))) for case in cases]
    chosen = []
    while any(uncovered):
        covered = max(uncovered, key=len)
        chosen.append(uncovered.index(covered))
        uncovered = [each - covered for each in uncovered]
    return chosen


def matching(cases, globs):
    """Return the cases whose ids match a glob. One that matches none is a mistake, which would else go unseen."""
    for glob in globs:
        if not any(fnmatchcase(case.callspec.id, glob) for case in cases):
            pytest.fail(f"{cases[0].originalname} has no case that matches {glob!r}", pytrace=False)
    return [case for case in cases if any(fnmatchcase(case.callspec.id, glob) for glob in globs)]


def quick_among(cases):
    marker_named = cases[0].get_closest_marker
    if marker := marker_named("quick_cases"):
        cases = matching(cases, marker.args)
    if marker := marker_named("slow_cases"):
        slow = matching(cases, marker.args)
        cases = [case for case in cases if case not in slow]
    for name, strength in STRENGTHS.items():
        if marker_named(name):
            # Values may be arrays or dicts, which no set can hold.
            values = [[repr(value) for value in case.callspec.params.values()] for case in cases]
            cases = [cases[place] for place in covering(values, strength)]
    return cases


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """This hook sees all of a function's cases, so the choice is the same whichever tests are asked for."""
    cases = yield
    if isinstance(cases, list) and cases and hasattr(cases[0], "callspec"):
        for case in set(cases).difference(quick_among(cases)):
            case.add_marker("slow")
    return cases

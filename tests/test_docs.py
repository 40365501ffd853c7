"""The Python examples in the manual run."""

import re

import pytest

from tests.support import ROOT, TINY_LLAMA, run_python, runtimes

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.quick_cases("README.md")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    done = run_python("page.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_table_of_runtimes_is_that_of_the_tests():
    assert runtimes.PAGE.read_text() == runtimes.page(), "run: python -m tests.support.runtimes"


def test_every_link_leads_somewhere_and_every_page_is_listed():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for page in pages:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, file, anchor)
    assert all(f"(docs/{page.name})" in pages[0].read_text() for page in pages[1:])


@pytest.mark.slow
def test_the_runnable_example_finds_its_planted_mistake(tmp_path):
    done = run_python(ROOT / "examples" / "find_the_layer.py", TINY_LLAMA, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    culprit = re.search(r"The mistake is in (\S+)\.weight", done.stdout)[1]
    assert f"Error grows most in {culprit}:" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.dot", "report.html"]

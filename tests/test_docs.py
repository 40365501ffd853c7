"""The Python examples in the manual run."""

import re

import pytest

from support import ROOT, TINY_LLAMA, run_python

PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "page.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)))
    done = run_python("page.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_runnable_example_finds_its_planted_mistake(tmp_path):
    done = run_python(ROOT / "examples" / "find_the_layer.py", TINY_LLAMA, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    culprit = re.search(r"The mistake is in (\S+)\.weight", done.stdout)[1]
    assert f"Error grows most in {culprit}:" in done.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.dot", "report.html"]

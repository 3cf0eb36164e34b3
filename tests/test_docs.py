"""Every Python block of the documentation runs."""

import re
import sys
import textwrap
import types
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    # As in a script, so that the classes that a page defines can be pickled.
    script = types.ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", script)
    text = page.read_text("utf-8")
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "a block is not closed"
    try:
        for block in blocks:
            # Blank lines in front give tracebacks the page's own line numbers.
            code = "\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2])
            exec(compile(code, str(page), "exec"), vars(script))
    finally:
        pyplot.close("all")

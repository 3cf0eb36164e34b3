"""The documentation points at things that exist, and the reference leaves nothing out."""

import ast
import re
from pathlib import Path

import pytest

from docs import build_reference

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def is_defined(path, name):
    """Whether the file defines the function, class or method, and does not just import it."""
    if not (file := ROOT / "fasthmm" / f"{path}.py").exists():
        return False
    node = ast.parse(file.read_text("utf-8"))
    for step in filter(None, name.split(".")):
        if not (node := next((n for n in node.body if getattr(n, "name", None) == step), None)):
            return False
    return True


def test_the_code_of_every_formula_exists():
    places = re.findall(r"`([\w/]+)\.py:?([^`]*)`", prose(DOCS / "formulas.md"))
    assert places
    assert not [f"{path}.py:{name}" for path, name in places if not is_defined(path, name)]


def test_the_reference_follows_the_docstrings():
    is_current = build_reference.PAGE.read_text("utf-8") == build_reference.build()
    assert is_current, "run python docs/build_reference.py"


def test_the_reference_has_every_public_name_and_argument():
    wanted = set()
    for name, (value, _) in build_reference.exports().items():
        members = build_reference.members(value)
        wanted |= {name, *members}
        constructors = [] if name in build_reference.results() else [value]
        for function in filter(callable, [*constructors, *members.values()]):
            wanted |= {each.name for each in build_reference.arguments(function)}
    assert {"GaussianHMM", "fit", "lengths"} <= wanted
    assert not wanted - set(re.findall(r"\w+", build_reference.build()))

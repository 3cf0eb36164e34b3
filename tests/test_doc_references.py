"""The documentation points at things that exist, and the reference leaves nothing out."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import fasthmm
from fasthmm import base, emissions, hmm, plot, utils, vhmm

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
PUBLIC = {
    name: getattr(module, name)
    for module in (fasthmm, base, emissions, hmm, plot, utils, vhmm)
    for name in module.__all__
}


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def names_in_reference():
    return set(re.findall(r"\w+", " ".join(prose(DOCS / "reference.md").split("`")[1::2])))


def arguments(function):
    return set(inspect.signature(function).parameters) - {"self"}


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


def test_the_reference_has_every_public_name_and_argument():
    wanted = set(PUBLIC).union(*(arguments(each) for each in PUBLIC.values() if callable(each)))
    assert not wanted - names_in_reference()


def test_the_reference_has_every_member_of_the_estimators():
    wanted = set()
    for each in PUBLIC.values():
        if inspect.isclass(each) and issubclass(each, base.BaseHMM):
            own = [parent for parent in each.__mro__ if parent.__module__.startswith("fasthmm")]
            for name, member in (item for parent in own for item in vars(parent).items()):
                # scikit-learn adds a set_..._request for each method with keyword arguments.
                if not name.startswith("_") and not name.endswith("_request"):
                    wanted |= {name, *(arguments(member) if inspect.isfunction(member) else ())}
    assert "fit" in wanted
    assert not wanted - names_in_reference()

"""Every public object has a full docstring, and its examples run."""

import doctest
import inspect
import re
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import fasthmm
from docs import build_reference as reference
from fasthmm._docstrings import GLOSSARY, shared_parameters


def public_objects():
    """Each docstring once, with its name and the class, function or property that it describes."""
    found = {}
    exported = {name: value for name, (value, _) in reference.exports().items() if callable(value)}
    for name, value in (exported | reference.results()).items():
        found[name] = name, value, reference.docstring(value)
        for member, code in reference.members(value).items():
            text = reference.docstring(value, member)
            found.setdefault((member, text), (f"{name}.{member}", code, text))
    return list(found.values())


def cases(keep):
    return [pytest.param(*each, id=each[0]) for each in public_objects() if keep(*each[1:])]


def described(section):
    """The names that have both a type and a description."""
    entries = reference.entries(section)
    return {one.strip("* ") for name, *rest in entries if all(rest) for one in name.split(",")}


@pytest.mark.parametrize(("name", "value", "text"), cases(lambda _, text: ">>>" in text))
def test_examples_run(name, value, text, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__", "np": np, "fasthmm": fasthmm}
    examples, report = doctest.DocTestParser().get_doctest(text, namespace, name, None, 0), []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    try:
        result = doctest.DocTestRunner(verbose=False, optionflags=flags).run(
            examples, out=report.append
        )
    finally:
        pyplot.close("all")
    assert result.attempted and not result.failed, "".join(report)


@pytest.mark.parametrize(("name", "value", "text"), cases(lambda *_: True))
def test_docstrings_are_complete(name, value, text):
    sections = reference.sections(text)
    assert sections[""], "there is no summary"
    if isinstance(value, property):
        return
    assert ">>>" in sections.get("Examples", "")
    if name in reference.results():
        attributes = described(sections.get("Attributes", ""))
        assert attributes and attributes >= set(getattr(value, "_fields", ()))
        return
    arguments = reference.arguments(value)
    assert described(sections.get("Parameters", "")) == {each.name for each in arguments}
    types = {each.name: each.annotation for each in arguments if each.kind < each.VAR_KEYWORD}
    if not inspect.isclass(value):
        types["return"] = result = inspect.signature(value).return_annotation
        assert result in (None, "None") or sections.get("Returns"), "the result is not described"
    vague = r"(typing\.)?Any|.*\._empty'>"
    assert not [key for key, kind in types.items() if re.fullmatch(vague, str(kind))]


def test_bare_names_get_their_entries():
    @shared_parameters
    def function(X, lengths, n, tol):
        """Summary.

        Parameters
        ----------
        X,
        lengths
        n : int
            One, two.
        tol

        Returns
        -------
        float
        """

    sections = reference.sections(inspect.getdoc(function))
    entries = reference.entries(sections["Parameters"])
    assert [entry[0] for entry in entries] == ["X", "lengths", "n", "tol"]
    assert entries[2:] == [("n", "int", "One, two."), ("tol", *GLOSSARY["tol"])]
    assert sections["Returns"] == "float"


def test_there_need_be_no_docstrings():
    code = "@shared_parameters\ndef f(X):\n '''Parameters\n ----------\n X'''\nprint(f.__doc__)"
    source = inspect.getsource(sys.modules[shared_parameters.__module__])
    script = source + code
    done = subprocess.run([sys.executable, "-OO", "-"], input=script.encode(), capture_output=True)
    assert done.stdout.strip() == b"None", done.stderr

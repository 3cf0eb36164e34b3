"""Write docs/reference.md from the docstrings. Run `python docs/build_reference.py`."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from sklearn.base import BaseEstimator

from fasthmm._docstrings import GLOSSARY
from fasthmm._model.part import Part
from fasthmm.emissions import CustomEmission, Emission
from fasthmm.transitions import Transitions

PAGE = Path(__file__).with_name("reference.md")
MODULES = ["fasthmm"] + [
    f"fasthmm.{name}"
    for name in ("hmm", "vhmm", "base", "emissions", "transitions", "plot", "stats", "utils")
]
# What users call on an emission family, or write for one. Its other methods serve the library.
FAMILY_MEMBERS = {
    *("checked", "values", "with_values", "n_columns", "get_params", "set_params"),
    *("sample", "mean", "cdf", "given", "simulate", "variances", "shapes", "sizes"),
}
TRANSITION_MEMBERS = {"matrix"}
CUSTOM_MEMBERS = {"initial", "log_density", "statistics", "estimate", "in_support"}
HEAD = """\
# Reference

<!-- Written by docs/build_reference.py. Edit the docstrings, and run it. -->

K is the number of states, T of rows, D of columns, C of covariates, and M of symbols or mixture
components. Arguments after `*` go by keyword. An argument that is not described in place is among
the [shared parameters](#shared-parameters). `help` shows each entry with an example."""
INTRODUCTIONS = {
    "Estimators": "See [Input](input.md), [Fitting](fitting.md), [Transitions](transitions.md), "
    "[Queries](queries.md), [Scale](scale.md) and [Saving](saving.md). All estimators also have "
    "the attributes of [`BaseHMM`](#basehmm), the [methods below](#methods-of-estimators), and "
    "scikit-learn's `get_params` and `set_params`. Only `HMM` takes `covariates`.",
    "Families": "Parameters default to `None`, which a fit fills in, and are attributes of the "
    "family. Its methods need them as arrays, as they are in `emission_` after a fit or from "
    "`checked`. See [Emissions](emissions.md), [Normal families](normal-families.md) and "
    "[Symbols](symbols.md).",
    "Transition models": "`HMM` takes one as `transitions`, and a fit leaves `transitions_`. They "
    "have `get_params` and `set_params`. See [Transitions](transitions.md) and "
    "[Continuous time](continuous-time.md).",
    "Functions": "See [Array functions](arrays.md) and [Plots](plots.md).",
    "Other objects": "See [Queries](queries.md), [Fitting](fitting.md) and "
    "[Standard errors](uncertainty.md).",
}
Entry = tuple[str, str, str]  # Of a docstring's section: a name, a type and a description.


def exports() -> dict[str, tuple[Any, list[str]]]:
    """Each public name, with its object and the modules that export it."""
    found: dict[str, tuple[Any, list[str]]] = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if not name.startswith("_") and not inspect.ismodule(value):
                found.setdefault(name, (value, []))[1].append(module.__name__)
    return found


def members(owner: Any) -> dict[str, Any]:
    """The public methods and properties of a class, of those that fasthmm defines."""
    found = {}
    for parent in reversed(owner.__mro__) if inspect.isclass(owner) else ():
        for name in vars(parent):
            value = inspect.getattr_static(owner, name)
            value = getattr(value, "__func__", value)
            code = getattr(value, "fget", value)
            is_own = inspect.isfunction(code) and code.__module__.startswith("fasthmm")
            is_for_users = name in FAMILY_MEMBERS or not issubclass(owner, Emission)
            is_for_users &= name in TRANSITION_MEMBERS or not issubclass(owner, Transitions)
            is_for_users |= name in CUSTOM_MEMBERS and owner is CustomEmission
            # An override of scikit-learn's method needs no entry, unless it has a docstring.
            is_own &= bool(value.__doc__) or not hasattr(BaseEstimator, name)
            if is_own and is_for_users and not name.startswith("_"):
                found[name] = value
    return found


def results() -> dict[str, type]:
    """The classes that public functions and methods return, but that users do not construct."""
    public, found = [value for value, _ in exports().values()], {}
    for value in public:
        for function in filter(inspect.isfunction, [value, *members(value).values()]):
            result = function.__annotations__.get("return")
            if isinstance(result, str):
                result = inspect.unwrap(function).__globals__.get(result)
            if getattr(result, "__module__", "").startswith("fasthmm") and inspect.isclass(result):
                found[result.__name__] = result
    made_by_users = BaseEstimator, Part
    return {name: kind for name, kind in found.items() if not issubclass(kind, made_by_users)}


def docstring(owner: Any, member: str | None = None) -> str:
    """A class has only its own docstring, but a member may inherit one."""
    if member is None:
        return inspect.cleandoc(owner.__doc__ or "")
    inherited = (
        getattr(parent, member).__doc__ for parent in owner.__mro__ if member in vars(parent)
    )
    return inspect.cleandoc(next(filter(None, inherited), ""))


def sections(text: str) -> dict[str, str]:
    """The sections of a NumPy-style docstring by title. The text before the first is under ""."""
    pieces = ["", *re.split(r"^(\w[\w ]*)\n-{3,}\n", text, flags=re.MULTILINE)]
    return {title: body.strip() for title, body in zip(pieces[::2], pieces[1::2], strict=True)}


def entries(section: str) -> list[Entry]:
    found = []
    for entry in filter(None, re.split(r"\n+(?=\S)", section)):
        head, _, description = entry.partition("\n")
        name, _, kind = head.partition(" : ")
        found.append((name, kind, " ".join(description.split())))
    return found


def arguments(function: Any) -> list[inspect.Parameter]:
    if inspect.isclass(function) and issubclass(function, Warning):  # It has no signature.
        return []
    parameters = inspect.signature(function).parameters.values()
    return [each for each in parameters if each.name not in ("self", "cls")]


def _call(name: str, function: Any) -> str:
    bare = [each.replace(annotation=each.empty) for each in arguments(function)]
    return name + str(inspect.Signature(bare)).replace("'", '"')


def _shared(name: str) -> Entry:
    kind, description = GLOSSARY[name]
    return name, kind, " ".join(description.split())


def _item(name: str, kind: str, description: str) -> str:
    return f"- `{name}`" + f" ({kind})" * bool(kind) + f": {description}"


def _body(text: str, known: list[Entry]) -> Iterator[str]:
    """A docstring in Markdown, without its examples and the entries that are `known`."""
    for title, section in sections(text).items():
        if title in ("Parameters", "Attributes"):
            items = [_item(*entry) for entry in entries(section) if entry not in known]
            if items and title == "Attributes":
                yield "Attributes:"
            yield "\n".join(items)
        elif title in ("Returns", "Raises"):
            for name, kind, description in entries(section):
                what = f"`{name}` ({kind})" if kind else name
                yield f"{title} {what}" + (f": {description}" if description else ".")
        elif title in ("", "Notes"):
            yield section


def _member(owner: type, name: str, label: str, known: list[Entry]) -> Iterator[str]:
    value = members(owner)[name]
    yield f"**`{label}{name if isinstance(value, property) else _call(name, value)}`**"
    yield from _body(docstring(owner, name), known)


def _described(owner: type) -> set[str]:
    """The arguments and attributes that a class or its bases list, which need no other entry."""
    found = [sections(docstring(parent)) for parent in owner.__mro__]
    texts = (own.get(title, "") for own in found for title in ("Parameters", "Attributes"))
    listed = (entry for text in texts for entry in entries(text))
    return {name.strip() for names, _, _ in listed for name in names.split(",")}


def _section(title: str, objects: dict[str, tuple[Any, list[str]]]) -> Iterator[str]:
    """What several classes have in common comes once, after them."""
    known, returned = list(map(_shared, GLOSSARY)), results()
    methods, attributes = defaultdict(list), defaultdict(list)
    for name, (value, _) in objects.items():
        for member, code in members(value).items():
            if not (isinstance(code, property) and member in _described(value)):
                methods[member, docstring(value, member)].append(name)
        for entry in entries(sections(docstring(value)).get("Attributes", "")):
            attributes[entry].append(name)
    common = [entry for entry, names in attributes.items() if len(names) > len(objects) / 2]

    own_entries = defaultdict(list)
    for (member, _), names in methods.items():
        own_entries[member] += names * (len(names) == 1)

    def among(names: list[str]) -> str:
        """Which classes have something, in few words."""
        others = [name for name in objects if name not in names]
        listed = ", ".join(f"`{name}`" for name in min(names, others, key=len))
        return f"{'Only' if len(names) <= len(others) else 'Not'} in {listed}." if others else ""

    yield from (f"## {title}", INTRODUCTIONS[title])
    for name, (value, modules) in objects.items():
        yield f"### {name}"
        if not callable(value):
            yield f"`{modules[0]}.{name}` holds {', '.join(f'`{each}`' for each in sorted(value))}."
            continue
        path = f"{modules[0]}.{name}"
        yield f"`{path if name in returned else _call(path, value)}`"
        if modules[1:]:
            yield f"It is also in {', '.join(f'`{each}`' for each in modules[1:])}."
        yield from _body(docstring(value), known + common)
        for (member, _), names in methods.items():
            if names == [name]:
                yield from _member(value, member, f"{name}.", known)
    if listed := [each for each in common if each[1]]:  # The others only point to a base class.
        yield f"### Attributes of {title.lower()}"
        yield "\n".join(f"{_item(*each)} {among(attributes[each])}".strip() for each in listed)
    if shared := [(member, names) for (member, _), names in methods.items() if len(names) > 1]:
        yield f"### Methods of {title.lower()}"
        for member, names in shared:
            yield from _member(objects[names[0]][0], member, "", known)
            # A class with an entry of its own for the method does not lack it.
            yield among(names + own_entries[member])


def _title(value: Any) -> str:
    if not inspect.isclass(value):
        return "Functions" if callable(value) else "Other objects"
    if issubclass(value, Emission):
        return "Families"
    if issubclass(value, Transitions):
        return "Transition models"
    return "Estimators" if issubclass(value, BaseEstimator) else "Other objects"


def build() -> str:
    objects = exports()
    blocks = [HEAD]
    for title in INTRODUCTIONS:
        own = {name: found for name, found in objects.items() if _title(found[0]) == title}
        blocks += _section(title, own)
    blocks += ["## Shared parameters", "\n".join(_item(*_shared(name)) for name in GLOSSARY)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(build(), "utf-8")

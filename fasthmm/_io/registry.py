"""The only classes that a file can ask for: fasthmm's own, and those that the caller lists."""

from collections.abc import Iterable
from typing import Any

from fasthmm import emissions, transitions

# The names are part of the format. A class may move, but it keeps its name.
BUILT_IN = {
    "CategoricalHMM",
    "GMMHMM",
    "GaussianHMM",
    "HMM",
    "MultinomialHMM",
    "PoissonHMM",
    "VariationalCategoricalHMM",
    "VariationalGaussianHMM",
    "ConvergenceMonitor",
    *(set(emissions.__all__) - {"Emission", "CustomEmission"}),
    *(set(transitions.__all__) - {"Transitions"}),
}


class UnknownNameError(ValueError):
    """A sound file names something that is not at hand. The message follows the file's name."""


def newer(what: str) -> UnknownNameError:
    return UnknownNameError(f"is from a newer fasthmm: this release lacks {what}")


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("fasthmm.")


def is_built_in(kind: type) -> bool:
    return kind.__name__ in BUILT_IN and is_ours(kind)


class Registry:
    """The classes that were listed, or met on the way through a model that is being saved."""

    def __init__(self, classes: Iterable[type]) -> None:
        self.classes: dict[tuple[str, bool], type] = {}
        for kind in classes:
            if not isinstance(kind, type):
                raise ValueError(f"classes must be a list of classes, but has {kind!r}")
            self.describe(kind)

    def describe(self, kind: type) -> dict[str, Any]:
        """How a file names `kind`, which `find` knows from now on."""
        name, built_in = kind.__name__, is_built_in(kind)
        if self.classes.setdefault((name, built_in), kind) is not kind:
            raise ValueError(f"two classes are called {name}, so a file cannot tell them apart")
        return {"class": name, "builtin": built_in}

    def find(self, name: str, built_in: bool) -> type:
        if (name, built_in) in self.classes:
            return self.classes[name, built_in]
        if built_in:
            raise newer(f"the class {name!r:.100}")
        raise UnknownNameError(
            f"needs the class {name!r:.100}, which is not one of fasthmm's: "
            "list it in load(path, classes=[...])"
        )

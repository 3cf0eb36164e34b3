"""The only classes that a file can ask for: fasthmm's own, and those that the caller lists."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

# The names are part of the format. A class may move, but its entry stays.
BUILT_IN = {
    "CategoricalHMM": "fasthmm",
    "GMMHMM": "fasthmm",
    "GaussianHMM": "fasthmm",
    "HMM": "fasthmm",
    "MultinomialHMM": "fasthmm",
    "PoissonHMM": "fasthmm",
    "VariationalCategoricalHMM": "fasthmm",
    "VariationalGaussianHMM": "fasthmm",
    "ConvergenceMonitor": "fasthmm.base",
    "Autoregressive": "fasthmm.emissions",
    "Bernoulli": "fasthmm.emissions",
    "Categorical": "fasthmm.emissions",
    "Gamma": "fasthmm.emissions",
    "Gaussian": "fasthmm.emissions",
    "GaussianMixture": "fasthmm.emissions",
    "Independent": "fasthmm.emissions",
    "LogNormal": "fasthmm.emissions",
    "Multinomial": "fasthmm.emissions",
    "NegativeBinomial": "fasthmm.emissions",
    "Poisson": "fasthmm.emissions",
    "StudentT": "fasthmm.emissions",
    "VonMises": "fasthmm.emissions",
}


class UnknownNameError(ValueError):
    """A sound file names something that is not at hand. The message follows the file's name."""


def newer(what: str) -> UnknownNameError:
    return UnknownNameError(f"is from a newer fasthmm: this release lacks {what}")


def _built_in(name: str) -> type:
    return getattr(import_module(BUILT_IN[name]), name)


def is_built_in(kind: type) -> bool:
    return kind.__name__ in BUILT_IN and _built_in(kind.__name__) is kind


class Registry:
    def __init__(self, classes: Iterable[type]) -> None:
        self.own: dict[str, type] = {}
        if not isinstance(classes, Iterable):
            raise ValueError(f"classes must be a list of classes, but is {classes!r}")
        for kind in classes:
            if not isinstance(kind, type):
                raise ValueError(f"classes must be a list of classes, but has {kind!r}")
            self.describe(kind)

    def describe(self, kind: type) -> dict[str, Any]:
        """How a file names `kind`, which `find` knows from now on."""
        name, built_in = kind.__name__, is_built_in(kind)
        if not built_in and self.own.setdefault(name, kind) is not kind:
            raise ValueError(f"two classes are called {name}, so a file cannot tell them apart")
        return {"class": name, "builtin": built_in}

    def find(self, name: str, built_in: bool) -> type:
        if built_in and name not in BUILT_IN:
            raise newer(f"the class {name!r:.100}")
        if not built_in and name not in self.own:
            raise UnknownNameError(
                f"needs the class {name!r:.100}, which is not one of fasthmm's: "
                "list it in load(path, classes=[...])"
            )
        return _built_in(name) if built_in else self.own[name]

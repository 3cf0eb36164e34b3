"""Fast, exact hidden Markov models."""

from importlib import import_module
from typing import Any

import numba

if numba.config.DISABLE_JIT:
    raise ImportError(
        "fasthmm cannot run with NUMBA_DISABLE_JIT set: its kernels use vector instructions that "
        "exist only in compiled code. Unset the variable, or set it to 0"
    )

from fasthmm._inference.arrays import backward, forward, forward_backward, viterbi

# Loaded on first use, so that the array functions need no scikit-learn.
_HOMES = {
    "CategoricalHMM": "_estimators.categorical",
    "GMMHMM": "_estimators.mixture",
    "GaussianHMM": "_estimators.gaussian",
    "HMM": "_estimators.general",
    "MultinomialHMM": "_estimators.multinomial",
    "PoissonHMM": "_estimators.poisson",
    "VariationalCategoricalHMM": "vhmm",
    "VariationalGaussianHMM": "vhmm",
    "from_hmmlearn": "_hmmlearn.conversion",
    "left_to_right": "_estimators.left_to_right",
    "load": "_io",
    "match_states": "_inference.paths",
    "segments": "_inference.paths",
    "select_n_components": "_estimators.selection",
}
_MODULES = ("base", "emissions", "hmm", "plot", "utils", "vhmm")

__all__ = ["backward", "forward", "forward_backward", "viterbi"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"fasthmm.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fasthmm' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"fasthmm.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]

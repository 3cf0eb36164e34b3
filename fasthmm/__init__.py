"""Fast, exact hidden Markov models."""

from importlib import import_module
from typing import TYPE_CHECKING

import numba

if numba.config.DISABLE_JIT:
    raise ImportError(
        "fasthmm cannot run with NUMBA_DISABLE_JIT set: its kernels use vector instructions that "
        "exist only in compiled code. Unset the variable, or set it to 0"
    )

from fasthmm._inference.arrays import (
    BackwardResult,
    ForwardBackwardResult,
    ForwardResult,
    ViterbiResult,
    backward,
    forward,
    forward_backward,
    viterbi,
)

__version__ = "0.2.0"

__all__ = [
    "GMMHMM",
    "HMM",
    "BackwardResult",
    "CategoricalHMM",
    "Estimate",
    "Forecast",
    "ForwardBackwardResult",
    "ForwardResult",
    "GaussianHMM",
    "HMMClassifier",
    "MultinomialHMM",
    "PoissonHMM",
    "Segments",
    "Selection",
    "SpareStateWarning",
    "Stream",
    "Uncertainty",
    "UncertaintyWarning",
    "VariationalCategoricalHMM",
    "VariationalGaussianHMM",
    "ViterbiResult",
    "backward",
    "fit_many",
    "forward",
    "forward_backward",
    "from_hmmlearn",
    "left_to_right",
    "load",
    "match_states",
    "reorder_states",
    "replace_hmmlearn",
    "segments",
    "select_n_components",
    "viterbi",
]

# The rest is loaded on first use, so that the array functions need no scikit-learn.
_HOMES = {
    "CategoricalHMM": "hmm",
    "Estimate": "_inference.uncertainty.result",
    "Forecast": "_inference.forecast",
    "GMMHMM": "hmm",
    "GaussianHMM": "hmm",
    "HMM": "hmm",
    "HMMClassifier": "_tools.classifier",
    "MultinomialHMM": "hmm",
    "PoissonHMM": "hmm",
    "Segments": "_inference.paths",
    "Selection": "_tools.selection",
    "SpareStateWarning": "base",
    "Stream": "_inference.stream",
    "Uncertainty": "_inference.uncertainty.result",
    "UncertaintyWarning": "base",
    "VariationalCategoricalHMM": "vhmm",
    "VariationalGaussianHMM": "vhmm",
    "fit_many": "_tools.many",
    "from_hmmlearn": "_tools.conversion",
    "left_to_right": "_tools.left_to_right",
    "load": "_tools.loading",
    "match_states": "_inference.paths",
    "replace_hmmlearn": "_tools.conversion",
    "reorder_states": "_tools.reordering",
    "segments": "_inference.paths",
    "select_n_components": "_tools.selection",
}
_MODULES = ("base", "emissions", "hmm", "plot", "stats", "transitions", "utils", "vhmm")

if TYPE_CHECKING:  # The same names, for editors.
    from fasthmm import base as base
    from fasthmm import emissions as emissions
    from fasthmm import hmm as hmm
    from fasthmm import plot as plot
    from fasthmm import stats as stats
    from fasthmm import transitions as transitions
    from fasthmm import utils as utils
    from fasthmm import vhmm as vhmm
    from fasthmm._inference.forecast import Forecast
    from fasthmm._inference.paths import Segments, match_states, segments
    from fasthmm._inference.stream import Stream
    from fasthmm._inference.uncertainty.result import Estimate, Uncertainty
    from fasthmm._tools.classifier import HMMClassifier
    from fasthmm._tools.conversion import from_hmmlearn, replace_hmmlearn
    from fasthmm._tools.left_to_right import left_to_right
    from fasthmm._tools.loading import load
    from fasthmm._tools.many import fit_many
    from fasthmm._tools.reordering import reorder_states
    from fasthmm._tools.selection import Selection, select_n_components
    from fasthmm.base import SpareStateWarning, UncertaintyWarning
    from fasthmm.hmm import GMMHMM, HMM, CategoricalHMM, GaussianHMM, MultinomialHMM, PoissonHMM
    from fasthmm.vhmm import VariationalCategoricalHMM, VariationalGaussianHMM
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"fasthmm.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'fasthmm' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"fasthmm.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]

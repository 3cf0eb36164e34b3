"""The maximum-likelihood estimators, at hmmlearn's import path."""

from fasthmm.emissions.normal.shapes import COMPACT_SHAPES
from fasthmm.estimators.categorical import CategoricalHMM
from fasthmm.estimators.gaussian import GaussianHMM
from fasthmm.estimators.mixture import GMMHMM
from fasthmm.estimators.multinomial import MultinomialHMM
from fasthmm.estimators.poisson import PoissonHMM

COVARIANCE_TYPES = frozenset(COMPACT_SHAPES)

__all__ = [
    "COVARIANCE_TYPES",
    "GMMHMM",
    "CategoricalHMM",
    "GaussianHMM",
    "MultinomialHMM",
    "PoissonHMM",
]

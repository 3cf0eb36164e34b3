"""The maximum-likelihood estimators, at hmmlearn's import path."""

from fasthmm._estimators.categorical import CategoricalHMM
from fasthmm._estimators.gaussian import GaussianHMM
from fasthmm._estimators.mixture import GMMHMM
from fasthmm._estimators.multinomial import MultinomialHMM
from fasthmm._estimators.poisson import PoissonHMM
from fasthmm.emissions._normal.shapes import COMPACT_SHAPES

COVARIANCE_TYPES = frozenset(COMPACT_SHAPES)

__all__ = [
    "COVARIANCE_TYPES",
    "GMMHMM",
    "CategoricalHMM",
    "GaussianHMM",
    "MultinomialHMM",
    "PoissonHMM",
]

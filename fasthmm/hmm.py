"""The maximum-likelihood estimators, at hmmlearn's import path."""

from fasthmm.estimators.categorical import CategoricalHMM
from fasthmm.estimators.gaussian import GaussianHMM
from fasthmm.estimators.mixture import GMMHMM
from fasthmm.estimators.multinomial import MultinomialHMM
from fasthmm.estimators.poisson import PoissonHMM

__all__ = ["GMMHMM", "CategoricalHMM", "GaussianHMM", "MultinomialHMM", "PoissonHMM"]

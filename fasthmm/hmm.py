"""The maximum-likelihood estimators, at hmmlearn's import path."""

from fasthmm.estimators.categorical import CategoricalHMM
from fasthmm.estimators.gaussian import GaussianHMM

__all__ = ["CategoricalHMM", "GaussianHMM"]

"""Emission families: what each state emits."""

from fasthmm.emissions.base import Emission
from fasthmm.emissions.categorical import Categorical
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.emissions.independent import Independent
from fasthmm.emissions.mixture import GaussianMixture

__all__ = ["Categorical", "Emission", "Gaussian", "GaussianMixture", "Independent"]

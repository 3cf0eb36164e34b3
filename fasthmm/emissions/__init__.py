"""Emission families: what each state emits."""

from fasthmm.emissions.autoregressive import Autoregressive
from fasthmm.emissions.base import Emission
from fasthmm.emissions.categorical import Categorical
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.emissions.independent import Independent
from fasthmm.emissions.lognormal import LogNormal
from fasthmm.emissions.mixture import GaussianMixture
from fasthmm.emissions.multinomial import Multinomial
from fasthmm.emissions.poisson import Poisson
from fasthmm.emissions.student import StudentT

__all__ = [
    "Autoregressive",
    "Categorical",
    "Emission",
    "Gaussian",
    "GaussianMixture",
    "Independent",
    "LogNormal",
    "Multinomial",
    "Poisson",
    "StudentT",
]

"""Emission families: what each state emits."""

from fasthmm._model.emission import Emission
from fasthmm.emissions.autoregressive import Autoregressive
from fasthmm.emissions.bernoulli import Bernoulli
from fasthmm.emissions.categorical import Categorical
from fasthmm.emissions.custom import CustomEmission
from fasthmm.emissions.gamma import Gamma
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.emissions.independent import Independent
from fasthmm.emissions.lognormal import LogNormal
from fasthmm.emissions.mixture import GaussianMixture
from fasthmm.emissions.multinomial import Multinomial
from fasthmm.emissions.negative_binomial import NegativeBinomial
from fasthmm.emissions.poisson import Poisson
from fasthmm.emissions.regression import Regression
from fasthmm.emissions.student import StudentT
from fasthmm.emissions.von_mises import VonMises
from fasthmm.emissions.weibull import Weibull

__all__ = [
    "Autoregressive",
    "Bernoulli",
    "Categorical",
    "CustomEmission",
    "Emission",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "Independent",
    "LogNormal",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "Regression",
    "StudentT",
    "VonMises",
    "Weibull",
]

Emission.__module__ = __name__

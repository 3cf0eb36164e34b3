"""Fitting tasks with a known target: real data, and data from random models."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fasthmm
from fasthmm import emissions

DATA = Path(__file__).parents[2] / "shared" / "data"


class Task(NamedTuple):
    X: Any  # An array, or a list of sequences.
    target: float  # The best log-likelihood known, or that of the true model.
    ours: Callable[[int], Any]  # An unfitted model, from a seed.
    theirs: Callable[[int], Any] | None


def _pair(name: str, n_states: int, **settings: Any) -> tuple[Callable[[int], Any], ...]:
    from hmmlearn import hmm

    return tuple(
        lambda seed, home=home: getattr(home, name)(n_states, random_state=seed, **settings)
        for home in (fasthmm, hmm)
    )


# The file, its column, the estimator, the states and the best log-likelihood.
REAL = {
    "earthquakes, 2 states": ("earthquakes.csv", "count", "PoissonHMM", 2, -341.87870),
    "earthquakes, 3 states": ("earthquakes.csv", "count", "PoissonHMM", 3, -328.52748),
    "geyser": ("geyser.csv", "waiting", "GaussianHMM", 3, -1050.32625),
    "monthly returns": ("sp500_monthly.csv", "logret", "GaussianHMM", 2, 1334.635),
    "daily returns": ("sp500_daily_1990s.csv", "return_pct", "GaussianHMM", 2, -3492.9875),
    "response times": ("speed.csv", "rt", "GaussianHMM", 2, -88.73058),
    "genome": ("lambda_phage.txt", None, "CategoricalHMM", 2, -66678.0713),
    "English letters": ("brown_letters.txt", None, "CategoricalHMM", 2, -137305.28),
    "copy ratios": ("copy_ratios.csv", "log2", "GaussianHMM", 2, 170.85),
    "absolute returns": (None, None, "HMM", 2, -745.7977),
}


def real(name: str) -> Task:
    file, column, estimator, n_states, target = REAL[name]
    if file is None:  # The example of Stata's manual, which statsmodels ships.
        from statsmodels.tsa.regime_switching.tests.test_markov_regression import areturns

        def ours(seed: int) -> fasthmm.HMM:
            family = emissions.Autoregressive()
            return fasthmm.HMM(n_states, family, stationary=True, random_state=seed)

        return Task(np.array(areturns)[:, None], target, ours, None)
    if column is None:
        X = np.unique(list((DATA / file).read_text().strip("\n")), return_inverse=True)[1]
    else:
        table = np.genfromtxt(DATA / file, None, delimiter=",", names=True, encoding="utf-8")
        X = table[column]
        if "chromosome" in table.dtype.names:
            cuts = np.flatnonzero(table["chromosome"][1:] != table["chromosome"][:-1]) + 1
            return Task(np.split(X[:, None].copy(), cuts), target, *_pair(estimator, n_states))
    return Task(np.ascontiguousarray(X[:, None]), target, *_pair(estimator, n_states))


def chromatin() -> Task:
    """Two million rows of 12 marks, from 15 states: three long and alike, and several rare."""
    rng, K, D = np.random.default_rng(1), 15, 12
    is_marked = rng.random((K, D)) < 0.3
    probs = np.where(is_marked, rng.uniform(0.5, 0.95, (K, D)), rng.uniform(0.005, 0.06, (K, D)))
    probs[:3] = [[0.002], [0.004], [0.004]]
    probs[1, 0], probs[2, 1] = 0.15, 0.12
    stay = np.r_[0.995, 0.98, 0.98, rng.uniform(0.6, 0.93, 12)]
    leave = np.r_[10, 4, 3, np.geomspace(3, 0.15, 12)] * (1 - np.eye(K))
    truth = fasthmm.HMM(K, emissions.Bernoulli(probs))
    truth.startprob_ = np.full(K, 1 / K)
    truth.transmat_ = np.diag(stay) + leave * ((1 - stay) / leave.sum(axis=1))[:, None]
    X = truth.sample(2_000_000, random_state=0)[0].astype(np.uint8)
    return Task(
        X, truth.score(X), lambda s: fasthmm.HMM(K, emissions.Bernoulli(), random_state=s), None
    )


def _covariances(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    factors = rng.normal(size=(*shape, shape[-1] + 2))
    return factors @ factors.swapaxes(-1, -2) / shape[-1] + 0.1 * np.eye(shape[-1])


# For k states and a generator: the true family.
FAMILIES: dict[str, Callable[[int, np.random.Generator], Any]] = {
    "gaussian": lambda k, r: emissions.Gaussian(
        r.normal(0, 2, (k, 3)), r.uniform(0.5, 1.5, (k, 3))
    ),
    "gaussian-1d": lambda k, r: emissions.Gaussian(
        r.uniform(0, 3 * k, (k, 1)), r.uniform(0.5, 1.5, (k, 1))
    ),
    "gaussian-full": lambda k, r: emissions.Gaussian(
        r.normal(0, 1.5, (k, 3)), _covariances((k, 3), r), "full"
    ),
    "variance-only": lambda k, r: emissions.Gaussian(
        np.zeros((k, 2)), np.exp(r.uniform(-1, 1, (k, 2)) * k**0.5 * 1.5)
    ),
    # Pairs of states emit alike, and differ only in where they go next.
    "dynamics-only": lambda k, r: emissions.Gaussian(
        4.0 * (np.arange(k)[:, None] // 2), np.ones((k, 1))
    ),
    "categorical": lambda k, r: emissions.Categorical(r.dirichlet(np.full(6 + 2 * k, 0.4), k)),
    "poisson": lambda k, r: emissions.Poisson(r.uniform(1, 25, (k, 2))),
    "mixture": lambda k, r: emissions.GaussianMixture(
        r.dirichlet([5, 5], k), r.normal(0, 3, (k, 2, 2)), r.uniform(0.5, 1.5, (k, 2, 2)), n_mix=2
    ),
    "multinomial": lambda k, r: emissions.Multinomial(r.dirichlet(np.ones(5), k), n_trials=10),
    "bernoulli": lambda k, r: emissions.Bernoulli(r.beta(0.7, 0.7, (k, 8))),
    "negative-binomial": lambda k, r: emissions.NegativeBinomial(
        np.exp(r.uniform(0, 5, (k, 2))), r.uniform(0.05, 0.5, (k, 2))
    ),
    "gamma": lambda k, r: emissions.Gamma(
        means := np.exp(r.uniform(0, 4, (k, 2))), means * r.uniform(0.2, 0.8, (k, 2))
    ),
    "von-mises": lambda k, r: emissions.VonMises(r.uniform(-3, 3, (k, 2)), r.uniform(1, 8, (k, 2))),
    "log-normal": lambda k, r: emissions.LogNormal(
        r.normal(0, 2, (k, 2)), r.uniform(0.2, 1, (k, 2))
    ),
    "student": lambda k, r: emissions.StudentT(
        r.normal(0, 3, (k, 2)), r.uniform(0.5, 1.5, (k, 2)), r.uniform(2.5, 10, k)
    ),
    # Every state has mean zero.
    "autoregressive": lambda k, r: emissions.Autoregressive(
        1, np.zeros((k, 2)), r.uniform(-0.6, 0.6, (k, 1, 2, 2)), _covariances((k, 2), r)
    ),
    "independent": lambda k, r: emissions.Independent(
        {
            0: emissions.Gaussian(r.normal(0, 2, (k, 1)), r.uniform(0.5, 1.5, (k, 1))),
            1: emissions.Poisson(r.uniform(1, 20, (k, 1))),
            2: emissions.Categorical(r.dirichlet(np.ones(4), k)),
        }
    ),
}


def simulated(family: str, n_states: int, chain: str, seed: int, n_rows: int = 0) -> Task:
    """`chain` is "sticky" or "fast". Every seed gives another model."""
    rng = np.random.default_rng([seed, n_states, *(family + chain).encode()])
    truth = fasthmm.HMM(n_states, FAMILIES[family](n_states, rng))
    targets = 0.9 * rng.dirichlet(np.full(n_states, 0.5), n_states) + 0.1 / n_states
    stay = {"sticky": 0.92, "fast": 0.0}[chain]
    truth.startprob_ = np.full(n_states, 1 / n_states)
    truth.transmat_ = stay * np.eye(n_states) + (1 - stay) * targets
    X = truth.sample(n_rows or 1000 + 400 * n_states, random_state=rng)[0]
    blank = truth.emission.with_values(dict.fromkeys(truth.emission.values()))
    return Task(X, truth.score(X), lambda s: fasthmm.HMM(n_states, blank, random_state=s), None)

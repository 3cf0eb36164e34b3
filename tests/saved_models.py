"""A small fitted model of each estimator and family, on simulated data.

`python -m tests.saved_models` adds the missing ones to tests/saved/. Never replace a file there:
each stands for the files that users already have.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse

import fasthmm
from fasthmm import HMM, emissions, transitions
from tests.families import Exponential

FOLDER = Path(__file__).parent / "saved"
EXPECTED = FOLDER / "expected.json"
CLASSES = [Exponential]
_QUICK = {"random_state": 0, "n_init": 1, "n_iter": 5}


def _general(family, **settings):
    return lambda: HMM(2, family, **_QUICK, **settings)


def _estimator(name, **settings):
    return lambda: getattr(fasthmm, name)(2, **_QUICK, **settings)


def _sparse():
    model = fasthmm.GaussianHMM(2, init_params="smc", **_QUICK)
    model.transmat_ = sparse.csr_array([[0.9, 0.1], [0.2, 0.8]])
    return model


_PARTS = {
    "size": emissions.Gamma(),
    ("x", "y"): emissions.Gaussian(),
    "word": emissions.Categorical(),
}


def _continuous():
    chain = transitions.ContinuousTime("time", [[0, 1], [1, 0]], on=["site"])
    return fasthmm.HMM(2, emissions.Gaussian(), transitions=chain, **_QUICK)


def _stays(durations):
    return _general(emissions.Gaussian(), transitions=transitions.SemiMarkov(durations, 30))


# Each model's maker, and the columns of the data that it takes.
MODELS = {
    "CategoricalHMM": (_estimator("CategoricalHMM", min_count=3, emissionprob_prior=2), "word"),
    "GaussianHMM": (_estimator("GaussianHMM", covariance_type="tied", stationary=True), "x y"),
    "GMMHMM": (_estimator("GMMHMM", n_mix=2), "x y"),
    "MultinomialHMM": (_estimator("MultinomialHMM"), "heads tails"),
    "PoissonHMM": (_estimator("PoissonHMM"), "count"),
    "VariationalCategoricalHMM": (_estimator("VariationalCategoricalHMM"), "heads"),
    "VariationalGaussianHMM": (_estimator("VariationalGaussianHMM"), "x y"),
    "Autoregressive": (_general(emissions.Autoregressive(2)), "x y"),
    "Bernoulli": (_general(emissions.Bernoulli()), "bit"),
    "Categorical": (_general(emissions.Categorical(unknown_symbols="missing")), "word"),
    "Gamma": (_general(emissions.Gamma()), "size"),
    "Gaussian": (_general(emissions.Gaussian(covariance_type="full")), "x y"),
    "GaussianMixture": (_general(emissions.GaussianMixture(n_mix=2)), "x y"),
    "Independent": (_general(emissions.Independent(_PARTS)), "word x size y"),
    "LogNormal": (_general(emissions.LogNormal()), "size"),
    "Multinomial": (_general(emissions.Multinomial()), "heads tails"),
    "NegativeBinomial": (_general(emissions.NegativeBinomial()), "count"),
    "Poisson": (_general(emissions.Poisson()), "count"),
    "Regression": (_general(emissions.Regression(emissions.Gamma(), ["y"])), "size"),
    "StudentT": (_general(emissions.StudentT()), "x y"),
    "VonMises": (_general(emissions.VonMises()), "angle"),
    "Weibull": (_general(emissions.Weibull()), "size"),
    "covariates": (_general(emissions.Gaussian()), "x"),
    "ContinuousTime": (_continuous, "x"),
    "SemiMarkov": (_stays(emissions.NegativeBinomial()), "x"),
    "duration-table": (_stays(emissions.Categorical(emissionprob_prior=1.1)), "x"),
    "hamilton": (_general(emissions.Autoregressive(form="mean")), "x"),
    "custom": (_general(Exponential()), "size"),
    "left-to-right": (lambda: fasthmm.left_to_right(fasthmm.GaussianHMM(3, **_QUICK)), "x"),
    "extra-zeros": (_general(emissions.NegativeBinomial(zero_mass=True)), "heads"),
    "sparse": (_sparse, "x"),
}


def _simulate():
    rng, state = np.random.default_rng(0), np.arange(120) // 15 % 2
    heads = rng.binomial(6, 0.2 + 0.6 * state)
    columns = {
        "x": rng.normal(4 * state),
        "y": rng.normal(-3 * state),
        "size": rng.gamma(4, 1 + 5 * state),
        "angle": rng.vonmises(2 * state, 4),
        "count": rng.negative_binomial(3, 0.6 - 0.5 * state),
        "heads": heads,
        "tails": 6 - heads,
        "bit": heads // 4,
        "word": np.array(list("abcdefg"))[heads],
    }
    return pd.DataFrame(columns).round(3)


def data(name):
    """`X`, and the keyword arguments that go with it."""
    frame = pd.read_csv(FOLDER / "data.csv")
    if name == "ContinuousTime":
        visits = {"time": frame["size"].cumsum(), "site": np.where(frame.angle > 1, "n", "s")}
        return frame[["x"]], {"covariates": pd.DataFrame(visits)}
    more = {"covariates": frame[["y"]]} if name in ("covariates", "Regression") else {}
    return frame[MODELS[name][1].split()], more


def fitted(name):
    """A model that is also part of the way through `partial_fit`, where it can be."""
    X, more = data(name)
    model = MODELS[name][0]().fit(X, **more)
    return model if more else model.partial_fit(X[:60])


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    if not (FOLDER / "data.csv").exists():
        _simulate().to_csv(FOLDER / "data.csv", index=False)
    expected = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else {}
    for name in MODELS.keys() - expected.keys():
        model, (X, more) = fitted(name), data(name)
        model.save(FOLDER / f"{name}.hmm")
        expected[name] = {"score": model.score(X, **more), "aic": model.aic(X, **more)}
    EXPECTED.write_text(json.dumps(expected, indent=1, sort_keys=True) + "\n")

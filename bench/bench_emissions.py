from copy import deepcopy

import numpy as np
import pytest

from bench.timing import Call, best_times
from fasthmm import HMM, emissions

STEPS, COLUMNS = 100_000, 5


def _independent(u):
    parts = {(0, 1): FAMILIES["Gamma"](u[:, :, :2]), 2: FAMILIES["VonMises"](u[:, :, 2:3])}
    return emissions.Independent(parts | {(3, 4): FAMILIES["Poisson"](u[:, :, 3:])})


def _matrices(variances):
    return (0.5 + variances)[:, None] * np.eye(COLUMNS) + 0.1


# Each family from `u`, two tables of uniform numbers by state and column.
FAMILIES = {
    "Gaussian": lambda u: emissions.Gaussian(3 * u[0], 0.5 + u[1]),
    "Gaussian full": lambda u: emissions.Gaussian(3 * u[0], _matrices(u[1]), "full"),
    "Poisson": lambda u: emissions.Poisson(1 + 20 * u[0]),
    "Poisson near 10,000": lambda u: emissions.Poisson(1e4 + 300 * u[0]),
    "Poisson near 1e9": lambda u: emissions.Poisson(1e9 + 1e5 * u[0]),
    "Multinomial": lambda u: emissions.Multinomial(u[0] / u[0].sum(axis=1, keepdims=True), 20),
    "Bernoulli": lambda u: emissions.Bernoulli(u[0]),
    "NegativeBinomial": lambda u: emissions.NegativeBinomial(1 + 20 * u[0], u[1] / 2),
    "NegativeBinomial near 1e6": lambda u: emissions.NegativeBinomial(1e6 * u[0], u[1] / 2),
    "Gamma": lambda u: emissions.Gamma(1 + 5 * u[0], 0.5 + u[1]),
    "Gamma with zeros": lambda u: emissions.Gamma(1 + 5 * u[0], 0.5 + u[1], u[1] / 5),
    "VonMises": lambda u: emissions.VonMises(6 * u[0] - 3, 4 * u[1]),
    "LogNormal": lambda u: emissions.LogNormal(3 * u[0], 0.5 + u[1]),
    "StudentT": lambda u: emissions.StudentT(3 * u[0], 0.5 + u[1], 3 + 5 * u[0, :, 0]),
    "StudentT full": lambda u: emissions.StudentT(
        3 * u[0], _matrices(u[1]), 3 + 5 * u[0, :, 0], "full"
    ),
    "Autoregressive full": lambda u: emissions.Autoregressive(
        1, 3 * u[0], 0.4 * _matrices(u[0])[:, None], _matrices(u[1])
    ),
    "Independent": _independent,
}


def _calls(name, n_states):
    """A score and one EM step, on a sample of the model."""
    rng = np.random.default_rng(0)
    family = FAMILIES[name](rng.random((2, n_states, COLUMNS)))
    truth = HMM(n_states, family, init_params="", n_iter=1, tol=-np.inf)
    truth.startprob_ = np.full(n_states, 1 / n_states)
    truth.transmat_ = (np.eye(n_states) + rng.dirichlet(np.ones(n_states), n_states)) / 2
    X, _ = truth.sample(STEPS, random_state=0)
    model = deepcopy(truth).fit(X)
    assert model.score(X) > truth.score(X)

    def restore():
        model.startprob_, model.transmat_ = truth.startprob_, truth.transmat_
        model.emission_ = family

    return {"score": Call(lambda: truth.score(X)), "em": Call(lambda: model.fit(X), restore)}


@pytest.mark.parametrize("n_states", [4, 16])
@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.startswith("Gaussian")])
def test_emissions(record, name, n_states):
    """Each family against fasthmm's Gaussian of the same shape"""
    gaussian = _calls("Gaussian full" if name.endswith("full") else "Gaussian", n_states)
    for operation, call in _calls(name, n_states).items():
        ours, theirs = best_times({"fasthmm": call, "Gaussian": gaussian[operation]}).values()
        case = f"{operation} {name} K{n_states} D{COLUMNS} 1x{STEPS}"
        record({"case": case, "seconds": {"fasthmm": ours}, "Gaussians": round(ours / theirs, 1)})

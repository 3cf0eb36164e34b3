"""Small models, and plain references for what normal families compute."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

import fasthmm
from fasthmm import _engine as engine
from fasthmm import emissions

KINDS = ["spherical", "diag", "full", "tied"]
START, TRANSMAT = np.array([0.4, 0.6]), np.array([[0.9, 0.1], [0.2, 0.8]])
DATA = Path(__file__).parents[3] / "shared" / "data"
FAMILIES = [
    f"{name}-{kind}"
    for name in ("gaussian", "gaussian_prior", "mixture", "mixture_prior", "lognormal", "lagged")
    for kind in KINDS
] + ["student-diag", "student-full"]


def shared(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not part of the repository")
    return DATA / name


def matrices(rng, *shape):
    roots = rng.normal(size=(*shape, shape[-1] + 3))
    return roots @ roots.swapaxes(-1, -2) / roots.shape[-1] + 0.2 * np.eye(shape[-1])


def random_covars(rng, kind, leading, size):
    if kind in ("full", "tied"):
        return matrices(rng, *(leading if kind == "full" else leading[:-1]), size)
    return rng.uniform(0.5, 2, (*leading, size) if kind == "diag" else leading)


def as_matrices(covars, kind, leading, size):
    if kind in ("full", "tied"):
        covars = covars if kind == "full" else covars[..., None, :, :]
        return np.broadcast_to(covars, (*leading, size, size))
    return covars.reshape(*leading, -1, 1) * np.eye(size)


def drawn_case(name, size, share, seed=0):
    """One of `FAMILIES` with two states, and 300 rows from it with a `share` of gaps."""
    (name, kind), rng = name.split("-"), np.random.default_rng(seed)
    leading = (2, 2) if "mixture" in name else (2,)
    means, covars = rng.normal(size=(*leading, size)), random_covars(rng, kind, leading, size)
    settings = {"covariance_type": kind}
    if "prior" in name:
        settings |= {"means_prior": 0.5, "means_weight": 2.0, "covars_weight": 7.0}
        settings["covars_prior"] = matrices(rng, size) if kind in ("full", "tied") else 0.7
    if "mixture" in name:
        weights, prior = np.array([[0.3, 0.7], [0.6, 0.4]]), 3.0 if "prior" in name else 1.0
        family = emissions.GaussianMixture(weights, means, covars, weights_prior=prior, **settings)
    elif name == "student":
        family = emissions.StudentT(means, covars, np.array([3.0, 9.0]), kind)
    elif name == "lagged":
        coefficients = rng.normal(size=(2, 2, size, size)) / (4 * size)
        family = emissions.Autoregressive(2, means, coefficients, covars, kind)
    else:
        build = emissions.LogNormal if name == "lognormal" else emissions.Gaussian
        family = build(means, covars, **settings)
    return family, with_gaps(preset(family).sample(300, random_state=seed)[0], rng, share)


def preset(family, start=START, transmat=TRANSMAT, **settings):
    model = fasthmm.HMM(len(start), family, init_params="", **settings)
    model.startprob_, model.transmat_ = start, transmat
    return model


def stepped(model, X, n_steps, lengths=None, **known):
    model.set_params(n_iter=n_steps, tol=-np.inf)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return model.fit(X, lengths, **known)


def with_gaps(X, rng, share=0.15):
    return np.where(rng.random(X.shape) < share, np.nan, X)


def marginal(row, mean, matrix, dofs=None):
    """SciPy's log-density of the part of a row that was seen."""
    seen = ~np.isnan(row)
    if not seen.any():
        return 0.0
    arguments = row[seen], mean[seen], matrix[np.ix_(seen, seen)]
    if dofs is None:
        return stats.multivariate_normal.logpdf(*arguments)
    return stats.multivariate_t.logpdf(*arguments, dofs)


def log_densities(family, X, n_states=2):
    """The family's own, with each row as a sequence."""
    family, data = family.checked(n_states), family.read(X, np.ones(len(X), int), None)
    chain, likelihoods = engine.ConstantChain(np.eye(n_states)), family.likelihoods(data)
    problems = (
        engine.Problem(start, chain, likelihoods, data.bounds) for start in np.eye(n_states)
    )
    return np.column_stack([engine.score(problem) for problem in problems])


def assert_rising(model):
    history = np.array(model.monitor_.history)
    assert np.isfinite(history).all()
    assert np.diff(history).min() > -1e-9 * abs(history).max()


def assert_stationary_point(model, X, lengths=None):
    """No small change of one emission parameter raises the likelihood."""
    family, rng = model.emission_, np.random.default_rng(0)
    for name, _, domain, _ in family.parameters():
        value = family.values()[name]
        for _ in range(3):
            change = 1e-5 * rng.normal(size=value.shape)
            if domain == "covariance":
                change += change.swapaxes(-1, -2)
            if domain == "simplex":
                change -= change.mean(axis=-1, keepdims=True)
            scores = [
                preset(family.with_values({name: moved}), model.startprob_, model.transmat_).score(
                    X, lengths
                )
                for moved in (value + change, value - change)
            ]
            assert abs(scores[0] - scores[1]) / 2e-5 < 5e-3, name

"""A family's Q function has the gradient that it states, and the M-step maximises it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fasthmm import emissions
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import FreeStart
from tests.families import CASES, CHANCES, MATRICES, MEANS, RATES, START, TRANSMAT, UNIVARIATE, Case

# The cases whose Q function holds at any parameters.
WITH_Q = ["bernoulli", "poisson", "multinomial", "negative-binomial", "categorical"]
WITH_Q += ["gaussian-diag", "gaussian-full", "lognormal", "mixture", "autoregressive"]
WITH_Q += ["poisson-zeros", "negative-binomial-zeros"]
WITH_Q += ["gamma", "gamma-zeros", "von-mises", "weibull", "independent", *UNIVARIATE]

_STEPS = np.array([[0.0, 1.0], [1.0, 2.0], [2.0, 0.0]])
_SHARES = np.hstack([_STEPS / 4, 1 - _STEPS.sum(axis=1, keepdims=True) / 4])
# Families, and the relative step over which their log-densities are smooth.
EXTREMES = {
    "large negative binomial": (emissions.NegativeBinomial(1e4 * RATES, 0.1 + _STEPS / 10), 1e-5),
    "tight gamma": (emissions.Gamma(1e3 + 2 * _STEPS, np.ones((3, 2)), 0.1 + _STEPS / 9), 1e-7),
    "tight von mises": (emissions.VonMises(1 + 2e-3 * _STEPS, np.full((3, 2), 1e6)), 1e-7),
}
WITH_PRIORS = {
    "poisson with a prior": emissions.Poisson(RATES, 3 * RATES, 2.0),
    "zeros with a prior": emissions.Poisson(RATES, 3 * RATES, 2.0, np.full((3, 2), 0.3)),
    "categorical with a prior": emissions.Categorical(CHANCES, 4, 1 + 20 * CHANCES[::-1]),
}
with_and_without_gaps = pytest.mark.parametrize("gaps", [False, True], ids=["complete", "gaps"])


def task(family, gaps, n_rows=300):
    data = family.read(Case(family, None).draw(n_rows, gaps=gaps)[0], [100, n_rows - 100], None)
    model = Model(3, FreeStart(START), Constant(TRANSMAT), family).checked().prepare(data, None)
    return model, Observations(data, n_lags=family.n_lags)


def directions(family, rng):
    """Random changes of each parameter, in proportion to its entries and within its domain."""
    for name, _, domain, _ in family.parameters():
        value = family.values()[name]
        for _ in range(2):
            change = rng.normal(size=value.shape) * np.where(value == 0, domain == "real", value)
            if domain == "simplex":
                change -= value * change.sum(axis=-1, keepdims=True)
            if domain == "covariance":
                change += change.swapaxes(-1, -2)
            yield name, change


def moved(family, name, change):
    return family.with_values({name: family.values()[name] + change})


def assert_is_gradient(gradient, function, family, step=1e-5):
    assert {name: np.shape(each) for name, each in gradient.items()} == {
        name: np.shape(each) for name, each in family.values().items()
    }
    for name, change in directions(family, np.random.default_rng(0)):
        up, down = (function(moved(family, name, each * change)) for each in (step, -step))
        terms = gradient[name] * change
        tolerance = 1e-6 * abs(terms).sum() + 1e-14 * abs(up) / step
        assert_allclose(terms.sum(), (up - down) / (2 * step), 0, tolerance, err_msg=name)


def assert_fishers_identity(model, source, step=1e-5):
    def score(family):
        return source.expect(model._replace(emission=family)).log_likelihood

    sums = source.expect(model._replace(emission=model.emission.for_gradient()))
    assert_is_gradient(model.emission.q_function(sums.emission)[1], score, model.emission, step)


@with_and_without_gaps
@pytest.mark.parametrize("name", [*WITH_Q, "custom", *EXTREMES])
def test_the_gradient_is_that_of_the_log_likelihood(name, gaps):
    family, step = EXTREMES.get(name) or (CASES[name].family, 1e-5)
    assert_fishers_identity(*task(family, gaps), step)


@with_and_without_gaps
@pytest.mark.parametrize("name", [*WITH_Q, *WITH_PRIORS])
def test_the_gradient_under_statistics_from_other_parameters(name, gaps):
    model, source = task(WITH_PRIORS.get(name) or CASES[name].family, gaps)
    sums, family = source.expect(model).emission, model.emission
    for parameter, change in directions(model.emission, np.random.default_rng(1)):
        family = moved(family, parameter, 0.01 * change)
    assert_is_gradient(family.q_function(sums)[1], lambda each: each.q_function(sums)[0], family)


@with_and_without_gaps
@pytest.mark.parametrize("name", [*WITH_Q, *WITH_PRIORS])
def test_the_m_step_maximises_it(name, gaps):
    model, source = task(WITH_PRIORS.get(name) or CASES[name].family, gaps)
    sums, names = source.expect(model).emission, set(model.emission.values())
    for free in [names, *({each} for each in sorted(names))]:
        best = model.emission.m_step(sums, free)
        value, gradient = best.q_function(sums)
        assert value > model.emission.q_function(sums)[0]
        for parameter, change in directions(best, np.random.default_rng(2)):
            if parameter in free:
                assert abs((gradient[parameter] * change).sum()) < 1e-6, parameter
                assert moved(best, parameter, 1e-3 * change).q_function(sums)[0] < value


def test_the_slope_of_a_dispersion_of_zero():
    family = emissions.NegativeBinomial(RATES, np.zeros((3, 2)))
    model, source = task(family, gaps=False)
    sums = source.expect(model)
    spread = source.expect(model.with_values({"dispersions": np.full((3, 2), 1e-8)}))
    slope = model.emission.q_function(sums.emission)[1]["dispersions"].sum()
    assert_allclose(slope, (spread.log_likelihood - sums.log_likelihood) / 1e-8, 1e-4)


@pytest.mark.parametrize(
    "family",
    [
        emissions.Bernoulli(_STEPS / 2),
        emissions.Poisson(_STEPS),
        emissions.NegativeBinomial(_STEPS, _STEPS[::-1]),
        emissions.Poisson(_STEPS, zero_mass=_STEPS[::-1] / 2),
        emissions.NegativeBinomial(_STEPS, _STEPS[::-1], _STEPS[:, ::-1] / 2),
        emissions.Gamma(RATES, RATES, _STEPS / 2),
        emissions.VonMises(MEANS, _STEPS),
        emissions.Multinomial(_SHARES, 5),
        emissions.Categorical(_SHARES, 3, 2.0),
    ],
    ids=lambda family: type(family).__name__,
)
def test_it_is_finite_on_the_boundary(family):
    model, source = task(family, gaps=True)
    value, gradient = model.emission.q_function(source.expect(model).emission)
    assert np.isfinite(value) and all(np.isfinite(each).all() for each in gradient.values())


@dataclass(eq=False)
class Heavy(emissions.CustomEmission):
    """A Cauchy density, and no more of a family than a gradient needs."""

    centres: Any = None
    matrices: Any = None

    domains: ClassVar = {"centres": "real", "matrices": "covariance"}

    def log_density(self, X):
        offsets = X[:, None] - self.centres
        squares = np.einsum("nki,kij,nkj->nk", offsets, np.linalg.inv(self.matrices), offsets)
        return -1.5 * np.log1p(squares) - np.linalg.slogdet(self.matrices)[1] / 2


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1e5, 1), (0, 1e-9), (0, 1e9)])
def test_a_custom_gradient_does_not_depend_on_units(origin, unit):
    X = CASES["gaussian-full"].draw(200)[0]

    def gradient(origin, unit):
        family = emissions.Independent({(0, 1): Heavy(origin + unit * MEANS, unit**2 * MATRICES)})
        model = Model(3, FreeStart(START), Constant(TRANSMAT), family.for_gradient()).checked()
        source = Observations(family.read(origin + unit * X, None, None))
        if (origin, unit) == (0, 1):
            assert_fishers_identity(model, source)
        centres, matrices = model.emission.q_function(source.expect(model).emission)[1].values()
        return np.append(centres * unit, matrices * unit**2)

    assert_allclose(gradient(origin, unit), gradient(0, 1), atol=1e-5)

"""Gamma and VonMises, and the special functions beneath them."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from scipy.special import i0e, i1e

from fasthmm import HMM, emissions, load
from fasthmm._engine import log_densities
from fasthmm._simd.jit import kernel
from fasthmm._simd.special import cosine_and_sine, deviance, digamma_gap, log_peak
from fasthmm.emissions import Gamma, VonMises
from tests.families import CASES
from tests.test_count_families import alone, densities

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@kernel
def evaluate(x, out):
    for i in range(len(x)):
        out[0, i], out[1, i] = cosine_and_sine(x[i] - 7)
        out[2, i], out[3, i] = log_peak(x[i]), digamma_gap(x[i])
        out[4, i] = deviance(x[i], 5.0 - x[i], math.log(5.0 / x[i]))


def test_special_functions():
    x = np.concatenate([np.linspace(0.01, 30, 3000), [1e-200, 1e-9]])
    evaluate(x, out := np.empty((5, len(x))))
    assert_allclose(out[:2], [np.cos(x - 7), np.sin(x - 7)], 0, 3e-16)
    assert_allclose(out[2], x * np.log(x) - x - special.gammaln(x + 1), 0, 1e-13)
    assert_allclose(out[3], np.log(x) - special.digamma(x), 1e-13)
    assert_allclose(out[4], special.kl_div(x, 5), 1e-14, 1e-14)


@pytest.mark.parametrize("shape", [1e-3, 0.5, 1, 30, 9e4, 2e5])
def test_gamma_densities_match_scipy(shape):
    x = np.append(stats.gamma.ppf([0.6, 0.9, 0.999], shape, scale=7 / shape), [1e-9, 7, 900])
    expected = stats.gamma.logpdf(x, shape, scale=7 / shape)
    sds = [7 / shape**0.5]
    assert_allclose(densities(Gamma([7], sds), x), expected, 1e-9, 1e-9)
    with_zeros = densities(Gamma([7], sds, [0.25]), [*x, 0, np.nan])
    assert_allclose(with_zeros, [*(expected + math.log(0.75)), math.log(0.25), 0], 1e-9, 1e-9)


@pytest.mark.parametrize("sd", [1, 1e-4])
def test_a_mass_of_zero_or_one_is_exact(sd):
    assert densities(Gamma([1], [sd], [0]), [0])[0] == -np.inf
    assert densities(Gamma([1], [sd], [1]), [0, 1]).tolist() == [0, -np.inf]


@pytest.mark.parametrize("concentration", [0, 1e-3, 2, 800, 9e4, 2e5, 1e13])
def test_von_mises_densities_match_scipy(concentration):
    x = np.append(2.5 + np.array([0, -1, 3]) / (1 + concentration**0.5), [-np.pi, 0, 2 * np.pi])
    expected = stats.vonmises.logpdf(x, max(concentration, 1e-300), 2.5)
    assert_allclose(densities(VonMises([2.5], [concentration]), x), expected, 1e-9)


@pytest.mark.parametrize("shape", [0.05, 1, 12, 3e3])
def test_gamma_step_is_the_maximum_that_scipy_finds(shape):
    x = np.random.default_rng(0).gamma(shape, 3, 400)
    best_shape, _, scale = stats.gamma.fit(x, floc=0)
    fitted = HMM(1, Gamma([1], [1], [0.5]), n_iter=1).fit(np.append(x, np.zeros(100))).emission_
    expected = [best_shape * scale, best_shape**0.5 * scale, 0.2]
    assert_allclose(np.ravel(list(fitted.values().values())), expected, 1e-9)


@pytest.mark.parametrize("concentration", [0.01, 1, 3, 40, 4e3, 6e3])
def test_von_mises_step_is_the_maximum_that_scipy_finds(concentration):
    x = np.random.default_rng(0).vonmises(3.1, concentration, 400)
    best, mean, _ = stats.vonmises.fit(x, fscale=1)
    fitted = HMM(1, VonMises([0], [1]), n_iter=1).fit(x).emission_
    assert_allclose([fitted.means.item(), fitted.concentrations.item()], [mean, best], 1e-9)


@pytest.mark.parametrize("kind", [Gamma, VonMises])
def test_tight_states_far_apart_are_as_good_as_normal(kind):
    rng = np.random.default_rng(0)
    states = np.arange(30_000) // 50 % 2
    x = 1 + states + 1e-9 * (1 + states) * rng.normal(size=len(states))
    model = HMM(2, kind(), random_state=0).fit(x)
    family = model.emission_
    sds = family.sds if kind is Gamma else family.concentrations**-0.5
    assert_allclose(
        sds[family.means[:, 0].argsort(), 0], [x[states == k].std() for k in (0, 1)], 1e-6
    )
    assert not family.collapsed().any()


def test_a_state_on_ties_is_known_to_have_collapsed():
    x = np.append(np.full(50, 2.0), np.random.default_rng(0).uniform(0.1, 1, 50))
    for family in (Gamma(), VonMises()):
        fitted = HMM(2, family).fit(x, states=np.repeat([0, 1], 50)).emission_
        assert fitted.collapsed().tolist() == [[True], [False]]


@pytest.mark.parametrize("unit", [1e-60, 1e-6, 1e6, 1e60])
def test_gamma_fits_do_not_depend_on_units(unit):
    X, states = CASES["gamma-zeros"].draw(300)
    X[states == 0] = 2.0  # So that the cap is put to work.
    one, other = (
        HMM(3, Gamma(zero_mass=True)).fit(data, states=states).emission_ for data in (X, X * unit)
    )
    assert_allclose([other.means, other.sds], [one.means * unit, one.sds * unit], 1e-8)


def test_both_conventions_for_angles_agree():
    X, _ = CASES["von-mises"].draw(200)
    model = CASES["von-mises"].model()
    assert_allclose(model.score(X % (2 * np.pi)), model.score(X), 1e-13)
    assert_allclose(model.pseudo_residuals(X % (2 * np.pi)), model.pseudo_residuals(X), atol=1e-9)


def test_a_small_shape_draws_no_zeros():
    model = alone(Gamma([1], [30]))
    assert np.isfinite(model.score(model.sample(1000, random_state=0)[0]))


@pytest.mark.parametrize(
    ("family", "bad", "message"),
    [
        (Gamma(), 0, "zero_mass=True.* row 2, column 1"),
        (Gamma(zero_mass=True), -1, "from 0 up.* row 2, column 1"),
        (Gamma(), 1e200, "1e150.* row 2, column 1"),
        (Gamma(zero_mass=[[0, 2], [0, 0]]), 1, r"zero_mass_\[0, 1\] is 2"),
        (VonMises(), 90, "radians.* row 2, column 1"),
    ],
)
def test_bad_input_is_refused(family, bad, message):
    with pytest.raises(ValueError, match=message):
        HMM(2, family).fit([[1, 1], [1, 1], [1, bad]])


def test_bessel_functions_at_every_concentration():
    concentrations = np.append(np.geomspace(1e-8, 1e12, 200), [0, 19.999, 20])
    family = emissions.VonMises(np.zeros((203, 1)), concentrations[:, None])
    data = family.read(np.zeros(1), None, None)
    peaks = log_densities(family.likelihoods(data), 203, data.bounds, 0, 1)[0]
    assert_allclose(peaks, -np.log(2 * np.pi * i0e(concentrations)), 1e-14, 1e-14)

    halves = np.geomspace(1e-3, 1.5, 60)  # Two angles ±h have a mean length of cos h.
    fitted = HMM(1, emissions.VonMises()).fit(np.array([halves, -halves]), states=[0, 0])
    found = fitted.emission_.concentrations[0]
    assert_allclose(1 - i1e(found) / i0e(found), 1 - np.cos(halves), 1e-8)


def test_a_tight_angle_can_be_saved_between_batches(tmp_path):
    X = np.random.default_rng(0).normal(1, 1e-4, 200)
    model = HMM(1, emissions.VonMises()).partial_fit(X[:50]).partial_fit(X[50:100])
    model.save(tmp_path / "model")
    back = load(tmp_path / "model").partial_fit(X[100:])
    assert back.score(X) == model.partial_fit(X[100:]).score(X)
    assert back.emission_.concentrations > 1e7

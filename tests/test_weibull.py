"""The Weibull family, against scipy.stats.weibull_min."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import fasthmm
from fasthmm import HMM
from fasthmm._model.model import Model
from fasthmm._model.observations import Observations
from fasthmm.emissions import Independent, Poisson, Weibull
from fasthmm.transitions.constant import Constant
from fasthmm.transitions.start import FreeStart
from tests.families import model_of

SHAPES, SCALES = np.array([0.8, 3, 8]), np.array([1, 6, 20.0])
any_shape = pytest.mark.parametrize("shape", [0.3, 1, 4, 200])
any_unit = pytest.mark.parametrize("unit", [1e-200, 1, 1e200])


def draws(shape, unit=1.0, n_rows=500):
    return unit * np.random.default_rng(0).weibull(shape, (n_rows, 1))


def simulate(shapes=SHAPES, scales=SCALES, n_rows=3000):
    truth = model_of(Weibull(shapes, scales))
    return truth, truth.sample(n_rows, random_state=0)[0]


def likeliest(X):
    """The shape and scale that solve the likelihood equations."""
    logs = np.log(X / X.max()).ravel()

    def slope(shape):
        return 1 / shape + logs.mean() - np.average(logs, weights=np.exp(shape * logs))

    shape = optimize.brentq(slope, 1e-3, 1e6, xtol=1e-14)
    return shape, X.max() * np.exp(shape * logs).mean() ** (1 / shape)


def fit_one_state(X, family, **settings):
    model = HMM(1, family, tol=1e-10, n_iter=100, **settings).fit(X)
    return model.emission_.shapes.item(), model.emission_.scales.item()


def assert_near_truth(family, shapes=SHAPES, scales=SCALES):
    order = family.scales[:, 0].argsort()
    assert_allclose(family.shapes[order, 0], shapes, rtol=0.12)
    assert_allclose(family.scales[order, 0], scales, rtol=0.12)


@any_shape
@any_unit
def test_the_distribution_is_scipys(shape, unit):
    X, reference = draws(shape, unit), stats.weibull_min(shape, scale=unit)
    model = HMM(1, Weibull([shape], [unit]))
    model.startprob_, model.transmat_ = [1.0], [[1.0]]
    assert_allclose(model.score(X), reference.logpdf(X).sum(), rtol=1e-12)
    family, values = model.emission.checked(1), np.vstack([X, [[-1], [0], [1e300]]])
    with np.errstate(over="ignore"):
        assert_allclose(family.cdf(values)[:, 0], reference.cdf(values), rtol=1e-12)
    assert_allclose(family.mean(), unit * stats.weibull_min.mean(shape))
    assert stats.kstest(model.sample(2000, random_state=1)[0][:, 0], reference.cdf).pvalue > 0.01


@any_shape
@any_unit
def test_one_state_gets_the_maximum_likelihood_estimate(shape, unit):
    X = draws(shape, unit)
    found = fit_one_state(X, Weibull())
    assert_allclose(found, likeliest(X), rtol=1e-7)
    scipys = stats.weibull_min.fit(X[:, 0] / unit, floc=0)
    assert_allclose(found, (scipys[0], scipys[2] * unit), rtol=1e-3)


@any_shape
@pytest.mark.parametrize("start", [(0.05, 1), (1, 1e-6), (1, 1e6), (500, 0.01), (500, 100)])
@pytest.mark.parametrize("outlier", [1, 1e4, 1e-30])
def test_em_arrives_from_far_starts(shape, start, outlier):
    X = np.vstack([draws(shape), [[outlier]]])
    assert_allclose(fit_one_state(X, Weibull([start[0]], [start[1]])), likeliest(X), rtol=1e-6)


@pytest.mark.parametrize("name", ["shapes", "scales"])
def test_one_parameter_can_be_held(name):
    X, family = draws(3), Weibull([2.0], [1.2])
    data = family.read(X, None, None)
    family = family.checked(1).prepare(1, data)
    for _ in range(10):
        model = Model(1, FreeStart([1.0]), Constant([[1.0]]), family).checked()
        sums = Observations(data).expect(model)
        family = family.m_step(sums.emission, {name})
    held = {"fscale": 1.2} if name == "shapes" else {"f0": 2.0}
    shape, _, scale = stats.weibull_min.fit(X[:, 0], floc=0, **held)
    assert_allclose([family.shapes.item(), family.scales.item()], [shape, scale], rtol=1e-4)


@any_unit
@pytest.mark.parametrize(
    ("shapes", "scales"),
    [(SHAPES, SCALES), ([0.3, 200, 5], [1, 5, 30]), ([200, 200, 200], [1, 1.03, 50])],
)
def test_a_default_fit_recovers_the_truth(shapes, scales, unit):
    truth, X = simulate(shapes, scales := unit * np.array(scales), 6000)
    model = HMM(3, Weibull(), random_state=0).fit(X)
    assert model.score(X) >= truth.score(X)
    assert_near_truth(model.emission_, shapes, scales)


def test_gaps_and_other_columns():
    truth = model_of(Independent({0: Weibull(SHAPES, SCALES), 1: Poisson([1, 4, 9])}))
    X = truth.sample(4000, random_state=0)[0]
    X[::5, 0] = X[::7, 1] = np.nan
    model = HMM(3, Independent({0: Weibull(), 1: Poisson()}), random_state=0).fit(X)
    assert model.score(X) >= truth.score(X)
    assert_near_truth(model.emission_.parts[0])


def test_rounded_values_do_not_capture_a_state():
    X = np.maximum(simulate([3, 4, 8], [5, 15, 40])[1].round(), 1)
    assert_near_truth(HMM(3, Weibull(), random_state=0).fit(X).emission_, [3, 4, 8], [5, 15, 40])


@pytest.mark.filterwarnings("ignore")
def test_a_state_on_one_value_stays_finite():
    X = np.vstack([draws(2), np.full((200, 1), 7.0)])
    model = HMM(2, Weibull(), random_state=0).fit(X)
    assert np.isfinite(model.score(X))
    assert_allclose(np.sort(model.emission_.scales[:, 0]), [likeliest(X[:500])[1], 7], rtol=1e-4)
    assert_allclose(fit_one_state(X[500:], Weibull())[1], 7)


@pytest.mark.parametrize("shapes", [SHAPES, [0.5, 200, 30]])
def test_online_em_goes_on_after_saving(shapes, tmp_path):
    batches = np.split(simulate(shapes, n_rows=20_000)[1], 40)
    model = HMM(3, Weibull(), random_state=0)
    for batch in batches[:20]:
        model.partial_fit(batch)
    model.save(tmp_path / "model")
    loaded = fasthmm.load(tmp_path / "model")
    for batch in batches[20:]:
        model.partial_fit(batch)
        loaded.partial_fit(batch)
    assert_array_equal(loaded.emission_.shapes, model.emission_.shapes)
    assert_near_truth(model.emission_, shapes)


def test_residuals_are_standard_normal():
    truth, X = simulate()
    assert stats.kstest(truth.pseudo_residuals(X).ravel(), "norm").pvalue > 0.01


@pytest.mark.parametrize("value", [0, -1])
def test_values_must_be_positive(value):
    with pytest.raises(ValueError, match=r"positive numbers.*row 2"):
        HMM(2, Weibull()).fit([1, 2, value, 3])


@pytest.mark.filterwarnings("ignore::fasthmm.SpareStateWarning")
def test_no_step_falls_from_the_start_for_a_column_with_one_value():
    X = np.hstack([draws(2.0, n_rows=120), np.full((120, 1), np.nan)])
    X[0, 1] = 2.5
    history = HMM(2, Weibull(), random_state=0).fit(X).monitor_.history
    assert np.diff(history).min() > -1e-8

"""Poisson, Multinomial, Bernoulli and NegativeBinomial."""

import math
from decimal import Decimal, localcontext
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from hmmlearn import hmm as theirs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from fasthmm import HMM, hmm
from fasthmm._data import read_dataset
from fasthmm._engine.problem import add_statistics
from fasthmm._model.observations import Observations
from fasthmm.emissions import Bernoulli, Multinomial, NegativeBinomial, Poisson
from tests import oracles
from tests.families import CASES, START, TRANSMAT, Case, model_of

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
DATA = Path(__file__).parents[2] / "shared" / "data"


def alone(family):
    model = HMM(1, family)
    model.startprob_, model.transmat_ = [1.0], [[1.0]]
    return model


def densities(family, X):
    return alone(family).score_sequences(np.array(X).reshape(len(X), -1), [1] * len(X))


def exact_log_factorial(x):
    """To far more digits than a float64 has, if x is large."""
    x = Decimal(x)
    if x < 1000:
        return Decimal(math.lgamma(x + 1))
    return x * x.ln() - x + (x * Decimal(2 * math.pi)).ln() / 2 + 1 / (12 * x) - 1 / (360 * x**3)


@pytest.fixture(autouse=True)
def many_digits():
    with localcontext(prec=60):
        yield


@pytest.mark.parametrize("rate", [0.3, 1020, 2e5, 1e9, 4e15])
def test_poisson_densities_keep_their_digits(rate):
    counts = [0, 1, *(int(rate + z * rate**0.5) for z in (-0.5, 0, 1, 6)), int(1.2 * rate)]
    exact = [x * Decimal(rate).ln() - Decimal(rate) - exact_log_factorial(x) for x in counts]
    assert_allclose(densities(Poisson([rate]), counts), np.array(exact, float), 2e-10)


@pytest.mark.parametrize("n_trials", [40, 10**5, 10**12])
def test_multinomial_densities_keep_their_digits(n_trials):
    chances = [0.125, 0.25, 0.625]
    X = np.random.default_rng(0).multinomial(n_trials, chances, 4).astype(float)

    def exact(row, chances):
        terms = zip(map(int, row), map(Decimal, chances), strict=True)
        total = sum(x * p.ln() - exact_log_factorial(x) for x, p in terms)
        return float(total + exact_log_factorial(n_trials))

    family = Multinomial([chances], n_trials)
    assert_allclose(densities(family, X), [exact(row, chances) for row in X], 1e-10)
    X[:, 1:], X[3] = np.nan, np.nan
    binomial = [exact([x, n_trials - x], [0.125, 0.875]) for x in X[:3, 0]]
    assert_allclose(densities(family, X), [*binomial, 0], 1e-10)


@pytest.mark.parametrize("n_copies", [1, 100], ids=["computed", "looked up"])
@pytest.mark.parametrize(
    ("mean", "dispersion"), [(3, 2.0), (0.01, 300), (40, 1e-3), (40, 1e-13), (1e12, 1e-11)]
)
def test_negative_binomial_densities_keep_their_digits(mean, dispersion, n_copies):
    counts = [0, 1, 17, int(mean), int(mean + 3 * mean**0.5)]
    size, mu = Decimal(1 / dispersion), Decimal(mean)

    def exact(x):
        ways = exact_log_factorial(x + size - 1) - exact_log_factorial(size - 1)
        chances = size * (size / (size + mu)).ln() + x * (mu / (size + mu)).ln()
        return float(ways - exact_log_factorial(x) + chances)

    found = densities(NegativeBinomial([mean], [dispersion]), counts * n_copies)
    assert_allclose(found, list(map(exact, counts)) * n_copies, 1e-11)


def test_no_dispersion_is_poisson():
    X = np.random.default_rng(0).binomial(20, 0.5, (300, 1))
    model = HMM(1, NegativeBinomial()).fit(X)
    assert model.emission_.dispersions == 0
    assert_allclose(model.score(X), stats.poisson.logpmf(X, X.mean()).sum(), 1e-13)
    assert_allclose(model.emission_.cdf(X[:9])[:, 0], stats.poisson.cdf(X[:9], X.mean()))


@pytest.mark.parametrize(
    ("mean", "dispersion"), [(0.2, 8), (5, 0.3), (5, 0.02), (150, 1), (1e4, 1e-3), (1e8, 2)]
)
def test_negative_binomial_step_is_the_numerical_maximum(mean, dispersion):
    X = alone(NegativeBinomial([mean], [dispersion])).sample(3000, random_state=0)[0]

    def misfit(log_size):
        size = math.exp(log_size)
        return -stats.nbinom.logpmf(X, size, size / (size + X.mean())).sum()

    best = optimize.minimize_scalar(misfit, bounds=(-5, 12), options={"xatol": 1e-8})
    fitted = HMM(1, NegativeBinomial([1.0], [1.0]), n_iter=1).fit(X).emission_
    assert_allclose(fitted.means, X.mean(), 1e-12)
    assert_allclose(fitted.dispersions, math.exp(-best.x), 1e-4)


@pytest.mark.parametrize("scale", [1, 10**6])
@pytest.mark.parametrize("name", ["poisson", "negative-binomial", "multinomial"])
def test_long_input_with_gaps_matches_scipy(name, scale):
    family = CASES[name].family
    setting = {"poisson": "lambdas", "multinomial": "n_trials"}.get(name, "means")
    case = Case(
        family.replace(**{setting: scale * getattr(family, setting)}), CASES[name].log_density
    )
    X, _ = case.draw(300, gaps=True)
    expected = oracles.textbook(START, TRANSMAT, case.log_density(case.family, X))
    assert_allclose(case.model().score(X), expected.log_likelihood[0], 1e-8)


@pytest.mark.parametrize(
    ("family", "certain", "impossible"),
    [
        (Poisson([[0, 0]]), [0, 0], [0, 1]),
        (Poisson([[0, 0]]), [0, 0], [10**9, 10**9]),
        (NegativeBinomial([[0, 0]], [[0, 2]]), [0, 0], [0, 1]),
        (Bernoulli([[0, 1]]), [0, 1], [0, 0]),
        (Bernoulli([[0, 1]]), [0, np.nan], [1, 0]),
        (Multinomial([[0, 1]]), [0, 5], [1, 4]),
        (Multinomial([[0, 1]], 5), [np.nan, 5], [np.nan, 4]),
        (Multinomial([[0, 1]]), [0, 10**9], [1, 10**9]),
    ],
)
def test_zeros_give_exact_answers(family, certain, impossible):
    assert_allclose(densities(family, [certain, impossible]), [0, -np.inf], atol=1e-15)


@pytest.mark.parametrize(
    ("family", "bad", "message"),
    [
        (Poisson(), -1, "has -1 at row 2, column 1"),
        (Poisson(), 0.5, "has 0.5 at row 2, column 1"),
        (Poisson(), 1e300, "row 2, column 1"),
        (NegativeBinomial(), -1, "row 2, column 1"),
        (Bernoulli(), 2, "0 or 1.* row 2, column 1"),
        (Multinomial(), 0.5, "row 2, column 1"),
        (Multinomial(), np.nan, "row 2, column 1, which needs a single n_trials"),
        (Multinomial(n_trials=2), 3, "row 2 of X sums to 4, but n_trials is 2"),
        (Multinomial(n_trials=[2, 2, 3]), 1, "row 2 of X sums to 2, but n_trials is 3"),
        (Multinomial(n_trials=[2, 3]), 1, "n_trials has 2 entries"),
        (Multinomial(n_trials=2.5), 1, "n_trials must hold whole numbers"),
        (Poisson(lambdas_prior=-1), 1, "lambdas_prior"),
        (Poisson([[1, -1], [1, 1]]), 1, r"lambdas_\[0, 1\] is -1"),
        (NegativeBinomial([[1, 1], [1, 1]], [1, 1]), 1, "dispersions_ must have shape"),
    ],
)
def test_bad_input_is_refused(family, bad, message):
    with pytest.raises(ValueError, match=message):
        HMM(2, family).fit([[1, 1], [1, 1], [1, bad]])


def test_labels_are_no_counts_but_may_be_outcomes():
    X = np.array([["no"], ["yes"], ["yes"], ["yes"]])
    with pytest.raises(ValueError, match="labels"):
        hmm.PoissonHMM(1).fit(X)
    assert HMM(1, Bernoulli()).fit(X).emission_.probs == 0.75


def test_one_column_points_to_categorical():
    with pytest.raises(ValueError, match="CategoricalHMM"):
        hmm.MultinomialHMM(2).fit([[0], [1], [2]])


@pytest.mark.parametrize("name", ["poisson", "multinomial"])
def test_ten_steps_match_hmmlearn(name):
    X, _ = CASES[name].draw(500)
    X[::3] *= 2  # The rows need not have one total.
    ((parameter, value),) = CASES[name].family.values().items()
    models = []
    for library in (hmm, theirs):
        model = getattr(library, name.title() + "HMM")(3, init_params="", n_iter=10, tol=-np.inf)
        model.startprob_, model.transmat_ = START, TRANSMAT
        setattr(model, parameter + "_", (value + value.mean(axis=0)) / 2)
        models.append(model.fit(X, [200, 300]))
    for attribute in ("startprob_", "transmat_", parameter + "_", "n_features"):
        assert_allclose(*(getattr(model, attribute) for model in models), 1e-9, 1e-12)
    assert_allclose(*(model.score(X) for model in models), 1e-11)


@pytest.mark.parametrize(
    ("prior", "weight", "expected"), [(2, 2, [1, 50.5]), ([0, 6], [0, 2], [1, 51.5])]
)
def test_the_prior_acts_on_each_state(prior, weight, expected):
    X = np.repeat([[1, 1], [100, 100]], [18, 2], axis=0)
    model = hmm.PoissonHMM(2, lambdas_prior=prior, lambdas_weight=weight)
    assert_allclose(model.fit(X, states=(X[:, 0] > 1) * 1).lambdas_.T, [expected] * 2)


def test_fit_leaves_n_trials_alone_yet_sample_follows_the_data():
    X, _ = CASES["multinomial"].draw(100)
    model = hmm.MultinomialHMM(2, random_state=0).fit(X)
    assert model.n_trials is None
    assert_array_equal(model.sample(20)[0].sum(axis=1), 8)
    assert np.isfinite(model.score(2 * X[:7]))
    X[-1] *= 2
    assert model.fit(X).forecast(X, steps=1).mean is None
    with pytest.raises(ValueError, match="single n_trials"):
        model.sample(20)


@pytest.mark.parametrize("rates", [[0, 0.5, 40], [0, 3, 5000]])
def test_poisson_samples_follow_their_distribution(rates):
    X, states = model_of(Poisson(rates)).sample(60_000, random_state=0)
    for state, rate in enumerate(rates):
        points = stats.poisson.ppf([0.001, 0.1, 0.5, 0.9, 0.999], rate)
        shares = (X[states == state] <= points).mean(axis=0)
        assert_allclose(shares, stats.poisson.cdf(points, rate), atol=0.012)


@pytest.mark.parametrize("dispersion", [1e-3, 0.02, 0.5, 8])
def test_the_negative_binomial_cdf_keeps_its_digits_in_the_lower_tail(dispersion):
    means, counts = np.array([0.3, 20, 400]), np.r_[0:30, 100:900:50.0][:, None]
    family = NegativeBinomial(means[:, None], np.full((3, 1), dispersion))
    expected = stats.nbinom.cdf(counts, 1 / dispersion, 1 / (1 + dispersion * means))
    assert_allclose(family.cdf(counts)[:, :, 0], expected, rtol=1e-10)


@pytest.fixture
def earthquakes():
    if not DATA.exists():
        pytest.skip("the reference data is absent")
    return np.loadtxt(DATA / "earthquakes.csv", delimiter=",", skiprows=1)[:, 1:]


@pytest.mark.parametrize(
    ("n_iter", "expected"), [(0, -413.27542), (1, -343.76023), (2, -343.13618), (500, -341.87870)]
)
def test_earthquake_steps(earthquakes, n_iter, expected):
    model = hmm.PoissonHMM(2, init_params="", n_iter=n_iter, tol=1e-9)
    model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    model.lambdas_ = [[10], [30]]
    assert_allclose(model.fit(earthquakes).score(earthquakes), expected, atol=1e-5, rtol=0)


def test_earthquake_decoding(earthquakes):
    model = hmm.PoissonHMM(3, random_state=0).fit(earthquakes)
    found = [model.score(earthquakes), model.aic(earthquakes), model.bic(earthquakes)]
    assert_allclose(found, [-328.52748, 679.055, 708.4561], atol=1e-3, rtol=0)
    ranks = model.lambdas_[:, 0].argsort().argsort()
    paths = np.loadtxt(DATA / "earthquakes_ref_decoding.csv", delimiter=",", skiprows=1)
    assert_array_equal(ranks[model.decode(earthquakes, algorithm="map")[1]], paths[:, 1])
    assert_array_equal(ranks[model.predict(earthquakes)], paths[:, 2])


def test_histograms_of_parts_add_up_whatever_their_range():
    rng = np.random.default_rng(0)
    parts = [rng.poisson(rate, (n_rows, 1)) for rate, n_rows in [(2, 50), (90, 400), (7000, 9)]]
    model = alone(NegativeBinomial([5.0], [1.0]))._model()
    sums = [Observations(read_dataset(part, None)).expect(model).emission for part in parts]
    merged = model.emission.m_step(reduce(add_statistics, sums), {"means", "dispersions"})
    whole = HMM(1, model.emission).fit(np.vstack(parts)).emission_
    assert_allclose([merged.means, merged.dispersions], [whole.means, whole.dispersions], 1e-9)


@pytest.mark.parametrize("mean", [0.4, 3.0, 200.0])
@pytest.mark.parametrize("dispersion", [0, 0.5])
def test_extra_zeros_reach_the_maximum_in_one_step(mean, dispersion):
    rng = np.random.default_rng(0)
    rates = mean * (rng.gamma(2, 0.5, 5000) if dispersion else np.ones(5000))
    X = rng.poisson(rates) * (rng.random(5000) > 0.3)
    kind = NegativeBinomial if dispersion else Poisson
    model = HMM(1, kind(zero_mass=True)).fit(X, states=0 * X)
    counts, repeats = np.unique(X, return_counts=True)

    def loss(point):
        mean, *spread, mass = point
        own = stats.poisson.pmf(counts, mean)
        if spread:
            own = stats.nbinom.pmf(counts, 1 / spread[0], 1 / (1 + spread[0] * mean))
        return -repeats @ np.log(mass * (counts == 0) + (1 - mass) * own)

    found = np.ravel(list(model.emission_.values().values()))
    assert_allclose(model.score(X), -loss(found), 1e-11)
    truth, bounds = [mean, *[dispersion][: dispersion > 0], 0.3], [(1e-9, None)] * len(found)
    best = optimize.minimize(loss, truth, method="Nelder-Mead", bounds=bounds, tol=1e-9)
    assert loss(found) < best.fun + 1e-6


@pytest.mark.parametrize("kind", [Poisson, NegativeBinomial])
def test_no_extra_zeros_give_the_plain_family(kind):
    X, states = [0, 1, 1, 2, 2, 3, 0, 0, 4, 9], [0] * 6 + [1] * 2 + [2] * 2
    plain, inflated = (HMM(3, kind(zero_mass=z)).fit(X, states=states) for z in (False, True))
    assert not inflated.emission_.zero_mass[[0, 2]].any()
    assert_allclose(inflated.emission_.mean(), plain.emission_.mean(), 1e-12)
    assert_allclose(inflated.score(X), plain.score(X), 1e-12)

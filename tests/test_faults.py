"""Inputs on which hmmlearn 0.3.3 goes wrong, each with the right value, in every family."""

import copy
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import fasthmm
from fasthmm import GMMHMM, CategoricalHMM, GaussianHMM, MultinomialHMM, PoissonHMM
from fasthmm.vhmm import VariationalCategoricalHMM, VariationalGaussianHMM

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
KINDS = ["spherical", "diag", "full", "tied"]
NORMAL = [GaussianHMM, GMMHMM]
PLAIN = [CategoricalHMM, *NORMAL, MultinomialHMM, PoissonHMM]
ALL = [*PLAIN, VariationalCategoricalHMM, VariationalGaussianHMM]
STATES = np.arange(120) // 10 % 2
STICKY = [[0.9, 0.1], [0.1, 0.9]]


def each(classes):
    return pytest.mark.parametrize("family", classes, ids=lambda family: family.__name__)


every_kind = pytest.mark.parametrize("kind", KINDS)


def column(values, dtype=float):
    return np.array(values, dtype)[:, None]


def data(family):
    rng, shift = np.random.default_rng(0), STATES[:, None]
    if "Categorical" in family.__name__:
        return rng.choice(3, (120, 1), p=[0.6, 0.3, 0.1]) + 2 * shift
    if family is MultinomialHMM:
        return rng.multinomial(6, np.where(shift, [0.7, 0.2, 0.1], [0.1, 0.3, 0.6]))
    if family is PoissonHMM:
        return rng.poisson(2 + 8 * shift, (120, 2))
    return rng.normal(size=(120, 2)) + 5 * shift


def fitted(family, **settings):
    return family(2, **{"random_state": 0, "n_init": 1} | settings).fit(data(family))


def preset(model, **parameters):
    size = model.n_components
    model.startprob_, model.transmat_ = np.full(size, 1 / size), np.full((size, size), 1 / size)
    for name, value in parameters.items():
        setattr(model, name, np.array(value, float))
    return model.set_params(init_params="")


def normal(family, kind, means, variance=1.0, startprob_=None, transmat_=None, **settings):
    """One component a state, with the same variance in every column."""
    means = np.array(means, float).reshape(len(means), -1)
    n_states, size = means.shape
    variances = np.broadcast_to(variance, n_states)
    unit = {"spherical": 1.0, "diag": np.ones(size)}.get(kind, np.eye(size))
    covars, more = np.multiply.outer(variances, unit), {}
    if family is GMMHMM:
        means, more = means[:, None], {"weights_": np.ones((n_states, 1))}
        covars = covars if kind == "tied" else covars[:, None]
    elif kind == "tied":
        covars = covars[0]
    if startprob_ is not None:
        more |= {"startprob_": startprob_, "transmat_": transmat_}
    model = family(n_states, covariance_type=kind, **settings)
    return preset(model, means_=means, covars_=covars, **more)


def parameters(model):
    names = "startprob_ transmat_ emissionprob_ lambdas_ weights_ means_ covars_"
    return {name: np.copy(getattr(model, name)) for name in names.split() if hasattr(model, name)}


def assert_same(model, expected):
    np.testing.assert_equal(parameters(model), expected)


def log_space_score(start, transmat, log_densities):
    with np.errstate(divide="ignore"):
        alpha, moves = np.log(start) + log_densities[0], np.log(transmat)
    for row in log_densities[1:]:
        alpha = np.logaddexp.reduce(alpha[:, None] + moves) + row
    return np.logaddexp.reduce(alpha)


# Wrong numbers.


@each(NORMAL)
@every_kind
def test_1_a_state_that_underflows_comes_back(family, kind):
    chain = {"startprob_": [1, 0], "transmat_": [[0.9, 0.1], [0, 1]]}
    model = normal(family, kind, [0, 20], implementation="scaling", **chain)
    score, posteriors = model.score_samples(column([0] + [20] * 4 + [0] * 6))
    assert score == pytest.approx(-811.16, abs=0.005)
    assert_allclose(posteriors[:, 0], 1)


def test_1_for_counts():
    model, X = PoissonHMM(2, implementation="scaling"), column([1] + [300] * 2 + [1] * 12)
    preset(model, startprob_=[1, 0], transmat_=[[0.9, 0.1], [0, 1]], lambdas_=[[1], [300]])
    expected = log_space_score([1, 0], model.transmat_, stats.poisson.logpmf(X, [1, 300]))
    assert model.score(X) == pytest.approx(expected, rel=1e-12)


@each(NORMAL)
@pytest.mark.parametrize("X", [column([0, 45, 0]), np.random.default_rng(0).normal(size=(5, 800))])
def test_2_densities_below_the_range_of_floats(family, X):
    model = normal(family, "diag", np.outer([0, 3], np.ones(X.shape[1])), implementation="scaling")
    densities = stats.norm.logpdf(X[:, :, None], [0, 3]).sum(axis=1)
    expected = log_space_score(model.startprob_, model.transmat_, densities)
    assert model.score(X) == pytest.approx(expected, rel=1e-12)


@each(NORMAL)
@every_kind
def test_3_daily_returns_fit_as_they_do_in_percent(family, kind):
    deviations = np.array([0.002, 0.006])
    X = np.random.default_rng(0).normal(size=(1200, 2)) * deviations[STATES.repeat(10), None]
    small, large = (
        normal(family, kind, np.zeros((2, 2)), (unit * deviations) ** 2, [0.5, 0.5], STICKY)
        .set_params(n_iter=10, tol=-np.inf)
        .fit(unit * X)
        for unit in (1, 100)
    )
    assert_allclose(small.covars_ * 100**2, large.covars_, rtol=1e-8)
    assert np.diff(small.monitor_.history).min() > -1e-8
    if (family, kind) != (GaussianHMM, "tied"):
        assert_allclose(np.sqrt(small.covars_.reshape(2, -1)[:, 0]), deviations, rtol=0.1)


@each([*NORMAL, VariationalGaussianHMM])
@every_kind
def test_4_an_offset_costs_no_digits(family, kind):
    X = np.random.default_rng(0).normal(size=(500, 1)) + 1e9
    # The prior adds one row, and a thousandth of the variance.
    shrinkage = 500.001 / 501 if family is VariationalGaussianHMM else 1
    variance = family(1, covariance_type=kind).fit(X).covars_.item()
    assert variance == pytest.approx(shrinkage * X.var(), rel=1e-9)


@each(NORMAL)
@every_kind
def test_5_small_integers_do_not_overflow(family, kind):
    model = family(1, covariance_type=kind).fit(column([200, 300, 400, 500], np.int16))
    assert model.covars_.item() == pytest.approx(12500, rel=1e-12)


def test_5_for_counts():
    X = np.array([[200, 100], [250, 50]], np.uint8)
    assert_allclose(PoissonHMM().fit(X).lambdas_, [[225, 75]])
    assert_allclose(MultinomialHMM().fit(X).emissionprob_, [[0.75, 0.25]])


@each(NORMAL)
@every_kind
def test_6_variance_about_a_fixed_mean(family, kind):
    model = normal(family, kind, [0], params="c").fit(column([-1, 1, -2, 2]))
    assert model.covars_.item() == pytest.approx(2.5, rel=1e-12)


@each(NORMAL)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_7_min_covar_is_a_floor(family, kind):
    X = column(np.r_[np.zeros(50), np.random.default_rng(0).normal(10, 2, 50)])
    assert normal(family, kind, [0, 10], min_covar=0.1).fit(X).covars_.min() == pytest.approx(0.1)


@each(NORMAL)
@every_kind
def test_8_variance_about_the_new_mean(family, kind):
    model = normal(family, kind, [0], n_iter=1).fit(column([9, 11]))
    assert model.covars_.item() == pytest.approx(1, rel=1e-12)


@each(ALL)
def test_9_map_decoding_scores_its_path(family):
    model, X = fitted(family), data(family)
    score, path = model.decode(X, algorithm="map")
    emitted = model._compute_log_likelihood(X)[np.arange(len(X)), path].sum()
    moved = np.log(model.startprob_[path[0]]) + np.log(model.transmat_[path[:-1], path[1:]]).sum()
    assert score == pytest.approx(emitted + moved, rel=1e-12)


@pytest.mark.parametrize(
    ("family", "settings", "n_emission"),
    [
        (CategoricalHMM, {}, 2 * 4),
        (GaussianHMM, {"covariance_type": "full"}, 2 * (2 + 3)),
        (GMMHMM, {"n_mix": 3}, 2 * (2 + 3 * 2 + 3 * 2)),
        (MultinomialHMM, {}, 2 * 2),
        (PoissonHMM, {}, 2 * 2),
    ],
)
def test_10_criteria_count_free_parameters(family, settings, n_emission):
    def assert_counts(n_free):
        assert model.aic(X) == pytest.approx(2 * n_free - 2 * model.score(X))
        assert model.bic(X) == pytest.approx(np.log(120) * n_free - 2 * model.score(X))

    X, model = data(family), fitted(family, n_iter=30, **settings)
    assert_counts(1 + 2 + n_emission)  # Although the fitted start is all but (1, 0).
    model.params = "t"
    assert_counts(2)
    model = family(2, n_init=1, n_iter=5, init_params="emcwl", random_state=0, **settings)
    model.startprob_, model.transmat_ = [1, 0], [[0.9, 0.1], [0, 1]]
    model.fit(X)
    assert_counts(1 + n_emission)


def test_11_a_poisson_prior_meets_each_states_own_rows():
    model = PoissonHMM(2, lambdas_prior=2, lambdas_weight=2)
    preset(model, lambdas_=[[1], [100]]).fit(column([1] * 18 + [100] * 2))
    assert model.lambdas_[1, 0] == pytest.approx((2 + 200) / (2 + 2))


@every_kind
def test_12_means_weight_is_by_state(kind):
    X = np.array([[9, 9], [11, 11], [99, 99], [101, 101]])
    model = normal(GaussianHMM, kind, [[10, 10], [100, 100]], n_iter=1, means_weight=[2, 6])
    assert_allclose(model.fit(X).means_, [[20 / 4] * 2, [200 / 8] * 2])


@every_kind
def test_13_the_lower_bound_has_its_constant(kind):
    """One row has a Student t evidence. `test_variational` has more rows and columns."""
    priors = {"means_prior": 1, "beta_prior": 2, "dof_prior": 3, "scale_prior": 4}
    model = VariationalGaussianHMM(1, kind, **priors).fit([[2.5]])
    evidence = stats.t.logpdf(2.5, 3, 1, np.sqrt(4 / 3 * (1 + 1 / 2)))
    assert model.monitor_.history[-1] == pytest.approx(evidence, rel=1e-12)


# Broken models.


@each(ALL)
def test_14_a_state_that_is_never_left_has_a_row(family):
    X = data(family)[:11]
    model = family(2, random_state=0).fit(X, states=[0] * 10 + [1])
    assert_allclose(model.transmat_.sum(axis=1), 1)
    assert len(model.predict(X)) == 11


@each(NORMAL)
def test_14_a_row_without_counts_keeps_its_value(family):
    X = column(np.r_[np.random.default_rng(0).normal(size=10), 50])
    model = normal(family, "diag", [0, 50], 1, [0.5, 0.5], STICKY).fit(X)
    assert_array_equal(model.transmat_[1], STICKY[1])
    assert_array_equal(model.predict(X), [0] * 10 + [1])


@each(NORMAL)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_15_a_state_far_from_the_data_keeps_its_parameters(family, kind):
    model = normal(family, kind, [0, 1e6], 2.0).fit(data(family)[:, :1])
    assert (model.means_[1].item(), model.covars_[1].item()) == (1e6, 2.0)
    assert np.isfinite(model.score(data(family)[:, :1]))


@pytest.mark.parametrize(
    ("family", "name", "rows", "X"),
    [
        (PoissonHMM, "lambdas_", [[2], [1e6]], [[1], [3]]),
        (CategoricalHMM, "emissionprob_", [[0.5, 0.5, 0], [0, 0, 1]], [[0], [1]]),
        (MultinomialHMM, "emissionprob_", [[0.5, 0.5, 0], [0, 0, 1]], [[1, 1, 0], [2, 0, 0]]),
    ],
)
def test_15_for_counts_and_symbols(family, name, rows, X):
    assert_array_equal(getattr(preset(family(2), **{name: rows}).fit(X), name)[1], rows[1])


@each([*NORMAL, VariationalGaussianHMM])
@pytest.mark.parametrize("kind", ["full", "tied"])
def test_16_the_same_column_twice(family, kind):
    X = 1e6 * data(family)[:, [0, 0]]
    model = family(2, covariance_type=kind, random_state=0).fit(X)
    assert np.linalg.eigvalsh(model.covars_).min() > 0
    assert abs(np.mean(model.predict(X) == STATES) - 0.5) > 0.45


@each(ALL)
def test_17_priors_below_one(family):
    model = family(3, startprob_prior=np.full(3, 1 / 3), n_init=1, random_state=0)
    model.fit(data(family))
    assert model.startprob_.min() >= 0
    assert model.startprob_.sum() == pytest.approx(1)


@each([*NORMAL, VariationalGaussianHMM])
@every_kind
def test_18_covars_can_be_assigned_as_it_reads(family, kind):
    model = fitted(family, covariance_type=kind)
    before = parameters(model)
    model.covars_ = model.covars_
    assert_same(model, before)
    assert family is GMMHMM or model.covars_.shape == (2, 2, 2)


# Bad input.


def assert_refused(model, message, X, lengths=None):
    before = parameters(model.set_params(init_params=""))
    for method in model.score, model.predict, model.predict_proba, model.fit:
        with pytest.raises(ValueError, match=message):
            method(X, lengths)
    assert_same(model, before)


@each(ALL)
@pytest.mark.parametrize("lengths", [[60, 0, 60], [61, -1, 60]])
def test_lengths_must_be_positive(family, lengths):
    assert_refused(fitted(family), f"lengths.* {lengths[1]} at position 1", data(family), lengths)


@each([CategoricalHMM, VariationalCategoricalHMM])
@pytest.mark.parametrize("symbol", [-1, 5, 10**12])
def test_symbols_must_be_in_the_alphabet(family, symbol):
    assert_refused(fitted(family), f"X.* {symbol} at row 2", [[0], [1], [symbol]])


@each(PLAIN)
def test_probabilities_must_not_be_negative(family):
    model = fitted(family)
    model.transmat_ = np.array([[0.5, 0.5], [1.5, -0.5]])
    assert_refused(model, r"transmat_\[1, 1\] is -0.5", data(family))


@each(NORMAL)
def test_means_and_covars_must_be_equally_wide(family):
    model = fitted(family)
    model.means_ = model.means_[..., :1]
    for method in model.score, model.set_params(init_params="").fit:
        with pytest.raises(ValueError, match="covars_"):
            method(data(family)[:, :1])


@each([*NORMAL, MultinomialHMM, PoissonHMM, VariationalGaussianHMM])
def test_data_must_be_as_wide_as_the_model(family):
    assert_refused(fitted(family), "X has 4 columns", np.ones((5, 4), int))


@each([PoissonHMM, MultinomialHMM])
@pytest.mark.parametrize("count", [-1, 0.5])
def test_counts_must_be_whole(family, count):
    X = data(family).astype(float)
    X[3, 1] = count
    assert_refused(fitted(family), f"X.* {count}.* row 3, column 1", X)


def test_one_column_of_symbols_is_pointed_to_its_family():
    with pytest.raises(ValueError, match="CategoricalHMM"):
        MultinomialHMM(2).fit(data(CategoricalHMM))


@pytest.mark.parametrize(
    ("family", "rows", "fine", "impossible"),
    [
        (CategoricalHMM, {"emissionprob_": [[1, 0]] * 2}, [0], [1]),
        (MultinomialHMM, {"emissionprob_": [[1, 0]] * 2}, [2, 0], [1, 1]),
        (PoissonHMM, {"lambdas_": [[0]] * 2}, [0], [1]),
    ],
)
def test_an_impossible_sequence_is_named(family, rows, fine, impossible):
    model, X = preset(family(2), **rows), [fine] * 4 + [impossible]
    assert model.score(X, [2, 3]) == -np.inf
    for method in model.predict, model.predict_proba, model.fit:
        with pytest.raises(ValueError, match=r"sequence 1 .* step 2"):
            method(X, [2, 3])


# Estimator behaviour.


@each(ALL)
def test_running_out_of_iterations_is_not_convergence(family):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = fitted(family, n_iter=2, tol=0)
    assert not model.monitor_.converged
    assert [each.category for each in caught] == [ConvergenceWarning]


@each(ALL)
def test_set_params_reaches_the_fit(family):
    model = fitted(family, n_iter=3).set_params(n_iter=7, tol=-np.inf)
    assert model.fit(data(family)).monitor_.iter == 7


@each(ALL)
def test_a_fit_leaves_the_settings_alone(family):
    model, X = family(2, random_state=0), data(family)
    settings = copy.deepcopy(model.get_params())
    first = parameters(model.fit(X))
    assert model.get_params() == settings
    for again in clone(model).fit(X), pickle.loads(pickle.dumps(model)), model.fit(X):
        assert_same(again, first)


@each(ALL)
def test_a_generator_is_a_random_state(family):
    first, second = (fitted(family, random_state=np.random.default_rng(1)) for _ in range(2))
    assert_same(second, parameters(first))
    assert_array_equal(first.sample(9)[0], second.sample(9)[0])


@each(ALL)
def test_grid_search_and_pipelines_take_a_list_of_sequences(family):
    sequences = np.split(data(family), [25, 65, 90])
    model = family(random_state=0, n_init=1, startprob_prior=2)
    if "Categorical" in family.__name__:
        model.set_params(n_features=5, emissionprob_prior=1.5)
    search = GridSearchCV(model, {"n_components": [1, 2]}, cv=2, error_score="raise")
    assert search.fit(sequences).best_params_ == {"n_components": 2}
    best, pipeline = search.best_estimator_, make_pipeline(FunctionTransformer(), model)
    pipeline.set_params(**{f"{family.__name__.lower()}__n_components": 2}).fit(sequences)
    assert pipeline.score(sequences) == best.score(sequences)
    assert_array_equal(pipeline.predict(sequences), best.predict(sequences))


@each(NORMAL)
def test_one_sequence_gives_a_certain_start_unless_asked_otherwise(family):
    assert fitted(family).startprob_.max() == pytest.approx(1)
    assert fitted(family, startprob_prior=2).startprob_.max() == pytest.approx(2 / 3, abs=1e-3)
    assert fitted(family, stationary=True).startprob_.max() < 0.6


@each(ALL)
def test_a_saved_model_is_the_same(family, tmp_path):
    model, X = fitted(family), data(family)
    model.save(tmp_path / "model")
    loaded = fasthmm.load(tmp_path / "model")
    assert_same(loaded, parameters(model))
    for both in model, loaded:
        both.set_params(init_params="", n_iter=2).fit(X[:50])
    assert_same(loaded, parameters(model))

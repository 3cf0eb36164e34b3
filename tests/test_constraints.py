"""Fixed and tied parameters, against statsmodels, closed forms and a general optimiser."""

import pickle

import dask.bag
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.base import clone
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

import fasthmm
from fasthmm import HMM
from fasthmm._fit.constraints import free_groups
from fasthmm._fit.coordinates import HELD, Coordinates, basis
from fasthmm.emissions import (
    Autoregressive,
    Gamma,
    Gaussian,
    Independent,
    Poisson,
    Regression,
    StudentT,
    VonMises,
)
from fasthmm.transitions import ContinuousTime
from tests.families import CASES
from tests.test_transition_results import DATA, needs_data
from tests.test_uncertainty import driven, regimes

pytestmark = pytest.mark.filterwarnings("ignore:Unknown pytest.mark")
nan = np.nan


def room_to_climb(model, X, lengths=None, **given):
    """What BFGS on `score` gains from the fit, within the constraints and off the boundary."""
    inner = model._plain_fit(X, lengths, given.get("covariates"))[0].template
    inner = inner.with_values(model._model().values())
    coordinates = Coordinates(inner, free_groups(inner, set(inner.values()), {}))
    reaches = coordinates.reaches()
    units = np.where(reaches > 1e-4, np.minimum(reaches, 1), 0) / 100

    def loss(point):
        try:
            return -model._with_model(coordinates.at(point * units)).score(X, lengths, **given)
        except ValueError:
            return 1e9

    start = np.zeros(coordinates.size)
    return loss(start) - optimize.minimize(loss, start, options={"maxiter": 6}).fun


@pytest.mark.parametrize("order", [0, 1])
def test_fedfunds_has_the_errors_of_statsmodels(order):
    from statsmodels.tsa.regime_switching.tests.test_markov_regression import fedfunds

    X = np.array(fedfunds)
    family = Autoregressive(1) if order else Gaussian()
    model = HMM(2, family, stationary=True, tied={"covars": True}, random_state=0).fit(X)
    assert model.score(X) == pytest.approx([-508.635918, -264.710689][order], abs=1e-3)
    assert model.n_parameters() == 5 + 2 * order
    result = model.uncertainty(X)

    def flat(values):
        own = [each.ravel() for name, each in values.items() if name != "transmat"]
        return np.concatenate([values["transmat"][:, 0], *own])[:-1]

    theirs = MarkovRegression(X[order:], 2, exog=X[:-1] if order else None)
    theirs = theirs.fit(flat(result.estimates))
    assert_allclose(flat(result.standard_errors), theirs.bse, 0.01)


@pytest.mark.filterwarnings("ignore::fasthmm.SpareStateWarning")  # By AIC, one state will do.
def test_hamiltons_model_has_the_errors_of_statsmodels():
    from statsmodels.tsa.regime_switching.tests.test_markov_autoregression import rgnp

    X, tied = np.array(rgnp), {"covars": True, "coefficients": True}
    family = Autoregressive(4, form="mean")
    model = HMM(2, family, stationary=True, tied=tied, random_state=0).fit(X)
    assert model.score(X) == pytest.approx(-181.263394, abs=1e-3)
    errors = model.uncertainty(X).standard_errors
    assert_allclose(errors["means"].ravel(), [0.264539, 0.074516], 0.01)
    assert_allclose(errors["covars"], 0.102643, 0.01)
    assert_allclose(errors["transmat"][:, 0], [0.096522, 0.037736], 0.01)
    for method in "sandwich", "bootstrap":
        other = model.uncertainty(X, method=method, n_replicates=30, random_state=0)
        assert_allclose(other.standard_errors["covars"], errors["covars"], 0.6)


@pytest.mark.parametrize("family", [Gaussian(), Poisson()])
def test_a_slope_that_states_share(family):
    rng = np.random.default_rng(0)
    dose, states = rng.normal(size=1000), np.arange(1000) // 50 % 2
    predictors = 1 + states + 0.4 * dose
    X = rng.normal(predictors, 0.3) if type(family) is Gaussian else rng.poisson(np.exp(predictors))
    model = HMM(2, Regression(family, [0]), tied={"coefficients": [[[-1, 0]]]}, random_state=0)
    slopes = model.fit(X, covariates=dose + 100).emission_.coefficients[:, 0, 1]
    errors = model.uncertainty(X, covariates=dose + 100).standard_errors["coefficients"][:, 0, 1]
    assert slopes[0] == slopes[1] == pytest.approx(0.4, abs=3 * errors[0]) and errors[0] < 0.02
    assert np.mean(model.predict(X, covariates=dose + 100) == states) > 0.95


@pytest.mark.parametrize("kind", ["fixed", "tied"])
@pytest.mark.parametrize("name", CASES)
def test_every_parameter_of_every_family(name, kind):
    """One entry is held a tenth off its true value, or two states share the parameter."""
    case = CASES[name]
    X = case.draw(400, gaps=True)[0]
    for parameter in (family := case.family.checked(3)).parameters():
        value, key = family.values()[parameter.name], parameter.name
        setting = [0, 1, 1] if parameter.state_axes else True
        if kind == "fixed":
            setting = np.full(value.shape, nan)
            setting.flat[-1] = 0.9 * value.flat[-1] or 0.1
        model = case.model(init_params="", n_iter=3000, tol=1e-6, **{kind: {key: setting}})
        fitted = model.fit(X).emission_.values()[key]
        if kind == "fixed":
            assert fitted.flat[-1] == setting.flat[-1]
        elif parameter.state_axes:
            assert_array_equal(fitted[1], fitted[2])
        assert np.diff(model.monitor_.history).min() > -1e-7, key
        assert room_to_climb(model, X) < 5e-3, key


CHAINS = {
    "an entry": ({"fixed": {"transmat": [[nan, 0.3, nan], [nan] * 3, [0, nan, nan]]}}, 4),
    "a row": ({"fixed": {"transmat": [[nan] * 3, [nan] * 3, [0.1, 0.1, 0.8]]}}, 4),
    "rows": ({"tied": {"transmat": [0, 0, 1]}}, 4),
    "staying": ({"tied": {"transmat": np.eye(3, dtype=int) - 1}}, 4),
    "leaving": ({"tied": {"transmat": 1 - np.eye(3, dtype=int)}}, 1),
    "symmetric": ({"tied": {"transmat": [[-1, 0, 1], [0, -1, 2], [1, 2, -1]]}}, 3),
}


@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_transitions(name, stationary):
    (settings, n_free), X = CHAINS[name], CASES["poisson"].draw(600)[0]
    model = fasthmm.PoissonHMM(3, stationary=stationary, random_state=0, **settings).fit(X)
    assert model.n_parameters() == 6 + n_free + 2 * (not stationary)
    matrix = model.transmat_
    assert_allclose(matrix.sum(axis=1), 1, 1e-12)
    for fixed in map(np.array, settings.get("fixed", {}).values()):
        assert_array_equal(matrix[fixed == fixed], fixed[fixed == fixed])
    for labels in map(np.array, settings.get("tied", {}).values()):
        assert all(not np.ptp(matrix[labels == n], axis=0).any() for n in range(labels.max() + 1))
    assert room_to_climb(model, X) < 2e-3
    assert not model.uncertainty(X).problems


@pytest.mark.parametrize("seed", range(20))
def test_the_basis_spans_all_that_keeps_ties_and_sums(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(-1, rng.integers(2, 30), 12)
    groups = np.tile(groups[:4], 3) if seed % 4 == 0 else groups
    leads, moved, by, rates = basis(groups, rng.dirichlet(np.ones(4), 3), "simplex")
    table = np.zeros((12, len(leads)))
    table[moved, by] = rates
    eye, pairs = np.eye(12), np.argwhere(groups == groups[:, None])
    laws = np.vstack(
        [np.eye(3).repeat(4, 1), eye[groups == HELD], eye[pairs[:, 0]] - eye[pairs[:, 1]]]
    )
    assert_allclose(laws @ table, 0, atol=1e-12)
    assert_allclose(table[leads], np.eye(len(leads)))
    assert len(leads) == 12 - np.linalg.matrix_rank(laws)


def test_known_states_give_closed_forms():
    X, states = regimes()
    model = fasthmm.GaussianHMM(2, fixed={"means": [0.5, nan]}, tied={"covars": True})
    means = model.fit(X, states=states).means_
    assert_allclose(means.ravel(), [0.5, X[states == 1].mean()], 1e-7)
    assert_allclose(model.covars_.ravel(), np.mean((X - means[states]) ** 2), 1e-6)
    errors = model.uncertainty(X, states=states).standard_errors
    assert errors["means"][0, 0] == 0
    assert_allclose(errors["covars"], model.covars_ * (2 / len(X)) ** 0.5, 1e-3)


def test_a_tie_of_full_covariances_is_the_tied_type():
    X = CASES["gaussian-tied"].draw(500)[0]
    tied = fasthmm.GaussianHMM(3, "full", tied={"covars": True}, random_state=0).fit(X)
    typed = fasthmm.GaussianHMM(3, "tied", random_state=0).fit(X)
    assert_allclose(tied.covars_, typed.covars_, 1e-4)
    assert tied.n_parameters() == typed.n_parameters()
    errors = [each.uncertainty(X).standard_errors["covars"] for each in (tied, typed)]
    assert_allclose(*errors, 1e-3)


def test_zero_covariances_are_the_diagonal_type():
    X, fixed = CASES["gaussian-full"].draw(500)[0], {"covars": [[nan, 0], [nan, nan]]}
    held = fasthmm.GaussianHMM(3, "full", fixed=fixed, random_state=0).fit(X)
    assert_allclose(held.covars_, fasthmm.GaussianHMM(3, random_state=0).fit(X).covars_, 1e-4)


@pytest.mark.parametrize("seed", [0, 1, 5, 8])
@pytest.mark.parametrize("n_states", [3, 6])
def test_the_search_puts_each_state_in_its_place(n_states, seed):
    rng = np.random.default_rng(seed)
    means, variances = 5.0 * rng.permutation(n_states), np.r_[0.2, 0.2, [1.0] * (n_states - 2)]
    truth = HMM(n_states, Gaussian(means[:, None], variances[:, None]))
    truth.startprob_ = np.full(n_states, 1 / n_states)
    truth.transmat_ = 0.8 * np.eye(n_states) + 0.2 / n_states
    X, fixed = truth.sample(1500, seed)[0], np.r_[[nan] * (n_states - 1), means[-1]]
    settings = {"fixed": {"means": fixed}, "tied": {"covars": [0, 0] + [1] * (n_states - 2)}}
    model = fasthmm.GaussianHMM(n_states, random_state=seed, **settings).fit(X)
    assert model.score(X) > truth.score(X)
    expected = [*sorted(means[:2]), *sorted(means[2:-1]), means[-1]]
    assert_allclose(model.means_.ravel(), expected, atol=0.3)


def test_slopes_of_transitions():
    X, z = driven()
    z = np.hstack([z + 50, np.random.default_rng(1).normal(size=z.shape)])
    labels = np.broadcast_to([-1, 0, -1], (2, 2, 3))
    settings = {"fixed": {"transition_coefs": [nan, nan, 0]}, "random_state": 0}
    model = HMM(2, Gaussian(), **settings).fit(X, covariates=z)
    smaller = HMM(2, Gaussian(), random_state=0).fit(X, covariates=z[:, :1])
    assert model.score(X, covariates=z) == pytest.approx(
        smaller.score(X, covariates=z[:, :1]), abs=2e-3
    )
    assert model.n_parameters() == smaller.n_parameters()
    model.set_params(tied={"transition_coefs": labels}).fit(X, covariates=z)
    assert model.transition_coefs_[0, 1, 1] == model.transition_coefs_[1, 0, 1]
    assert model.n_parameters() == smaller.n_parameters() - 1
    assert not model.uncertainty(X, covariates=z).problems
    assert model.score(X, covariates=z) > HMM(2, Gaussian(), random_state=0).fit(X).score(X) - 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_a_shared_slope_is_found_wherever_the_covariate_lies(seed):
    rng = np.random.default_rng(seed)
    dose, states = rng.normal(size=400), np.arange(400) // 25 % 2
    X = rng.normal(1.5 * states + (0.4 + 0.3 * seed * states) * dose, 0.5)
    model = HMM(
        2, Regression(Gaussian(), [0]), tied={"coefficients": [[[-1, 0]]]}, random_state=seed
    )
    near, far = (model.fit(X, covariates=z).score(X, covariates=z) for z in (dose, dose + 2000))
    assert far == pytest.approx(near, abs=1e-2)


@pytest.mark.parametrize(
    "settings",
    [{"tied": {"rates": [[-1, 0], [0, -1]]}}, {"fixed": {"rates": [[nan, 0.3], [nan] * 2]}}],
)
def test_rates_in_continuous_time(settings):
    X, times = regimes()[0], np.random.default_rng(0).exponential(size=600).cumsum()
    model = HMM(2, Gaussian(), transitions=ContinuousTime(0), random_state=0, **settings)
    rates = model.fit(X, covariates=times).transitions_.rates
    assert rates[0, 1] == (rates[1, 0] if "tied" in settings else 0.3) and model.n_parameters() == 6
    assert room_to_climb(model, X, covariates=times) < 2e-3
    errors = model.uncertainty(X, covariates=times).standard_errors["rates"]
    assert errors[1, 0] > 0 and errors[0, 1] == (errors[1, 0] if "tied" in settings else 0)


@needs_data
def test_elk_that_turn_back():
    elk = pd.read_csv(DATA / "elk.csv")
    X, lengths = elk[["step_km", "angle"]], elk.groupby("ID", sort=False).size()
    family = Independent({"step_km": Gamma(zero_mass=True), "angle": VonMises()})
    model = HMM(2, family, fixed={"angle.means": [[0], [np.pi]]}, random_state=0).fit(X, lengths)
    steps = model.emission_.values()["step_km.means"].ravel()
    assert steps[0] > 5 * steps[1] and room_to_climb(model, X, lengths) < 2e-3


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_units_do_not_matter(unit):
    X = regimes()[0]
    fits = [
        fasthmm.GaussianHMM(2, fixed={"means": [nan, 2.5 * each]}, random_state=0).fit(X * each)
        for each in (1, unit)
    ]
    assert_allclose(fits[1].covars_ / unit**2, fits[0].covars_, 1e-3)


@pytest.mark.parametrize("kind", ["diag", "full"])
def test_the_floor_of_heavy_tails_holds(kind):
    X = np.r_[np.zeros(50), np.random.default_rng(0).normal(5, 1, 100)]
    family = StudentT(covariance_type=kind, min_covar=0.01)
    model = HMM(2, family, fixed={"locations": [nan, 4]}, random_state=0).fit(X)
    assert model.emission_.dispersions.min() == pytest.approx(0.01)


@pytest.mark.parametrize("name", ["gamma", "weibull", "von-mises"])
def test_caps_hold(name):
    X = np.r_[np.full(50, 0.5), np.random.default_rng(0).uniform(1, 3, 100)]
    family, states = CASES[name].blank(), np.repeat([0, 1], [50, 100])
    plain = HMM(2, family).fit(X, states=states)
    key, value = next(iter(plain.emission_.values().items()))
    held = HMM(2, family, fixed={key: [nan, 1.1 * value[1, 0]]}).fit(X, states=states)
    assert held.score(X[:50]) == pytest.approx(plain.score(X[:50]), abs=1)


def test_floors_hold():
    X = np.r_[np.zeros(50), np.random.default_rng(0).normal(5, 1, 100)]
    model = fasthmm.GaussianHMM(2, min_covar=0.01, fixed={"means": [nan, 4]}, random_state=0)
    assert_allclose(model.fit(X).covars_.ravel(), [0.01, np.mean((X[50:] - 4) ** 2)], 1e-3)
    assert model.uncertainty(X).on_boundary["covars"].ravel().tolist() == [True, False]


def test_sparse_and_left_to_right_models():
    X, lengths = np.tile(np.repeat([0.0, 5, 10], 8), 20), [24] * 20
    X += np.random.default_rng(0).normal(size=len(X))
    labels = np.diag([1, 1, 0]) - 1
    model = fasthmm.left_to_right(HMM(3, Gaussian(), tied={"transmat": labels}, random_state=0))
    matrix = model.fit(X, lengths).transmat_
    assert matrix[0, 0] == matrix[1, 1] == pytest.approx(7 / 8, abs=0.01)
    assert model.n_parameters() == 7
    model = HMM(3, model.emission_, tied={"transmat": labels}, init_params="s")
    model.transmat_ = sparse.csr_array(np.eye(3) * [0.5, 0.6, 1] + np.diag([0.5, 0.4], 1))
    assert_allclose(model.fit(X, lengths).transmat_.toarray(), matrix, atol=1e-3)


SETTINGS = {"fixed": {"means": [[nan], [3.0]], "startprob": [1e-9, nan]}, "tied": {"covars": True}}


def assert_obeys(model):
    assert model.means_[1, 0] == 3 and model.startprob_[0] == 1e-9
    assert model.covars_[0] == model.covars_[1] and model.n_parameters() == 4


def test_the_settings_travel(tmp_path):
    X = regimes()[0]
    model = fasthmm.GaussianHMM(2, random_state=0, **SETTINGS).fit(X)
    model.save(tmp_path / "model.hmm")
    copies = [fasthmm.load(tmp_path / "model.hmm"), pickle.loads(pickle.dumps(model))]
    copies += [clone(model).fit(X), *fasthmm.fit_many(model, [X])]
    for each in copies:
        assert_obeys(each)
        assert each.score(X) == model.score(X)
    assert_obeys(clone(model).set_params(n_iter=0).fit(X))
    drawn = model.uncertainty(X, method="bootstrap", n_replicates=30, random_state=0)
    plain = model.uncertainty(X).standard_errors
    assert_allclose(drawn.standard_errors["means"], plain["means"], 0.4)


def test_batches_and_bags():
    pieces = np.split(regimes(4000)[0], 20)
    whole = fasthmm.GaussianHMM(2, random_state=0, **SETTINGS).fit(pieces)
    online = clone(whole)
    for piece in pieces:
        assert_obeys(online.partial_fit(piece))
    assert_allclose(online.covars_, whole.covars_, 0.1)
    with dask.config.set(scheduler="synchronous"):
        remote = clone(whole).fit(dask.bag.from_sequence(pieces, npartitions=2))
    assert_obeys(remote)
    assert_allclose(remote.covars_, whole.covars_, 1e-3)


def test_a_custom_family_keeps_no_rows_after_its_fit():
    X = CASES["custom"].draw(300)[0]
    model = HMM(3, CASES["custom"].blank(), tied={"rates": [0, 0, 1]}, random_state=0).fit(X)
    assert vars(model.emission_).keys() == {"rates"}
    with pytest.raises(ValueError, match="partial_fit cannot fix or tie"):
        model.partial_fit(X)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fixed": {"means_": 0}}, "names 'means_'.*'startprob', 'transmat', 'means', 'covars'"),
        ({"tied": ["covars"]}, "must be a dict"),
        ({"fixed": {"means": True}}, "must hold the values"),
        ({"fixed": {"means": [1, 2, 3]}}, "does not fit"),
        ({"fixed": {"means": pd.DataFrame({"x": [0, 1]})}}, "is a frame"),
        ({"fixed": {"means": np.inf}}, "must be finite"),
        ({"fixed": {"covars": [-1, nan]}}, "no covars can be.*positive"),
        ({"fixed": {"transmat": [0.5, nan]}}, "either axis"),
        ({"fixed": {"transmat": [[0.7, 0.7], [nan, nan]]}}, "row 0 would sum to 1.4"),
        ({"fixed": {"startprob": [1.2, nan]}}, "from 0 to 1"),
        ({"tied": {"covars": [0.5, 1]}}, "must be True, or integers of shape"),
        ({"fixed": {"means": [0, 1]}, "tied": {"means": True}}, "both 0.0 and 1.0"),
        (
            {
                "fixed": {"transmat": [[0.2, nan], [nan, nan]]},
                "tied": {"transmat": [[0, 0], [1, 2]]},
            },
            "would sum to 0.4",
        ),
    ],
)
def test_refusals(settings, message):
    model = fasthmm.GaussianHMM(2, **settings)
    with pytest.raises(ValueError, match=message):
        model.fit(regimes()[0])
    assert not hasattr(model, "means_")


def test_other_refusals():
    X, z = driven()
    with pytest.raises(ValueError, match="no parameters of this model"):
        HMM(2, Gaussian(), tied={"transmat": True}).fit(X, covariates=z)
    with pytest.raises(ValueError, match="no covars can be"):
        fasthmm.GaussianHMM(1, "full", fixed={"covars": [[1, 2], [2, 1]]}).fit(np.hstack([X, z]))
    with pytest.raises(ValueError, match="not as fixed and tied ask"):
        fasthmm.GaussianHMM(2).fit(X).set_params(tied={"covars": True}).uncertainty(X)
    variational = fasthmm.VariationalGaussianHMM(2)
    variational.tied = {"covars": True}
    with pytest.raises(ValueError, match="maximum-likelihood"):
        variational.fit(X)

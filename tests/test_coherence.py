"""What must hold for every emission family."""

import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fasthmm
from fasthmm import HMM, emissions
from tests import oracles
from tests.families import CASES, START, TRANSMAT, Exponential, model_of

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
with_and_without_gaps = pytest.mark.parametrize("gaps", [False, True], ids=["complete", "gaps"])


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


def stepped(case, n_iter, *data, n_jobs=None, **known):
    """The model after plain EM steps from the truth."""
    model = case.model(init_params="", n_iter=n_iter, tol=-np.inf, n_jobs=n_jobs)
    return model.fit(*data, **known)


def parameters(model):
    return {"start": model.startprob_, "transmat": model.transmat_} | model.emission_.values()


def assert_same(one, other, tolerance):
    for name, value in parameters(one).items():
        assert_allclose(value, parameters(other)[name], tolerance, tolerance, err_msg=name)


def test_every_family_is_in_the_table():
    tested = {type(case.family) for case in CASES.values()} - {Exponential}
    exported = {getattr(emissions, name) for name in emissions.__all__}
    tested.add(emissions.Regression)  # It needs covariates, and has test_regression.py.
    assert tested == exported - {emissions.Emission, emissions.CustomEmission}


@with_and_without_gaps
def test_inference_equals_path_enumeration(case, gaps):
    model, skip = case.model(), case.family.n_lags
    X, _ = case.draw(6 + skip, gaps=gaps)
    densities = case.log_density(case.family, X.astype(float))[skip:]
    expected = oracles.enumerate_paths(START, TRANSMAT, densities)
    assert_allclose(model.score(X), expected.log_likelihood, 1e-12)
    assert_allclose(model.predict_proba(X)[skip:], expected.posteriors, atol=1e-12)
    assert_allclose(model.decode(X)[0], expected.best_log_prob, 1e-12)


@with_and_without_gaps
def test_viterbi_score_is_the_joint_density(case, gaps):
    (X, _), skip = case.draw(100, gaps=gaps), case.family.n_lags
    log_prob, path = case.model().decode(X)
    densities = case.log_density(case.family, X.astype(float))[skip:]
    assert_allclose(log_prob, oracles.path_log_prob(START, TRANSMAT, densities, path[skip:]), 1e-12)


def test_last_filter_is_last_smoother(case):
    model, (X, _), lengths = case.model(), case.draw(700, gaps=True), [400, 5, 295]
    last = np.cumsum(lengths) - 1
    assert_allclose(model.filter(X, lengths)[last], model.predict_proba(X, lengths)[last], 0, 1e-12)


def test_sequences_are_independent(case):
    model, (X, _) = case.model(), case.draw(600, gaps=True)
    each = [model.score(part) for part in np.split(X, [3, 450])]
    assert_allclose(model.score_sequences(X, [3, 447, 150]), each, 1e-12)


@with_and_without_gaps
def test_em_never_falls(case, gaps):
    X, _ = case.draw(300, gaps=gaps)
    model = HMM(3, case.blank(), n_iter=0, n_init=1, random_state=0).fit(X[:60])
    model.set_params(init_params="", n_iter=1)
    model.startprob_, model.transmat_ = START, np.full((3, 3), 1 / 3)
    model.emission_ = case.family.with_values(
        {
            name: (value + model.emission_.values()[name]) / 2
            for name, value in case.family.values().items()
        }
    )
    scores = [model.score(X)] + [model.fit(X).score(X) for _ in range(25)]
    assert np.diff(scores).min() > -1e-9
    assert scores[-1] > scores[0] + 10


def test_missing_rows_at_the_end_change_nothing(case):
    X, _ = case.draw(200)
    padded = np.vstack([X, np.full((9, X.shape[1]), np.nan)])
    assert_allclose(case.model().score(padded), case.model().score(X), 1e-12)
    one, other = (stepped(case, 1, data).emission_.values() for data in (X, padded))
    for name, value in one.items():
        assert_allclose(other[name], value, 1e-8, 1e-10, err_msg=name)


@with_and_without_gaps
def test_the_fit_to_known_states_is_a_maximum(case, gaps):
    """Nudging any one parameter lowers the joint density, as SciPy computes it."""
    (X, states), skip = case.draw(150, gaps=gaps), case.family.n_lags
    model = case.model(init_params="", tol=1e-11, n_iter=3000).fit(X, states=states)
    counts = np.zeros((3, 3))
    np.add.at(counts, (states[skip:-1], states[skip + 1 :]), 1)
    assert_allclose(model.transmat_, counts / counts.sum(axis=1, keepdims=True), atol=1e-12)

    def joint(family):
        return case.log_density(family, X.astype(float))[np.arange(len(X)), states].sum()

    family, rng = model.emission_, np.random.default_rng(0)
    best = joint(family)
    for parameter in family.parameters():
        value = family.values()[parameter.name]
        nudge = 1e-3 * rng.normal(size=value.shape)
        for sign in (1, -1):
            moved = value * (1 + sign * nudge)
            if parameter.domain == "simplex":
                moved /= moved.sum(axis=-1, keepdims=True)
            elif parameter.domain == "covariance":
                moved = (moved + moved.swapaxes(-1, -2)) / 2
            elif parameter.domain == "probability":
                moved = np.minimum(moved, 1)
            assert joint(family.with_values({parameter.name: moved})) < best + 1e-6, parameter.name


def test_a_few_labels_name_the_states(case):
    X, states = case.draw(900)
    labels = np.where(np.arange(len(X)) % 10 == 0, states, -1)
    model = HMM(3, case.blank(), random_state=0).fit(X, states=labels)
    assert (model.predict(X) == case.model().predict(X)).mean() > 0.9


def test_weights_equal_repetition(case):
    a, b, c = np.split(case.draw(300, gaps=True)[0], 3)
    weighted = stepped(case, 2, [a, b, c], sample_weight=[3, 0, 1])
    assert_same(weighted, stepped(case, 2, [a, a, a, c]), 1e-7)


def test_a_state_without_weight_keeps_its_values(case):
    X, states = case.draw(200)
    fitted = stepped(case, 1, X, states=np.minimum(states, 1)).emission_
    old, new = case.family.values(), fitted.values()
    names = [parameter.name for parameter in fitted.parameters() if parameter.state_axes]
    for name in names:
        assert_array_equal(new[name][2], old[name][2], name)
    assert any((new[name][1] != old[name][1]).any() for name in names)


def test_a_default_fit_recovers_the_model_of_a_sample(case):
    X, _ = case.draw(4000)
    truth, model = case.model(), HMM(3, case.blank(), random_state=0).fit(X)
    # Twice the gain is χ² with as many degrees of freedom as there are parameters.
    assert 0 < model.score(X) - truth.score(X) < 1.2 * model.n_parameters()
    paths = truth.predict(X), model.predict(X)
    orders = map(np.array, itertools.permutations(range(3)))
    order = max(orders, key=lambda order: (order[paths[0]] == paths[1]).sum())
    assert_allclose(model.transmat_[np.ix_(order, order)], TRANSMAT, atol=0.06)


def test_threads_change_no_bit(case):
    X, _ = case.draw(60_000, gaps=True)
    one, three = (stepped(case, 1, X, n_jobs=n_jobs) for n_jobs in (1, 3))
    assert_same(one, three, 0)
    assert_array_equal(one.predict_proba(X), three.predict_proba(X))


def test_dtype_and_order_change_no_bit(case):
    X = case.draw(100)[0].astype(np.float32)
    assert case.model().score(np.asfortranarray(X)) == case.model().score(X.astype(float))


def test_forecast_agrees_with_samples(case):
    model, (X, _) = case.model(), case.draw(50)
    forecast = model.forecast(X, steps=80, quantiles=None)
    assert_allclose(forecast.states[0], model.filter(X)[-1] @ TRANSMAT, atol=1e-12)
    assert_allclose(forecast.states[-1], model.get_stationary_distribution(), atol=1e-8)
    if all(parameter.domain != "angle" for parameter in case.family.parameters()):
        draws = case.draw(50_000)[0]
        assert np.all(abs(forecast.mean[-1] - draws.mean(axis=0)) < 0.1 * draws.std(axis=0))


def test_cdf_agrees_with_samples(case):
    if isinstance(case.family, emissions.Categorical | emissions.Autoregressive):
        pytest.skip("the family has no distribution function of the state alone")
    (X, states), family = case.draw(30_000), case.family.checked(3)
    points = np.vstack([X[:8], np.full((2, X.shape[1]), [[-1e300], [1e300]])])
    shares = [(X[states == k] <= points[:, None]).mean(axis=1) for k in range(3)]
    with np.errstate(over="ignore"):
        assert_allclose(family.cdf(points), np.stack(shares, axis=1), atol=0.025)


def test_copies_give_the_same_answers(case, tmp_path):
    X, _ = case.draw(200, gaps=True)
    model = stepped(case, 2, X)
    copies = [pickle.loads(pickle.dumps(model))]
    if not isinstance(case.family, Exponential):
        model.save(tmp_path / "model")
        copies.append(fasthmm.load(tmp_path / "model"))
    for copy in copies:
        assert_same(copy, model, 0)
        assert copy.score(X) == model.score(X)
        assert_array_equal(copy.sample(5, random_state=0)[0], model.sample(5, random_state=0)[0])
        assert copy.fit(X).score(X) > case.model().score(X)


def test_a_clone_repeats_the_fit(case):
    X, _ = case.draw(100)
    model = HMM(2, case.blank(), random_state=0, n_init=1, n_iter=5).fit(X)
    assert_same(clone(model).fit(X), model, 0)


AWKWARD = {
    "constant": lambda X: np.repeat(X[:1], 40, axis=0),
    "tied": lambda X: np.vstack([np.repeat(X[:1], 30, axis=0), X]),
    "two values": lambda X: np.repeat(X[:2], 20, axis=0),
    "fewer rows than states": lambda X: X[:2],
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("spoil", AWKWARD)
def test_awkward_data_gives_a_valid_model(case, spoil):
    X = AWKWARD[spoil](case.draw(30)[0])
    model = HMM(3, case.blank(), random_state=0, n_iter=30).fit(X)
    assert all(np.isfinite(value).all() for value in parameters(model).values())
    assert np.isfinite(model.score(X))
    assert_allclose(model.predict_proba(X).sum(axis=1), 1)


def test_another_width_is_refused(case):
    X, _ = case.draw(10)
    with pytest.raises(ValueError, match="column"):
        model_of(case.family).score(np.hstack([X, X]))

"""Chains in continuous time, against SciPy's matrix exponential, enumeration and msm."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special
from sklearn.base import clone

import fasthmm
from fasthmm import HMM
from fasthmm._fit.em import EM, Run
from fasthmm.emissions import Bernoulli, Categorical, Gaussian, Independent
from fasthmm.transitions import ContinuousTime
from tests import oracles

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

DATA = Path(__file__).parents[2] / "shared" / "data"
RATES = np.array([[0, 0.5, 0.1], [0.3, 0, 0.4], [0.2, 0.6, 0]])
MORTAL = RATES * [[1], [1], [0]]
SLOPES = np.random.default_rng(0).normal(0, 0.4, (3, 3, 2))
TABLE = np.array([[0.8, 0.2, 0], [0.3, 0.7, 0], [0, 0, 1]])


def generator(rates):
    return rates - np.diag(rates.sum(axis=1))


def visits(n_rows, seed=0, scale=1.0):
    rng = np.random.default_rng(seed)
    columns = {"a": rng.normal(size=n_rows), "b": rng.random(n_rows) < 0.4}
    return pd.DataFrame({"time": rng.exponential(scale, n_rows).cumsum(), **columns})


def known(rates=RATES, varies=False, exact=(), emission=None, **settings):
    more = {"on": ["a", "b"], "rate_slopes": SLOPES} if varies else {}
    emission = emission or Gaussian([[0.0], [2.0], [4.0]], np.ones((3, 1)))
    chain = ContinuousTime(rates=rates, exact=exact, **more)
    model = HMM(3, emission, transitions=chain, init_params="", random_state=0, **settings)
    model.startprob_ = [0.6, 0.4, 0]
    return model


def naive_matrices(rates, frame, varies=False, exact=()):
    stack = [np.eye(3)]
    for gap, left in zip(np.diff(frame.time), frame[["a", "b"]].to_numpy(float), strict=False):
        own = rates * np.exp(SLOPES @ left * varies)
        stack.append(matrix := linalg.expm(generator(own) * gap).clip(0))
        for state in exact:
            matrix[:state, state] = (matrix @ own)[:state, state]
    return np.array(stack)


@pytest.mark.parametrize("n_states", [1, 2, 3, 5, 9])
def test_matrices_are_exponentials(n_states):
    rng, gaps = np.random.default_rng(n_states), [0, 1e-12, 0.01, 0.7, 3, 40, 1000]
    rates = rng.exponential(size=(n_states, n_states)) * (rng.random((n_states, n_states)) < 0.7)
    np.fill_diagonal(rates, 0)
    found = ContinuousTime(rates=generator(rates)).matrix(gaps)
    assert_allclose(found, [linalg.expm(generator(rates) * gap) for gap in gaps], atol=1e-12)
    assert_array_equal(found[0], np.eye(n_states))


@pytest.mark.parametrize("gap", [1e-20, 1e-3, 1.0, 4.0, 300.0])
def test_each_entry_of_a_defective_chain_has_all_its_digits(gap):
    jumps = np.arange(5)
    poisson = np.exp(-gap) * gap**jumps / special.factorial(jumps)
    row = ContinuousTime(rates=np.eye(6, k=1)).matrix(gap)[0]
    assert_allclose(row, [*poisson, special.gammainc(5, gap)], rtol=1e-12)


@pytest.mark.parametrize("fast", [1e3, 1e9, 1e30])
def test_a_stiff_chain_keeps_its_slow_rate(fast):
    row = ContinuousTime(rates=[[0, 1, 0], [0, 0, fast], [0, 0, 0]]).matrix(2)[0]
    passing = np.exp(-2) / (fast - 1)
    assert_allclose(row, [np.exp(-2), passing, 1 - np.exp(-2) - passing], rtol=1e-12)


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("exact", [(), (2,)])
def test_inference_agrees_with_path_enumeration(varies, exact):
    model, frame = known(MORTAL, varies, exact, Categorical(TABLE)), visits(7)
    X, frame.loc[3, "time"] = [0, 1, 0, 0, 1, 2, 2], frame.time[2]
    stack = naive_matrices(MORTAL, frame, varies, exact)
    with np.errstate(divide="ignore"):
        truth = oracles.enumerate_paths(np.array(model.startprob_), stack, np.log(TABLE.T[X]))
    assert model.score(X, covariates=frame) == pytest.approx(truth.log_likelihood, rel=1e-12)
    assert_allclose(model.predict_proba(X, covariates=frame), truth.posteriors, atol=1e-12)
    assert_array_equal(model.predict(X, covariates=frame), truth.paths[truth.log_probs.argmax()])
    stream = model.stream(lag=2)
    for t in range(7):
        stream.update(X[t], frame.iloc[t].to_dict())
    assert stream.log_likelihood == pytest.approx(truth.log_likelihood, rel=1e-12)
    assert_allclose(stream.smoothed, truth.posteriors[4], atol=1e-12)
    past = {"X": X[:4], "covariates": frame[:4]}
    forecast = model.forecast(**past, steps=1, future_covariates=frame[4:5])
    expected = model.filter(**past)[-1] @ naive_matrices(MORTAL, frame, varies)[4]
    assert_allclose(forecast.states[0], expected, rtol=1e-12)


def test_a_marked_row_is_an_entry_and_a_missing_row_is_none():
    frame = visits(5).assign(died=[0, 0, 0, 0, 1])
    shown, marked = (known(MORTAL, False, e, Categorical(TABLE)) for e in ([2], {2: "died"}))
    expected = marked.score([0, 1, 0, np.nan, np.nan], covariates=frame)
    assert shown.score([0, 1, 0, np.nan, 2], covariates=frame) == pytest.approx(expected, rel=1e-13)
    alive = sum(shown.score([0, 1, 0, x], covariates=frame[:4]) * np.eye(2)[x] for x in (0, 1))
    assert shown.score([0, 1, 0, np.nan], covariates=frame[:4]) == pytest.approx(
        special.logsumexp(alive)
    )


def prepared(varies, exact, scale=1.0):
    frame, lengths = visits(600, scale=scale), [6] * 100
    rates = MORTAL / scale**0.9 if exact else RATES
    truth = known(rates, varies)
    X, path = (
        np.concatenate(each)
        for each in zip(
            *(truth.sample(6, at, covariates=frame[at : at + 6]) for at in range(0, 600, 6)),
            strict=True,
        )
    )
    model, weights = known(1.3 * rates, varies, exact), np.linspace(1, 2, 100)
    fit, source = model._prepare(X, lengths, frame.assign(died=path == 2), None, weights)
    return fit.template, source


@pytest.mark.parametrize("scale", [1.0, 50.0])
@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("exact", [(), {2: "died"}])
def test_the_gradient_of_q_is_that_of_the_likelihood(varies, exact, scale):
    model, source = prepared(varies, exact, scale)
    sums = source.expect(model)
    gradient, values = model.transitions.q_function(sums.transitions)[1], model.values()
    for name in gradient.keys() - {"baseline"}:
        direction = np.random.default_rng(0).normal(size=values[name].shape) * values[name]
        direction *= ~model.transitions.held_entries()[name]
        moved = [model.with_values({name: values[name] + h * direction}) for h in (1e-6, -1e-6)]
        likelihoods = [source.expect(each).log_likelihood for each in moved]
        q_values = [each.transitions.q_function(sums.transitions)[0] for each in moved]
        for up, down in likelihoods, q_values:
            slope = (gradient[name] * direction).sum()
            assert (up - down) / 2e-6 == pytest.approx(slope, rel=1e-5, abs=1e-4)


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("exact", [(), {2: "died"}])
def test_em_never_falls_and_replays_are_steps(varies, exact):
    model, source = prepared(varies, exact)
    em = EM(model, source, set(model.values()))
    replayed, plain = (
        Run(model, em, accelerated=False),
        Run(model, em, accelerated=False, n_steps=0),
    )
    for run in plain, replayed:
        run.advance(12)
    assert bool(em.steps.recorded) != varies
    assert_array_equal(replayed.history, plain.history)
    assert np.diff(plain.history).min() > 0


def default(chain=None, **settings):
    return HMM(3, Gaussian(), transitions=chain or ContinuousTime(), random_state=0, **settings)


@pytest.mark.parametrize("varies", [False, True])
def test_a_default_fit_beats_the_truth_for_any_thread_count(varies, tmp_path):
    truth, frame = known(RATES / 2, varies), visits(8000)
    X, chain = truth.sample(8000, covariates=frame)[0], ContinuousTime(on=["a", "b"] * varies)
    one, two = (default(chain, n_jobs=n, n_init=2).fit(X, covariates=frame) for n in (1, 2))
    assert_array_equal(one.transitions_.rates, two.transitions_.rates)
    assert 0 < one.score(X, covariates=frame) - truth.score(X, covariates=frame) < 30
    errors = one.uncertainty(X, covariates=frame)
    found = errors.of(lambda model: model.transitions_.matrix(1, [0, 0] if varies else None))
    assert (abs(found[0] - linalg.expm(generator(RATES / 2))) < 4 * found[1]).all()
    assert_allclose(one.transitions_.rates.sum(axis=1), 0, atol=1e-15)
    assert one.n_parameters() == 2 + 6 + 6 * (1 + 2 * varies)
    one.save(tmp_path / "model")
    back = fasthmm.load(tmp_path / "model")
    assert back.bic(X, covariates=frame) == one.bic(X, covariates=frame)
    assert back.summary() == one.summary()
    assert "Rates per unit of 'time'" in one.summary()
    assert "Edited" not in one.summary()
    residuals = one.pseudo_residuals(X, covariates=frame)
    assert_allclose([residuals.mean(), residuals.std()], [0, 1], atol=0.03)


def test_neither_the_unit_nor_the_form_of_time_matters():
    frame = visits(500)
    X, minutes = known().sample(500, covariates=frame)[0], (frame.time * 1440).round().astype(int)
    days = default().fit(X, covariates=(in_days := pd.DataFrame({"time": minutes / 1440})))
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(minutes, "min")
    forms = [(dates, 1), (dates.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"), 1)]
    forms += [(dates - dates[0], 1), (dates.astype("M8[ns]").astype(int), 864e11)]
    for time, unit in [*forms, (minutes / 1440e9, 1e-9)]:
        model = known(RATES / unit)
        score = model.score(X, covariates=pd.DataFrame({"time": time}))
        assert score == pytest.approx(known().score(X, covariates=in_days), rel=1e-12)
    for unit in 4.0**-20, 4.0**20:  # These round nothing, so the whole search takes one course.
        model = default().fit(X, covariates=in_days * unit)
        assert_allclose(model.transitions_.rates * unit, days.transitions_.rates, rtol=1e-9)
    table = pl.DataFrame({"time": dates.to_numpy()})
    assert "Rates per day" in default().fit(X, covariates=table).summary()
    with pytest.raises(ValueError, match="has dates, but the model was fitted on numbers"):
        days.score(X, covariates=table)


@pytest.mark.parametrize("varies", [False, True])
def test_fixed_and_tied_rates_are_at_their_maximum(varies):
    frame, held = visits(1500), np.full((3, 3), np.nan)
    X, held[0, 2] = known(RATES / 2, varies).sample(1500, covariates=frame)[0], 0.05
    labels = [[0, 1, 2], [1, 3, 4], [5, 6, 7]]
    model = known(
        RATES / 2, varies, fixed={"rates": held}, tied={"rates": labels}, params="t", tol=1e-8
    )
    rates = model.fit(X, covariates=frame).transitions_.rates
    assert (rates[0, 2], rates[0, 1]) == (0.05, rates[1, 0])
    assert model.n_parameters() == 4 + 12 * varies
    best = model.score(X, covariates=frame)
    for factor in 0.99, 1.01:
        model.transitions_.rates = rates * np.where(np.equal(labels, 1), factor, 1)
        assert model.score(X, covariates=frame) < best


def test_the_bootstrap_agrees_with_the_information():
    frame, model = visits(1500), known(RATES / 2, params="t")
    X = model.sample(1500, covariates=frame)[0]
    found = [
        model.fit(X, covariates=frame)
        .uncertainty(X, covariates=frame, method=method, n_replicates=200)
        .standard_errors["rates"]
        for method in ("hessian", "bootstrap", "sandwich")
    ]
    assert_allclose(found[1:], [found[0]] * 2, rtol=0.35)


def test_stationary_shares_along_covariates():
    shares = known(varies=True).get_stationary_distribution(pd.DataFrame({"a": [0, 2], "b": 1}))
    for row, a in zip(shares, [0, 2], strict=True):
        assert_allclose(row @ generator(RATES * np.exp(SLOPES @ [a, 1])), 0, atol=1e-15)
    assert_allclose(known().get_stationary_distribution() @ generator(RATES), 0, atol=1e-15)


def test_fit_many_and_refits_keep_the_structure():
    frames, allowed = [visits(300, seed) for seed in (1, 2)], np.eye(3, k=1) + np.eye(3, k=-1)
    sets = [known(RATES * allowed).sample(300, covariates=frame)[0] for frame in frames]
    model = default(ContinuousTime(allowed=allowed))
    for each, X, frame in zip(
        fasthmm.fit_many(model, sets, covariates=frames), sets, frames, strict=True
    ):
        assert_array_equal(
            each.transitions_.rates, clone(model).fit(X, covariates=frame).transitions_.rates
        )
        each.set_params(init_params="").fit(sets[0][:200], covariates=frames[0][:200])
        assert each.transitions_.rates[0, 2] == each.transitions_.rates[2, 0] == 0
        assert each.n_parameters() == 2 + 6 + 4


def test_a_refit_may_change_the_transition_model_or_its_columns():
    frame = visits(300)
    X = known().sample(300, covariates=frame)[0]
    model = default(ContinuousTime(on="a")).fit(X, covariates=frame).set_params(init_params="")
    model.set_params(transitions__on="c").fit(X, covariates=frame.assign(c=frame.a / 2))
    assert model.transitions_.terms == ("c",)
    assert model.set_params(transitions=None).fit(X).transmat_.shape == (3, 3)


def test_memory_holds_no_matrix_for_each_row():
    n_rows, n_states = 400_000, 12  # Enough for the table to dwarf the largest window.
    emission = Gaussian(np.arange(n_states)[:, None], np.ones((n_states, 1)))
    chain = ContinuousTime(0, rates=np.full((n_states, n_states), 0.01))
    model = HMM(n_states, emission, transitions=chain, n_iter=1, n_init=1, random_state=0, n_jobs=1)
    X, time = np.random.default_rng(0).uniform(0, 11, n_rows), np.arange(n_rows) ** 1.01
    model.fit(X[:500], covariates=time[:500])
    tracemalloc.start()
    model.fit(X, covariates=time)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * n_rows * n_states**2 / 4


@pytest.mark.parametrize(
    ("settings", "time", "message"),
    [
        ({}, [0, 2, 1, 3], "never run backwards.* at row 2"),
        ({}, [0, None, 1, 3], "a time for every row"),
        ({}, list("abcd"), "numbers or dates"),
        ({}, [1, 1, 1, 1], "no time passes"),
        ({"time": "years"}, range(4), "needs the column 'years'"),
        ({"exact": [3]}, range(4), "states below 3"),
        ({"exact": [2], "allowed": np.ones((3, 3))}, range(4), "must be absorbing"),
        ({"exact": [2], "rates": RATES}, range(4), r"rates\[2, 0\] is 0.2"),
        ({"exact": [2]}, range(4), "leave it open which rows"),
        ({"exact": {2: "time"}}, range(4), "must hold Booleans"),
        ({"exact": {2: "time"}}, [1, 1, 1, 1], "cannot begin in an exact state"),
        ({"allowed": RATES}, range(4), "must hold Booleans"),
        ({"rates": -RATES}, range(4), "non-negative"),
        ({"rate_slopes": SLOPES}, range(4), "names no covariates"),
        ({"rate_slopes": SLOPES, "on": "time"}, range(4), "gives 1 columns"),
    ],
)
def test_bad_settings_and_times_are_refused(settings, time, message):
    emission = Categorical(np.full((3, 2), 0.5))
    model = HMM(3, emission, transitions=ContinuousTime(**settings), params="st")
    with pytest.raises(ValueError, match=message):
        model.fit([0, 1, 1, 0], covariates=pd.DataFrame({"time": time}))
    assert not hasattr(model, "transitions_")


def test_what_does_not_apply_is_refused():
    X, frame, mortal = [0.0, 1, 2, 1], visits(4), known(MORTAL, exact=[2])
    for message, call in {
        "covariates are required": lambda: known().score(X),
        "sampling takes the times": lambda: mortal.sample(4, covariates=frame),
        "pseudo_residuals takes the times": lambda: mortal.pseudo_residuals(X, covariates=frame),
        "transmat_prior does not apply": lambda: known(transmat_prior=2).fit(X, covariates=frame),
        "left_to_right does not": lambda: fasthmm.left_to_right(known()).fit(X, covariates=frame),
        "stationary=True": lambda: default(stationary=True).fit(X, covariates=frame),
        "never run backwards": lambda: known().forecast(
            X, steps=1, covariates=frame, future_covariates=frame[:1]
        ),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def patients(name, key):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is absent")
    frame = pd.read_csv(DATA / name)
    return frame, frame.groupby(key, sort=False).size().to_numpy()


CAV_ALLOWED = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [0, 0, 0, 1], [0, 0, 0, 0]], bool)
CAV_ERRORS = [[0.9, 0.1, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]]
# msm's -2 log-likelihoods at its start and maximum, and its rates with their intervals.
CAV = {
    (3,): (
        (4165.847118, 3933.737901),
        [0.089627, 0.041360, 0.25869, 0.033260, 0.30763],
        [0.07576, 0.03324, 0.19154, 0.00688, 0.24280],
        [0.10604, 0.05146, 0.34940, 0.16080, 0.38975],
    ),
    (): (
        (4371.572471, 3973.993125),
        [0.098571, 0.046739, 0.20126, 0.062142, 0.36715],
        [0.08427, 0.03823, 0.15240, 0.03254, 0.28293],
        [0.11530, 0.05715, 0.26580, 0.11866, 0.47644],
    ),
}


@pytest.mark.parametrize("exact", CAV)
def test_heart_transplants_as_in_msm(exact):
    frame, lengths = patients("cav.csv", "PTNUM")
    X, (deviances, rates, *intervals) = frame.state - 1.0, CAV[exact]
    data = {
        "X": X.mask(frame.firstobs == 1) if exact else X,
        "lengths": lengths,
        "covariates": frame,
    }
    chain, start = ContinuousTime("years", CAV_ALLOWED, exact), np.zeros((4, 4))
    model = HMM(4, Categorical(CAV_ERRORS), transitions=chain, init_params="te", random_state=0)
    model.startprob_, start[CAV_ALLOWED] = [1, 0, 0, 0], [0.148, 0.0171, 0.202, 0.081, 0.126]
    assert -2 * model.set_params(transitions__rates=start).score(**data) == pytest.approx(
        deviances[0], abs=1e-5
    )
    model.set_params(transitions__rates=None).fit(**data)
    assert -2 * model.score(**data) == pytest.approx(deviances[1], abs=1e-3)
    model.set_params(tol=1e-9).fit(**data)
    assert_allclose(model.transitions_.rates[CAV_ALLOWED], rates, rtol=2e-3)
    assert model.n_parameters() == 9
    found = model.uncertainty(**data).intervals()["rates"]
    assert_allclose([each[CAV_ALLOWED] for each in found], intervals, rtol=1e-2)


@pytest.mark.parametrize("form", ["marked", "emitted"])
@pytest.mark.parametrize("unit", [1.0, 1e-9, 1e9])
def test_lung_function_as_in_msm(form, unit):
    frame, lengths = patients("fev.csv", "ptnum")
    frame = frame.assign(died=frame.fev == 999, fev=frame.fev.replace(999, np.nan))
    frame["days"] = frame.days / unit
    X, emission, exact = frame.fev, Gaussian(), {2: "died"}
    if form == "emitted":
        X, exact = frame[["fev", "died"]], [2]
        emission = Independent({"fev": Gaussian(), "died": Bernoulli([[0], [0], [1]])})
    chain = ContinuousTime("days", np.triu(np.ones((3, 3))), exact)
    model = HMM(3, emission, transitions=chain, init_params="te", random_state=0)
    model.startprob_ = [1, 0, 0]
    score = model.fit(X, lengths, covariates=frame).score(X, lengths, covariates=frame)
    assert -2 * (score - frame.died.sum() * np.log(unit)) == pytest.approx(51815.812542, abs=1e-3)
    rates = model.transitions_.rates[np.triu_indices(3, 1)] / unit
    assert_allclose(1e4 * rates, [5.6538, 0.74286, 8.8784], rtol=3e-3)
    assert_allclose(model.emission_.mean()[:2, 0], [97.3572, 49.4230], rtol=1e-4)

"""Semi-Markov models, against all paths, a plain sum over stays, and the plain HMM."""

import itertools
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp, softmax
from sklearn.base import clone

import fasthmm
from fasthmm import HMM
from fasthmm._engine import stays
from fasthmm._fit.em import em_step
from fasthmm.emissions import Autoregressive, Categorical, Gaussian, NegativeBinomial, Poisson
from fasthmm.transitions import SemiMarkov

SWITCHES = np.array([[0, 0.7, 0.3], [0.4, 0, 0.6], [0.8, 0.2, 0]])
TABLE = [[0.2, 0, 0.5, 0.3], [0, 0.6, 0.3, 0.1], [0.7, 0.1, 0.1, 0.1]]
CASES = {
    "poisson": (Poisson([1.5, 4, 0.8]), None),
    "truncated": (Poisson([1.5, 4, 0.8]), 3),
    "negative binomial": (NegativeBinomial([2, 5, 1], [0.3, 4, 0.01]), None),
    "table": (Categorical(TABLE), None),
    "truncated table": (Categorical(TABLE), 3),
}
every_case = pytest.mark.parametrize("case", CASES)
either_start = pytest.mark.parametrize("stationary", [False, True])


def make(durations, limit=None, stationary=False, means=(0, 2, 4), **settings):
    emission = Gaussian(np.reshape(means, (3, 1)), [[1], [0.64], [2.25]])
    transitions = SemiMarkov(durations, limit, SWITCHES)
    model = HMM(3, emission, transitions=transitions, stationary=stationary, **settings)
    if not stationary:
        model.startprob_ = np.array([0.5, 0.3, 0.2])
    return model


def ingredients(model, x):
    """The log start, log-densities, and log terms of stays by how many of their ends are unseen."""
    part, n = model.transitions, np.arange(6000)
    family = part.durations.checked(3)
    with np.errstate(divide="ignore"):
        if isinstance(family, Poisson):
            logs = stats.poisson.logpmf(n, family.lambdas)
        elif isinstance(family, NegativeBinomial):
            size = 1 / family.dispersions
            logs = stats.nbinom.logpmf(n, size, size / (size + family.means))
        else:
            logs = np.log(
                np.pad(family.emissionprob, ((0, 0), (0, 6000 - family.emissionprob.shape[1])))
            )
    logs[:, part.max_duration or 6000 :] = -np.inf
    tables = [logs - logsumexp(logs, axis=1, keepdims=True)]
    for _ in range(2):
        tables.append(np.logaddexp.accumulate(tables[-1][:, ::-1], axis=1)[:, ::-1])
    if model.stationary:
        visits = np.linalg.matrix_power(SWITCHES, 500)[0]
        start = np.log(visits / (visits @ np.exp(tables[2][:, 0])))
    else:
        with np.errstate(divide="ignore"):
            start = np.log(model.startprob_)
    means, variances = (np.ravel(each) for each in model.emission.values().values())
    densities = stats.norm.logpdf(np.reshape(x, (-1, 1)), means, np.sqrt(variances))
    return start, np.nan_to_num(densities), np.array(tables)


def all_paths(model, x):
    start, densities, tables = ingredients(model, x)
    paths = np.array(list(itertools.product(range(3), repeat=len(x))))
    logs = start[paths[:, 0]] + densities[np.arange(len(x)), paths].sum(axis=1)
    age, order = np.zeros(len(paths), int), np.full(len(paths), int(model.stationary))
    for before, after in itertools.pairwise(paths.T):
        ends = before != after
        logs[ends] += tables[order, before, age][ends] + np.log(SWITCHES[before, after][ends])
        age, order = np.where(ends, 0, age + 1), np.where(ends, 0, order)
    return paths, logs + tables[order + 1, paths[:, -1], age]


def marginals(model, x):
    paths, logs = all_paths(model, x)
    return np.einsum("n,ntk->tk", softmax(logs), np.eye(3)[paths])


def over_all_stays(model, x, known=None, add=logsumexp):
    """The log-likelihood, or with `np.max` Viterbi's, with no stay left out."""
    start, densities, tables = ingredients(model, x)
    if known is not None:
        densities[known[0], np.arange(3) != known[1]] = -np.inf
    with np.errstate(divide="ignore"):
        switches, weights, entering = np.log(SWITCHES), np.empty((0, 3)), start
    for t, row in enumerate(densities):
        weights = np.vstack([weights, entering]) + row
        orders = (np.arange(t + 1) == 0) * model.stationary + (t == len(x) - 1) * 1
        leaving = add(weights + tables[orders, :, np.arange(t, -1, -1)], axis=0)
        entering = add(leaving[:, None] + switches, axis=0)
    return add(leaving)


def test_the_values_of_mhsmm():
    x = [-0.3, 0.4, 1.1, 2.3, 1.6, 3.2, 4.5, 2.9, 0.8, 1.2]
    table = stats.poisson.pmf(np.arange(60) - [[0], [1], [0]], [[1.5], [2], [0.8]])
    model = make(Categorical(table))
    assert_allclose(model.score(x), -16.20621913, atol=1e-8)
    log_prob, path = model.decode(x)
    assert_allclose(log_prob, -18.01111581, atol=1e-8)
    assert "".join(map(str, path)) == "0011112200"
    assert_allclose(model.predict_proba(x)[5], [0.000481, 0.633532, 0.365987], atol=1e-6)


@every_case
@either_start
@pytest.mark.parametrize("chunk", [2**20, 9])
def test_queries_agree_with_all_paths(case, stationary, chunk, monkeypatch):
    monkeypatch.setattr(stays, "CHUNK_ENTRIES", chunk)
    model, x = make(*CASES[case], stationary), np.random.default_rng(0).normal(2, 2, 7)
    x[4] = np.nan
    (paths, logs), posteriors = all_paths(model, x), marginals(model, x)
    best = np.argsort(-logs)[:5]
    assert_allclose(model.score(x), logsumexp(logs), rtol=1e-12)
    assert_allclose(model.predict_proba(x), posteriors, atol=1e-12)
    log_prob, path = model.decode(x)
    assert_allclose(log_prob, logs[best[0]], rtol=1e-12)
    assert_array_equal(path, paths[best[0]])
    log_prob, path = model.decode(x, algorithm="map")
    assert_allclose(log_prob, logs[(paths == path).all(axis=1)])
    log_probs, found = model.decode_nbest(x, n=5)
    assert_allclose(log_probs, logs[best])
    assert_array_equal(found, paths[best])
    assert_allclose(model.decode_nbest(x, n=3000)[0], -np.sort(-logs[logs > -np.inf]))
    drawn = model.sample_posterior(x, n_paths=5000, random_state=0) @ 3 ** np.arange(7)[::-1]
    assert_allclose(np.bincount(drawn, minlength=len(logs)) / 5000, softmax(logs), atol=0.025)
    assert logs[drawn].min() > -np.inf
    filtered = [marginals(model, x[: t + 1])[-1] for t in range(7)]
    assert_allclose(model.filter(x), filtered, atol=1e-12)
    ahead = marginals(model, [*x[:5], np.nan, np.nan])[-2:]
    assert_allclose(model.forecast(x[:5], steps=2).states, ahead, atol=1e-12)
    for cuts in range(8), (0, 2, 7):
        stream = model.stream(lag=2)
        for a, b in itertools.pairwise(cuts):
            stream = pickle.loads(pickle.dumps(stream))
            assert_allclose(stream.update(x[a:b, None]), filtered[a:b], atol=1e-12)
            assert_allclose(stream.recent, marginals(model, x[:b])[-3:], atol=1e-12)
        assert_allclose(stream.log_likelihood, logsumexp(logs))
    shares, without = stats.norm.cdf(x[2], [0, 2, 4], [1, 0.8, 1.5]), np.where(x == x[2], np.nan, x)
    for kind, n_seen in ("forecast", 3), ("ordinary", 7):
        expected = stats.norm.ppf(marginals(model, without[:n_seen])[2] @ shares)
        assert_allclose(model.pseudo_residuals(x, kind=kind)[2], expected)
    both = model.score_sequences(np.r_[x, x[:1], x[:4]], [7, 1, 4])
    assert_allclose(both, [logsumexp(all_paths(model, x[:n])[1]) for n in (7, 1, 4)])
    assert_allclose(model.predict_proba(np.r_[x[:4], x], [4, 7])[4:], posteriors, atol=1e-12)


@pytest.mark.parametrize(
    "durations",
    [
        Poisson([1.5, 40, 1000]),
        NegativeBinomial([2, 30, 9], [8, 1, 0.1]),
        Categorical(np.random.default_rng(0).dirichlet(np.full(70, 0.3), 3)),
    ],
    ids=["poisson", "negative binomial", "table"],
)
@pytest.mark.parametrize("apart", [1, 30])
@either_start
def test_no_stay_is_too_long_or_too_short(durations, apart, stationary, monkeypatch):
    monkeypatch.setattr(stays, "CHUNK_ENTRIES", 500)
    model = make(durations, None, stationary, means=apart * np.array([0, 2, 4]))
    states = np.repeat([1, 0, 2, 1, 2, 0], [30, 400, 2, 90, 40, 20])
    x = np.random.default_rng(1).normal(2 * apart * states)
    log_likelihood, posteriors = model.score_samples(x)
    assert_allclose([log_likelihood, model.score(x)], over_all_stays(model, x), rtol=1e-12)
    log_prob, path = model.decode(x)
    assert_allclose(log_prob, over_all_stays(model, x, add=np.max), rtol=1e-12)
    for t in 166, 429:
        joint = over_all_stays(model, x, (t, path[t]))
        assert_allclose(posteriors[t, path[t]], np.exp(joint - log_likelihood), atol=1e-9)
    drawn = model.sample_posterior(x, n_paths=400, random_state=0)
    assert_allclose(np.eye(3)[drawn].mean(axis=0), posteriors, atol=0.12)
    stream = model.stream(lag=50)
    assert_allclose(stream.update(x[:300, None]), model.filter(x)[:300], atol=1e-11)
    stream.update(x[300:, None])
    assert_allclose(stream.recent, posteriors[-51:], atol=1e-9)


@either_start
def test_geometric_stays_give_the_plain_hmm(stationary):
    means, lengths = np.array([3.0, 20, 0.5]), [9000, 1, 30, 15_000, 969]
    model = make(NegativeBinomial(means, np.ones(3)), None, stationary, n_jobs=2)
    plain = HMM(3, model.emission, stationary=stationary)
    plain.transmat_ = (SWITCHES + np.diag(means)) / (1 + means[:, None])
    if not stationary:
        plain.startprob_ = model.startprob_
    X, _ = plain.sample(25_000, random_state=0)
    assert_allclose(
        model.score_sequences(X, lengths), plain.score_sequences(X, lengths), rtol=1e-12
    )
    posteriors = model.predict_proba(X, lengths)
    assert_allclose(posteriors, plain.predict_proba(X, lengths), atol=1e-11)
    assert_array_equal(posteriors, model.set_params(n_jobs=1).predict_proba(X, lengths))
    assert_array_equal(model.predict(X, lengths), plain.predict(X, lengths))
    assert_allclose(model.get_stationary_distribution(), plain.get_stationary_distribution())
    X = X[:2000]
    assert_allclose(model.decode_nbest(X, n=4)[0], plain.decode_nbest(X, n=4)[0])
    ordinary = [each.pseudo_residuals(X, kind="ordinary") for each in (model, plain)]
    assert_allclose(*ordinary, atol=1e-9)


def test_autoregressive_forecasts_follow_the_age_of_the_stay():
    family = Autoregressive(1, [[0], [10]], [[[[0.5]]]] * 2, [[[1e-4]]] * 2)
    fixed = SemiMarkov(Categorical([[0, 0, 1]] * 2), transmat=[[0, 1], [1, 0]])
    model = HMM(2, family, transitions=fixed)
    model.startprob_ = [1, 0]
    ahead = model.forecast([0, 0, 0], steps=5, random_state=0)
    assert_allclose(ahead.states[:, 1], [0, 1, 1, 1, 0])
    assert_allclose(ahead.mean[:, 0], [0, 10, 15, 17.5, 8.75], atol=0.01)


@every_case
@either_start
def test_samples_follow_the_model(case, stationary):
    model, rng = make(*CASES[case], stationary), np.random.default_rng(0)
    drawn = [model.sample(3, rng)[1] @ [9, 3, 1] for _ in range(1500)]
    expected = np.exp(all_paths(model, [np.nan] * 3)[1])
    assert_allclose(np.bincount(drawn, minlength=27) / 1500, expected, atol=0.04)
    runs = fasthmm.segments(model.sample(100_000, rng)[1])
    means = np.bincount(runs.state, runs.end - runs.start) / np.bincount(runs.state)
    assert_allclose(means, model.transitions.mean_durations(), rtol=0.06)


@every_case
@either_start
def test_q_has_the_gradient_of_the_score_and_em_never_falls(case, stationary):
    estimator, rng = make(*CASES[case], stationary, init_params=""), np.random.default_rng(2)
    lengths = [1, 2, 3, 5, 9, 40] * 4
    X, weights = estimator.sample(sum(lengths), rng)[0], rng.random(24) * 3
    fit, observed = estimator._plain_fit(X, lengths, weights=weights)
    model = fit.template
    gradient = model.q_function(observed.expect(model))[1]
    for name, _, domain, _ in model.parameters():
        value = model.values()[name]
        step = 1e-6 * value * rng.normal(size=value.shape)
        if domain == "simplex":
            step -= value * step.sum(axis=-1, keepdims=True)
        up, down = (observed.expect(model.with_values({name: value + s})) for s in (step, -step))
        change = (up.log_likelihood - down.log_likelihood) / 2
        assert_allclose((gradient[name] * step).sum(), change, rtol=1e-4, err_msg=name)
    history = []
    for _ in range(25):
        objective, model = em_step(model, observed, fit.free)
        history.append(objective)
    assert np.diff(history).min() > -1e-9
    assert history[-1] > history[0] + 1


@pytest.mark.parametrize(
    ("durations", "limit", "stationary"),
    [
        (Poisson([5, 30, 12]), None, False),
        (Poisson([5, 30, 12]), 28, True),
        (NegativeBinomial([8, 30, 12], [0.2, 0.05, 2]), None, True),
        (Categorical(TABLE), None, False),
    ],
)
def test_a_default_fit_rises_past_the_truth(durations, limit, stationary, tmp_path):
    truth = make(durations, limit, stationary)
    X, states = truth.sample(3000, random_state=0)
    transitions = SemiMarkov(type(durations)(), limit)
    model = HMM(3, Gaussian(), transitions=transitions, stationary=stationary, random_state=0)
    model.fit(X)
    assert 0 < model.score(X) - truth.score(X) < 25
    assert np.diff(model.monitor_.history).min() > -1e-8
    assert not model.transmat_.diagonal().any()
    expected = truth.transitions.mean_durations()
    assert_allclose(model.transitions_.mean_durations(), expected, rtol=0.35)
    assert f"Durations: 1 + {type(durations).__name__}" in model.summary()
    known = clone(model).fit(X, states=states)
    assert_allclose(known.transitions_.mean_durations(), expected, rtol=0.35)
    model.partial_fit(X[:500]).save(tmp_path / "model.hmm")
    loaded = fasthmm.load(tmp_path / "model.hmm")
    assert loaded.partial_fit(X[:90]).score(X) == model.partial_fit(X[:90]).score(X)


def test_a_default_fit_of_more_rows_than_the_search_samples():
    truth = make(Poisson([5, 30, 12]))
    X, _ = truth.sample(40_000, random_state=0)
    model = HMM(3, Gaussian(), transitions=SemiMarkov(Poisson()), random_state=0).fit(X)
    assert 0 < model.score(X) - truth.score(X) < 25


@pytest.mark.parametrize("seed", [0, 2])
def test_a_default_fit_finds_states_that_only_their_durations_tell_apart(seed):
    regular = SemiMarkov(Poisson([12.147, 18.283]), transmat=[[0, 1], [1, 0]])
    truth = HMM(2, Gaussian([[0], [0.6]], [[1], [1]]), transitions=regular, stationary=True)
    X, _ = truth.sample(5000, random_state=11)
    model = HMM(2, Gaussian(), transitions=SemiMarkov(Poisson()), random_state=seed).fit(X)
    assert model.score(X) > truth.score(X)


@pytest.mark.parametrize("seed", [3, 27])
def test_a_default_fit_finds_stays_of_a_row_or_two_that_a_plain_model_merges(seed):
    rng = np.random.default_rng(seed)
    durations = NegativeBinomial(10 ** rng.uniform(-1, 2, 3), 10 ** rng.uniform(-3, 1, 3))
    switches = (1 - np.eye(3)) * rng.random((3, 3))
    brief = SemiMarkov(durations, 12, transmat=switches / switches.sum(axis=1, keepdims=True))
    truth = HMM(3, Gaussian([[0], [3], [6]], [[1]] * 3), transitions=brief, stationary=True)
    X, _ = truth.sample(900, random_state=seed)
    blank = SemiMarkov(NegativeBinomial(), 12)
    model = HMM(3, Gaussian(), transitions=blank, stationary=True, random_state=0).fit(X)
    assert model.score(X) > truth.score(X)


def test_a_state_that_is_never_left_keeps_a_finite_mean():
    X = np.random.default_rng(0).normal(np.tile(np.repeat([0, 9], [20, 80]), 10))
    model = HMM(2, Gaussian(), transitions=SemiMarkov(NegativeBinomial()), random_state=0)
    first, second = model.fit(X, [100] * 10).transitions_.mean_durations()
    assert_allclose(first, 20, rtol=1e-3)
    assert 100 < second < 10_000


def test_the_cows_have_a_short_state_of_high_activity():
    if not (path := Path(__file__).parents[2] / "shared" / "data" / "reprocows.csv").exists():
        pytest.skip("the cows' data is absent")
    cows = pytest.importorskip("pandas").read_csv(path)
    data = cows["activity"].to_numpy(), cows.groupby("id", sort=False).size().to_numpy()
    switches = [[0, 1, 0], [0, 0, 1], [0, 1, 0]]
    transitions = SemiMarkov(NegativeBinomial([500, 20, 500]), transmat=switches)
    model = HMM(3, Gaussian(), transitions=transitions, init_params="te", random_state=0)
    model.startprob_ = [1, 0, 0]
    model.fit(*data)
    assert model.score(*data) > -15729.46  # Where mhsmm ends.
    assert_allclose(model.emission_.means.ravel(), [0, 1.6, 0], atol=0.1)
    _, heat, between = model.transitions_.mean_durations()
    assert 5 < heat < 15
    assert 400 < between < 700  # A cycle takes three weeks.


def test_constraints_and_standard_errors():
    truth = make(Poisson([5, 30, 12]), means=(0, 20, 40))
    X, states = truth.sample(4000, random_state=0)
    model = HMM(3, Gaussian(), transitions=SemiMarkov(Poisson()), random_state=0).fit(X)
    assert model.n_parameters() == 2 + 3 + 3 + 6
    n_stays = np.bincount(fasthmm.segments(states).state)
    expected = np.sqrt(model.transitions_.durations.lambdas.ravel() / n_stays)
    errors = model.uncertainty(X).standard_errors["durations.lambdas"]
    assert_allclose(errors.ravel(), expected, rtol=0.02)
    constrained = clone(model).set_params(
        tied={"covars": True}, fixed={"durations.lambdas": [[np.nan], [30], [np.nan]]}
    )
    constrained.fit(X)
    assert constrained.n_parameters() == model.n_parameters() - 3
    assert np.ptp(constrained.emission_.covars) == 0
    lambdas = constrained.transitions_.durations.lambdas.ravel()
    assert lambdas[1] == 30
    assert_allclose(lambdas[::2], model.transitions_.durations.lambdas.ravel()[::2], rtol=1e-3)


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    monkeypatch.setattr(stays, "CHUNK_ENTRIES", 2**15)
    model, peaks = make(Poisson([5, 30, 12])), []
    X, out = model.sample(400_000, random_state=0)[0], np.empty((400_000, 3))
    for n_rows in 40_000, 40_000, 400_000:
        tracemalloc.start()
        model.predict_proba(X[:n_rows], out=out[:n_rows])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 2**20


@pytest.mark.parametrize("row", [0, 50])
def test_a_huge_outlier_rounds_nothing_away(row):
    model = make(Poisson([5, 30, 12]))
    model.startprob_ = [1, 0, 0]
    large, huge = np.tile(model.sample(100, random_state=0)[0], (2, 1, 1))
    large[row], huge[row] = 100, 1e15
    for query in model.predict, model.predict_proba, model.filter:
        assert_allclose(query(huge), query(large), atol=1e-12)


def test_an_impossible_sequence_is_named():
    fixed = SemiMarkov(Categorical([[0, 1]] * 2), transmat=[[0, 1], [1, 0]])
    model, X = HMM(2, Categorical(np.eye(2)), transitions=fixed), [0, 0, 1, 1, 1, 0]
    model.startprob_ = [0.5, 0.5]
    assert_array_equal(model.score_sequences(X + X[:3], [6, 3]), [-np.inf, np.log(0.5)])
    for query in model.predict, model.predict_proba, model.filter, model.sample_posterior:
        with pytest.raises(ValueError, match="impossible at step 4"):
            query(X)
    stream = model.stream()
    with pytest.raises(ValueError, match="impossible at step 4"):
        stream.update(np.reshape(X, (-1, 1)))
    assert_array_equal(stream.update(1), [0, 1])


@pytest.mark.parametrize(
    ("transitions", "message"),
    [
        (SemiMarkov(Gaussian()), "durations must be"),
        (SemiMarkov(Poisson(), 0), "max_duration"),
        (SemiMarkov(Poisson([1, 2, 3])), "in durations"),
        (SemiMarkov(Poisson([[1, 2], [3, 4]])), "one column"),
        (SemiMarkov(Poisson([1, 1e12])), "which is the limit"),
        (SemiMarkov(Poisson(lambdas_prior=1)), "lambdas_prior does not apply"),
        (SemiMarkov(Categorical([[0, 1], [1, 0]]), 1), "no stay of up to"),
        (SemiMarkov(Poisson(), transmat=[[0.5, 0.5], [1, 0]]), "diagonal must be zero"),
    ],
)
def test_refusals(transitions, message):
    with pytest.raises(ValueError, match=message):
        HMM(2, Gaussian(), transitions=transitions).fit(np.arange(10.0))


@pytest.mark.parametrize("means", [[60.0, 3.0], [13.0, 35.0]])
def test_a_fit_finds_stays_that_pile_up_at_max_duration(means):
    def model(durations, **settings):
        chain = SemiMarkov(durations, 12, [[0, 1], [1, 0]])
        return HMM(2, Gaussian([[0], [4]], [[1], [1]]), transitions=chain, **settings)

    truth = model(NegativeBinomial(means, [0.01, 0.1]))
    truth.startprob_ = [0.5, 0.5]
    X, _ = truth.sample(900, random_state=0)
    assert model(NegativeBinomial(), random_state=0).fit(X).score(X) > truth.score(X)

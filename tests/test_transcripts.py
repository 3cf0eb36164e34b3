"""Forced alignment and embedded training, against enumeration and the textbook recursions."""

import itertools
from itertools import groupby

import numpy as np
import pytest
from scipy.sparse import csr_array

import fasthmm
from fasthmm.emissions import Autoregressive, Gaussian, Poisson
from fasthmm.transitions import SemiMarkov
from tests.families import CASES
from tests.oracles import enumerate_paths, textbook


def preset(n_states, rng, **settings):
    model = fasthmm.GaussianHMM(n_states, **settings)
    model.means_, model.covars_ = 2.0 * np.arange(n_states)[:, None], np.ones((n_states, 1))
    model.startprob_ = rng.dirichlet(np.ones(n_states))
    model.transmat_ = 0.7 * np.eye(n_states) + 0.3 * rng.dirichlet(np.ones(n_states), n_states)
    return model


def visits(path):
    return [int(state) for state, _ in groupby(path)]


def corpus(model, n_sequences, n_rows):
    drawn = [model.sample(n_rows + seed % 7, seed) for seed in range(n_sequences)]
    return [X for X, _ in drawn], [visits(path) for _, path in drawn]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("transcript", [[1], [0, 2], [2, 0, 2, 1], [0, 1, 0, 2, 1, 2]])
def test_against_enumeration(transcript, sparse):
    rng = np.random.default_rng(0)
    model, X = preset(3, rng), rng.normal(2, 2, (6, 1))
    model.transmat_[2] = 0.4, 0.6, 0
    exact = enumerate_paths(model.startprob_, model.transmat_, model.log_emission(X))
    model.transmat_ = csr_array(model.transmat_) if sparse else model.transmat_
    follows = [visits(path) == transcript for path in exact.paths]
    logs, onehot = exact.log_probs[follows], np.eye(3)[exact.paths[follows]]
    shares = np.exp(logs - (total := np.logaddexp.reduce(logs)))
    assert model.score(X, transcripts=transcript) == pytest.approx(total)
    log_prob, path = model.decode(X, transcripts=[transcript])
    assert log_prob == pytest.approx(logs.max())
    assert (path == exact.paths[follows][logs.argmax()]).all()
    posteriors = np.einsum("p,ptk->tk", shares, onehot)
    assert np.allclose(model.predict_proba(X, transcripts=transcript), posteriors)
    assert (model.decode(X, None, "map", transcripts=transcript)[1] == posteriors.argmax(1)).all()
    checked = model._model()
    sums = model._observe(checked, X, None, transcripts=transcript).expect(checked)
    counts = np.einsum("p,pti,ptj->ij", shares, onehot[:, :-1], onehot[:, 1:])
    assert np.allclose(
        sums.transitions["transitions"], counts[model.transmat_.nonzero()] if sparse else counts
    )
    assert np.allclose(sums.starts, posteriors[0])


def test_batches_of_all_sizes_against_a_chain_of_positions():
    rng = np.random.default_rng(1)
    model = preset(5, rng)
    shapes = [(n, n + spare) for n in (1, 4, 15, 16, 17, 32, 33, 50) for spare in (0, 1, 16, 70)]
    shapes = rng.permutation(shapes)
    X = [rng.normal(4, 30, (n_rows, 1)) for _, n_rows in shapes]
    transcripts = [rng.integers(1, 5, size).cumsum() % 5 for size, _ in shapes]
    scores, best, posteriors = [], 0, []
    for rows, states in zip(X, transcripts, strict=True):
        matrix, table = model.transmat_[np.ix_(states, states)], model.log_emission(rows)[:, states]
        table[-1, :-1] = -np.inf
        start = np.eye(len(states))[0] * model.startprob_[states[0]]
        exact = textbook(start, np.triu(np.tril(matrix, 1)), table)
        scores.append(exact.log_likelihood[0])
        best += exact.best_log_prob[0]
        posteriors.append(exact.posteriors @ np.eye(5)[states])
    given = {"transcripts": transcripts}
    assert np.allclose(model.score_sequences(X, **given), scores, rtol=1e-12)
    assert np.allclose(model.predict_proba(X, **given), np.vstack(posteriors), rtol=0, atol=1e-10)
    log_prob, path = model.decode(X, **given)
    assert log_prob == pytest.approx(best, rel=1e-12)
    assert model.score(X, states=path, **given) == pytest.approx(best, rel=1e-12)


@pytest.mark.parametrize("settings", [{}, {"tied": {"covars": True}}, {"stationary": True}])
def test_embedded_training_finds_the_named_states(settings):
    truth, names = preset(5, np.random.default_rng(2)), np.array(list("edcba"))
    X, transcripts = corpus(truth, 30, 60)
    named = [names[each].tolist() for each in transcripts]
    model = fasthmm.GaussianHMM(5, random_state=0, **settings).fit(X, transcripts=named)
    assert model.state_names_.tolist() == list("abcde")
    assert np.allclose(model.means_[::-1], truth.means_, atol=0.3)
    assert np.diff(model.monitor_.history).min(initial=0) > -1e-8
    if "stationary" not in settings:
        assert model.score(X, transcripts=named) > truth.score(X, transcripts=transcripts)
    assert model.uncertainty(X, transcripts=named).at_maximum
    model.partial_fit(X[:5], transcripts=named[:5])
    assert np.allclose(model.means_[::-1], truth.means_, atol=0.3)


@pytest.mark.filterwarnings("ignore:the fit had not converged")
def test_a_step_has_the_same_bits_on_any_threads_and_weighs_like_copies():
    X, transcripts = corpus(preset(40, np.random.default_rng(3)), 60, 300)
    weights = np.arange(60) % 3

    def step(chosen, n_jobs, weights=None):
        model = preset(40, np.random.default_rng(3), init_params="", n_iter=1, n_jobs=n_jobs)
        given = {"transcripts": [transcripts[i] for i in chosen], "sample_weight": weights}
        model.fit([X[i] for i in chosen], **given)
        return np.c_[model.means_, model.transmat_, model.startprob_]

    assert np.array_equal(weighted := step(range(60), 1, weights), step(range(60), 3, weights))
    assert np.allclose(weighted, step(np.arange(60).repeat(weights), 1), atol=1e-6)


def test_an_autoregression_aligns_the_rows_after_its_lags():
    X, transcripts = corpus(preset(2, np.random.default_rng(4)), 10, 60)
    model = fasthmm.HMM(2, Autoregressive(2), random_state=0).fit(X, transcripts=transcripts)
    short = [X[0][:7], X[1][:8]]
    expected = []
    for rows, transcript in zip(short, given := [[0, 1], [1, 0, 1]], strict=True):
        exact = enumerate_paths(model.startprob_, model.transmat_, model.log_emission(rows)[2:])
        follows = [visits(path) == transcript for path in exact.paths]
        expected.append(np.logaddexp.reduce(exact.log_probs[follows]))
    assert np.allclose(model.score_sequences(short, transcripts=given), expected)


@pytest.mark.parametrize(
    ("transcripts", "message"),
    [
        ([[0], [0, 1, 0, 1]], r"transcripts\[1\] has 4 states, but sequence 1 has only 3"),
        ([[0], [1, 1]], r"transcripts\[1\] has 1 at position 1, as just before"),
        ([[0], [1, 3]], r"transcripts\[1\] has 3 at position 1, which is not a state"),
        ([[0], [-1]], "not a state"),
        ([[0], []], r"transcripts.*(empty|no rows)"),
        ([0, 1], "each of the 2 sequences"),
        ([["a"], ["b"]], "no state_names_"),
        ([[0], [0, 2]], r"transcripts\[1\] does not fit sequence 1: it goes from state 0 to 2"),
        ([[2], [0]], r"transcripts\[0\] .* begins in state 2"),
    ],
)
def test_a_transcript_that_cannot_fit_is_named(transcripts, message):
    model = preset(3, np.random.default_rng(0))
    model.startprob_, model.transmat_[0] = [0.5, 0.5, 0], [0.5, 0.5, 0]
    for query in model.predict, model.predict_proba:
        with pytest.raises(ValueError, match=message):
            query(np.zeros(6), [3, 3], transcripts=transcripts)


@pytest.mark.parametrize(
    ("settings", "covariates", "message"),
    [
        ({"emission": Autoregressive(1, form="mean")}, None, "form='mean'"),
        ({"emission": Gaussian(), "transitions": SemiMarkov(Poisson())}, None, "SemiMarkov"),
        ({"emission": Gaussian()}, np.arange(40.0), "Logit"),
    ],
)
def test_other_chains_are_refused(settings, covariates, message):
    X = np.random.default_rng(0).normal(size=40)
    with pytest.raises(ValueError, match=f"transcripts .*{message}"):
        fasthmm.HMM(2, **settings).fit(X, transcripts=[0, 1], covariates=covariates)


@pytest.mark.parametrize("outliers", [(1e6, 1e6), (1e12, 1e6), (1e6, 1e14)])
def test_outliers_round_no_other_row_away(outliers):
    model = preset(3, np.random.default_rng(0))
    X, (transcript,) = corpus(model, 1, 80)
    X, given = X[0], {"transcripts": transcript}
    X[[10, 40], 0] = 1e3
    expected = model.predict(X, **given), model.predict_proba(X, **given)
    X[[10, 40], 0] = outliers
    assert np.array_equal(model.predict(X, **given), expected[0])
    assert np.allclose(model.predict_proba(X, **given), expected[1])
    assert model.score(X, **given) == pytest.approx(model.score(X, states=expected[0]))


def test_a_vast_lattice_is_refused():
    model = preset(2, np.random.default_rng(0))
    with pytest.raises(ValueError, match="Cut the sequence"):
        model.predict_proba(np.zeros(20_000), transcripts=np.arange(10_000) % 2)


@pytest.mark.parametrize("name", ["mixture", "autoregressive"])
@pytest.mark.parametrize("seed", [0, 4, 5])
def test_a_flexible_family_does_not_settle_on_a_wrong_alignment(name, seed):
    case = CASES[name]
    X, path = case.draw(240, seed, gaps=True)
    stays = (itertools.groupby(each[case.family.n_lags :]) for each in np.split(path, 4))
    known = {"lengths": [60] * 4, "transcripts": [[state for state, _ in each] for each in stays]}
    model = fasthmm.HMM(3, case.blank(), random_state=0).fit(X, **known)
    assert model.score(X, **known) > case.model().score(X, **known)

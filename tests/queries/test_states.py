"""filter, sample_posterior and decode_nbest."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.special import softmax

from fasthmm._inference import filtering
from tests import oracles
from tests.queries.cases import CASES, LONG, ONWARD, categorical, gaussian, log_emission, long_case


@pytest.mark.parametrize("name", CASES)
def test_filter_is_the_last_posterior_of_each_prefix(name):
    case = CASES[name]
    prefixes = [X[: t + 1] for X in case.sequences() for t in range(len(X))]
    expected = [case.enumerate(X).posteriors[-1] for X in prefixes]
    assert_allclose(case.model.filter(case.X, case.lengths), expected, atol=1e-10)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("n", [1, 2, 7, 60, 10**6])
def test_nbest_against_all_paths(name, n, parts):
    model, X, lengths = CASES[name]
    every = CASES[name].all_paths()
    log_probs, paths = model.decode_nbest(X, lengths, n=n)
    assert_allclose(log_probs, sorted(every.values(), reverse=True)[:n], rtol=1e-12)
    assert_allclose(log_probs, [every[tuple(path)] for path in paths], rtol=1e-12)
    assert len(np.unique(paths, axis=0)) == len(paths)


def test_nbest_with_nothing_but_ties():
    model = categorical([0.5, 0.5], np.full((2, 2), 0.5), [[1.0], [1.0]])
    log_probs, paths = model.decode_nbest([0] * 40, n=100)
    assert_allclose(log_probs, 40 * np.log(0.5))
    assert len(np.unique(paths, axis=0)) == 100


def list_viterbi(start, transmat, densities, n):
    """The n best scores, by keeping n for each state."""
    moves = oracles.log(transmat.toarray() if sparse.issparse(transmat) else transmat)
    best = np.full((len(start), n), -np.inf)
    best[:, 0] = oracles.log(start) + densities[0]
    for row in densities[1:]:
        arriving = (best[None] + moves.T[:, :, None]).reshape(len(start), -1)
        best = -np.sort(-arriving, axis=1)[:, :n] + row[:, None]
    return -np.sort(-best.ravel())[:n]


@pytest.mark.parametrize("name", LONG)
@pytest.mark.parametrize("part_entries", [2**21, 9000])
def test_long_input(name, part_entries, monkeypatch):
    monkeypatch.setattr(filtering, "CHUNK_ENTRIES", part_entries)
    model, X, _ = case = long_case(name)
    arrays = (model.startprob_, model.transmat_, log_emission(model, X))
    log_probs, paths = model.decode_nbest(X, n=12)
    assert_allclose(log_probs, list_viterbi(*arrays, 12), rtol=1e-12)
    assert_allclose(log_probs, [oracles.path_log_prob(*arrays, path) for path in paths], rtol=1e-12)
    assert len(set(map(bytes, paths))) == 12

    drawn = model.sample_posterior(X, n_paths=1000, random_state=0)
    shares = np.stack([(drawn == k).mean(axis=0) for k in range(model.n_components)], axis=1)
    assert_allclose(shares, case.textbook().posteriors, atol=5.5 * np.sqrt(0.25 / 1000))
    assert np.isfinite([oracles.path_log_prob(*arrays, path) for path in drawn[:50]]).all()


@pytest.mark.parametrize("name", CASES)
def test_whole_paths_come_as_often_as_they_should(name, parts):
    model, X, lengths = CASES[name]
    every, n_paths = CASES[name].all_paths(), 20_000
    drawn = model.sample_posterior(X, lengths, n_paths=n_paths, random_state=1)
    counts = Counter(map(tuple, drawn.tolist()))
    assert counts.keys() <= every.keys()
    seen, law = [counts[path] for path in every], stats.binom(n_paths, softmax([*every.values()]))
    assert np.minimum(law.cdf(seen), law.sf(np.subtract(seen, 1))).min() > 1e-3 / len(every)


def test_seeds():
    model, X, _ = CASES["gaps"]
    first, again, other = (model.sample_posterior(X, n_paths=9, random_state=s) for s in (1, 1, 2))
    assert_array_equal(first, again)
    assert first.shape == (9, 6) and (first != other).any()


def test_a_huge_sparse_chain_is_never_dense():
    size = 200_000
    transmat = sparse.diags_array([0.5, 0.5, 0.5], offsets=[0, 1, 1 - size], shape=(size, size))
    model = gaussian(np.eye(1, size)[0], transmat.tocsr(), np.arange(size), 0.001)
    X = np.array([[0.0], [1], [1], [2]])
    assert model.decode_nbest(X, n=2)[1][0].tolist() == [0, 1, 1, 2]
    assert model.sample_posterior(X, random_state=0).tolist() == [[0, 1, 1, 2]]
    assert_allclose(model.forecast(X, steps=1, quantiles=None).mean, [[2.5]])
    assert_allclose(model.pseudo_residuals(X, kind="ordinary")[1], stats.norm.ppf(0.75))
    assert model.stream().update(X).argmax(axis=1).tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("filter", {}),
        ("sample_posterior", {}),
        ("decode_nbest", {"n": 2}),
        ("forecast", {"steps": 1}),
    ],
)
def test_impossible_data_is_located(method, arguments, parts):
    model = categorical([1, 0], ONWARD, np.eye(2))
    with pytest.raises(ValueError, match=r"sequence 1 .* step 3 "):
        getattr(model, method)([0, 1, 0, 0, 1, 0, 1], [2, 5], **arguments)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("sample_posterior", {"n_paths": 10**12}, "n_paths=1,000,000,000,000 .* limit"),
        ("sample_posterior", {"n_paths": 0}, "n_paths must be"),
        ("decode_nbest", {"n": 10**12}, "n=1,000,000,000,000 .* limit"),
        ("decode_nbest", {"n": 1.5}, "n must be"),
        ("forecast", {"steps": 10**12}, "steps=1,000,000,000,000 .* limit"),
        ("forecast", {"steps": 0}, "steps must be"),
        ("forecast", {"steps": 1, "quantiles": [0.5, 95]}, r"quantiles\[1\] is 95"),
        ("forecast", {"steps": 1, "future_covariates": [[1]]}, "future_covariates"),
        ("pseudo_residuals", {"kind": "raw"}, "kind must be"),
        ("filter", {"covariates": np.zeros((100, 1))}, "no covariates"),
    ],
)
def test_bad_arguments(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(CASES["outlier"].model, method)(np.zeros((100, 1)), **arguments)

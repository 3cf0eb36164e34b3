"""Padded and listed batches in the array functions, and a model's own log-densities."""

import numpy as np
import pytest

import fasthmm
from fasthmm.emissions import Autoregressive, Gaussian

LENGTHS = [4, 1, 6]
PADDING = {"filtered": 0, "posteriors": 0, "pairwise": 0, "path": -1}
PADDING |= {"log_alpha": -np.inf, "log_beta": -np.inf}


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("name", ["forward", "backward", "forward_backward", "viterbi"])
def test_a_batch_gives_the_results_of_its_stacked_rows(name, varies):
    rng, is_row = np.random.default_rng(0), np.arange(7) < np.c_[LENGTHS]
    start, padded = [0.3, 0.7], np.where(is_row[..., None], rng.normal(size=(3, 7, 2)), np.nan)
    transmat = rng.dirichlet([1, 1], (3, 7, 2) if varies else 2)

    def run(*arguments):
        options = {"pairwise": True} if name == "forward_backward" else {}
        return getattr(fasthmm, name)(start, *arguments, **options)._asdict()

    def listed(array):
        return [own[:length] for own, length in zip(array, LENGTHS, strict=True)]

    stacked = run(transmat[is_row] if varies else transmat, padded[is_row], LENGTHS)
    as_padded = run(transmat, padded, LENGTHS)
    as_list = run(listed(transmat) if varies else transmat.tolist(), listed(padded))
    for field, value in stacked.items():
        if field in PADDING:
            assert np.array_equal(as_padded[field][is_row], value)
            assert (as_padded[field][~is_row] == PADDING[field]).all()
            assert list(map(len, as_list[field])) == LENGTHS
            assert np.array_equal(np.concatenate(as_list[field]), value)
        else:
            assert np.array_equal(as_padded[field], value)
            assert np.array_equal(as_list[field], value)


@pytest.mark.parametrize(
    ("transmat", "log_emission", "lengths", "message"),
    [
        (np.eye(2), np.zeros((2, 3, 2)), [3, 4], "1 to 3 rows"),
        (np.eye(2), np.zeros((2, 3, 2)), [3], "each of the 2 padded"),
        (np.eye(2), np.zeros((2, 3, 2)), [1.5, 1.5], "whole numbers"),
        (np.eye(2), np.zeros((2, 3, 3)), None, r"\(B, T, 2\)"),
        (np.eye(2), np.array([[[0, 0]], [[0, np.nan]]]), None, r"log_emission\[1\]"),
        (np.eye(2), [np.zeros((3, 2))], [3], "lengths must be None"),
        ([np.eye(2)] * 3, np.zeros((2, 3, 2)), None, r"\(B, T, K, K\)"),
        ([np.eye(2)] * 3, [np.zeros((3, 2))], None, "stack for each sequence"),
    ],
)
def test_bad_batches(transmat, log_emission, lengths, message):
    with pytest.raises(ValueError, match=message):
        fasthmm.forward([0.5, 0.5], transmat, log_emission, lengths)


@pytest.mark.parametrize("family", [Gaussian(), Autoregressive(2)])
def test_log_emission_gives_the_score(family):
    X = np.random.default_rng(0).normal(np.repeat([0, 4, 0, 4], 30))
    model = fasthmm.HMM(2, family, random_state=0, n_init=1).fit(X)
    X[50] = np.nan
    table = model.log_emission(X)
    assert not table[: family.n_lags].any() and not table[50].any()
    result = fasthmm.forward(model.startprob_, model.transmat_, table[family.n_lags :])
    assert result.log_likelihood[0] == pytest.approx(model.score(X))


def test_hamilton_has_no_table():
    X = np.random.default_rng(0).normal(np.repeat([0, 4, 0, 4], 30))
    model = fasthmm.HMM(2, Autoregressive(1, form="mean"), random_state=0, n_init=1).fit(X)
    with pytest.raises(ValueError, match="earlier states"):
        model.log_emission(X)


def test_an_object_array_is_a_list_and_lengths_may_be_a_column():
    padded, chain = np.random.default_rng(0).normal(size=(2, 3, 2)), ([1, 0], [[0.5, 0.5]] * 2)
    expected = fasthmm.forward(*chain, padded, [3, 2]).log_likelihood
    ragged = np.array([padded[0], padded[1, :2]], object)
    assert (fasthmm.forward(*chain, ragged).log_likelihood == expected).all()
    assert (fasthmm.forward(*chain, padded, [[3], [2]]).log_likelihood == expected).all()

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fasthmm
from tests.queries.cases import CASES, LONG, MIXING, ONWARD, START, categorical, gaussian, long_case


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("size", [None, 1, 2, 5])
def test_against_all_paths(name, lag, size):
    case = CASES[name]
    X, stream = case.sequences()[0], case.model.stream(lag=lag)
    assert stream.smoothed is None and len(stream.recent) == 0
    for begin in range(0, len(X), size or 1):
        end = min(begin + (size or 1), len(X))
        found = stream.update(X[begin:end] if size else X[begin])
        filtered = [case.enumerate(X[: t + 1]).posteriors[-1] for t in range(begin, end)]
        assert_allclose(found, filtered if size else filtered[0], atol=1e-10, strict=True)
        so_far = case.enumerate(X[:end])
        assert_allclose(stream.log_likelihood, so_far.log_likelihood, rtol=1e-12)
        assert_allclose(stream.recent, so_far.posteriors[-lag - 1 :], atol=1e-10)
        if end > lag:
            assert_allclose(stream.smoothed, so_far.posteriors[-lag - 1], atol=1e-10)
        else:
            assert stream.smoothed is None
        assert stream.n_steps == end


@pytest.mark.parametrize("name", LONG)
def test_rows_blocks_and_pickles_in_any_mix(name):
    model, X, _ = case = long_case(name)
    stream, found, sizes = model.stream(lag=3), [], []
    for index, block in enumerate(np.split(X, [700, 1400, 1600, 4700, 4800])):
        found.append(stream.update(block) if index % 2 else [stream.update(row) for row in block])
        sizes.append(len(saved := pickle.dumps(stream)))
        stream = pickle.loads(saved)
    reference = case.textbook()
    assert_allclose(np.vstack(found), reference.filtered, atol=1e-9)
    assert_allclose(stream.log_likelihood, reference.log_likelihood[0], rtol=1e-12)
    assert_allclose(stream.recent, reference.posteriors[-4:], atol=1e-9)
    assert np.ptp(sizes) < 200


@pytest.mark.parametrize("name", ["outlier", "symbols", "counts"])
def test_every_form_of_one_value(name):
    model, stream = CASES[name].model, CASES[name].model.stream()
    ones = [1, 1.0, True, np.int8(1), np.float32(1), [1], (1.0,), np.array(1), np.ones(1, "u1")]
    gaps = [None, np.nan, pd.NA, np.ma.masked, [None], np.ma.array([1.0], mask=True)]
    found = [stream.update(each) for each in 2 * [*ones, pd.Series([1]), *gaps]]
    expected = model.filter(np.array(2 * ([1] * 10 + [np.nan] * 6))[:, None])
    assert_allclose(found, expected, atol=1e-12)


def test_strings():
    text = list("abracadabra")
    model = fasthmm.CategoricalHMM(2, random_state=0, n_init=1).fit(text)
    stream = model.stream()
    assert_allclose([stream.update(letter) for letter in text], model.filter(text), atol=1e-12)
    with pytest.raises(ValueError, match="'z'"):
        stream.update("z")


def test_named_columns_and_full_covariances():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=list("abc"))
    model = fasthmm.GaussianHMM(2, "full", random_state=0, n_init=1).fit(frame)
    frame.iloc[7, 1] = np.nan
    for rows in (frame.to_numpy(), [row for _, row in frame[list("cab")].iterrows()]):
        stream = model.stream()
        assert_allclose([stream.update(row) for row in rows], model.filter(frame), atol=1e-12)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (0, "impossible at step 3 "),
        ([[0]], "impossible at step 3 "),
        ([[1], [1], [0], [1], [1], [1]], r"impossible at step 5 \(row 2 "),
        ([[1], [1], [1], [0]], "impossible at step 6 "),
        (2, "from 0 to 1"),
        (-1, "from 0 to 1"),
        (0.5, "from 0 to 1"),
        (np.inf, "finite"),
        ([1, 1], "one observation"),
        (np.ones((2, 2, 1)), "one sequence"),
    ],
)
def test_refused_input_changes_nothing(observation, message):
    stream = categorical([1, 0], ONWARD, np.eye(2)).stream(lag=1)
    for symbol in (0, 0, 1):
        stream.update(symbol)
    twin = copy.deepcopy(stream)
    with pytest.raises(ValueError, match=message):
        stream.update(observation)
    assert_array_equal(stream.recent, twin.recent)
    assert_array_equal(stream.update(1), twin.update(1))
    assert (stream.n_steps, stream.log_likelihood) == (4, twin.log_likelihood)


@pytest.mark.parametrize("observation", [np.inf, [0.0, -np.inf], 1.0, np.ones(3), ["a", "b"], 1j])
def test_bad_numbers(observation):
    stream = CASES["gaps"].model.stream()
    before = stream.update([0.0, 1.0])
    with pytest.raises(ValueError, match=r"finite|columns|numbers"):
        stream.update(observation)
    assert_array_equal(stream.probabilities, before)


def test_a_stream_shares_nothing():
    model = gaussian(START, MIXING.copy(), [0, 1, 2])
    expected, stream = model.filter([[0.5], [1.5], [0.0]]), model.stream()
    model.means_[:], model.transmat_[:], model.startprob_[:] = 9.0, 1 / 3, 1 / 3
    stream.update(0.5)[:] = 0
    copy.copy(stream).update(7.0)
    second = stream.update(1.5)
    assert_allclose([second, stream.update(0.0)], expected[1:])


@pytest.mark.parametrize("lag", [-1, 0.5, 10**12])
def test_bad_lag(lag):
    with pytest.raises(ValueError, match="lag"):
        CASES["gaps"].model.stream(lag=lag)

"""Lists of rows, lists of tokens, rare symbols among other columns, and samples of sequences."""

import dask.bag
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fasthmm
from fasthmm.emissions import Autoregressive, Categorical, Gaussian, Independent
from tests.workflows import KINDS, LENGTHS, TABLE, fitted

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::fasthmm.SpareStateWarning"
)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("make", [np.array, np.ma.array, pd.Series])
def test_arrays_as_wide_as_the_model_are_rows(width, make):
    X = TABLE[["y", "wind"]].to_numpy()[:, :width]
    rows, model = list(map(make, X)), fasthmm.GaussianHMM(2, random_state=0)
    with pytest.raises(ValueError, match="rows or sequences"):
        model.fit(rows)
    assert model.fit(X).score(rows, LENGTHS) == model.score(X, LENGTHS)
    assert_array_equal(model.predict_proba(rows[:1]), model.predict_proba(X[:1]))
    with pytest.raises(ValueError, match="rows or sequences"):
        model.predict([make([1.0, 2.0, 3.0])])


def test_lists_of_tokens_are_sequences():
    model = fitted("symbols")[0]
    for first in (["a", "b"], ["a"], [None, "b"]):
        expected = model.score_sequences([*first, "c", "d"], [len(first), 2])
        assert_array_equal(model.score_sequences([first, ["c", "d"]]), expected)
    assert model.score([["a"], ["b"]]) == model.score(["a", "b"])


@pytest.mark.parametrize("symbols", [list("abcdxyz"), [0, 1, 2, 3, 50, 60, 70]])
def test_pooling_within_independent(symbols, tmp_path):
    codes = pd.factorize(TABLE["word"], sort=True)[0]
    codes[[5, 50]] = 4, 5
    X = TABLE[["y"]].assign(word=np.array(symbols)[codes])

    def fit(X, **settings):
        family = Independent({"word": Categorical(**settings), "y": Gaussian()})
        return fasthmm.HMM(3, family).fit(X, states=np.arange(100) // 7 % 3)

    by_hand = X.assign(word=codes.clip(max=4))
    expected = fit(by_hand).score(by_hand)
    fit(X, min_count=2).save(tmp_path / "model.hmm")
    model = fasthmm.load(tmp_path / "model.hmm")
    assert model.symbols_["word"].tolist() == symbols[:4]
    X.loc[5, "word"] = symbols[6]
    assert_allclose(model.score(X[["word", "y"]]), expected)
    assert_allclose(model.score([X[:40], X[40:]]), model.score(X, [40, 60]))
    stream = model.stream()
    for row in X.to_dict("records"):
        stream.update(row)
    assert_allclose(stream.log_likelihood, expected)
    assert set(model.sample(2000, 0)[0][:, 1]) == {*symbols[:4], None}
    assert "word" in model.summary()
    with pytest.raises(ValueError, match="within Independent"):
        model.fit(dask.bag.from_sequence([X, X]))


def test_skipping_within_independent():
    X = TABLE[["word", "y"]]
    family = Independent({"y": Gaussian(), "word": Categorical(unknown_symbols="missing")})
    model = fasthmm.HMM(2, family, random_state=0, n_init=1).fit(X)
    assert model.score([["a", 0.5], ["new", 1.0]]) == model.score([["a", 0.5], [None, 1.0]])
    assert_allclose(model.score(X), model.monitor_.history[-1], rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_each_sampled_sequence_starts_afresh(kind):
    model, X, covariates = fitted(kind)
    rows, states = model.sample(random_state=0, currstate=2, lengths=LENGTHS, covariates=covariates)
    assert rows.shape == X.shape and states[[0, 40, 65]].tolist() == [2, 2, 2]
    assert np.isfinite(model.score(rows, LENGTHS, covariates=covariates))


def test_sampled_lags_stay_within_a_sequence():
    family = Autoregressive(1, intercepts=[[0.0]], coefficients=[[[[0.99]]]], covars=[[[1.0]]])
    model = fasthmm.HMM(1, family)
    model.startprob_, model.transmat_ = [1.0], [[1.0]]
    rows = model.sample(random_state=0, lengths=[20] * 200)[0]
    assert 0.8 < rows[::20].std() < 1.2


@pytest.mark.parametrize(
    ("n_samples", "lengths"), [(5, [2, 2]), (1, [2, 0]), (1, [1.5, 2.5]), (1, []), (1, [1e15])]
)
def test_bad_lengths_of_a_sample(n_samples, lengths):
    with pytest.raises(ValueError, match="lengths"):
        fitted("plain")[0].sample(n_samples, lengths=lengths)

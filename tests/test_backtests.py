"""One-step forecasts, a stream's forecasts, and renumbered states."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fasthmm
from tests.workflows import KINDS, LENGTHS, fitted, rows_of

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning", "ignore::fasthmm.SpareStateWarning"
)
LEVELS, ORDER = (0.05, 0.5, 0.95), [2, 0, 1]


def assert_same(found, expected, rows=slice(None)):
    for own, other in zip(found, expected, strict=True):
        assert (own is None) == (other is None)
        if own is not None:
            assert_allclose(own[rows], other, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_one_step_forecasts_are_those_of_each_prefix(kind):
    model, X, covariates = fitted(kind)
    found = model.one_step_forecasts(X, LENGTHS, quantiles=LEVELS, covariates=covariates)
    for past in (slice(0, 3), slice(0, 39), slice(40, 50), slice(65, 99)):
        row = [past.stop]
        known = {
            "covariates": rows_of(covariates, past),
            "future_covariates": rows_of(covariates, row),
        }
        assert_same(found, model.forecast(X.iloc[past], steps=1, **known), row)


def test_rows_without_their_lags_have_no_forecast():
    model, X, _ = fitted("autoregressive")
    X = X.to_numpy().copy()
    X[10] = np.nan
    mean = model.one_step_forecasts(X, LENGTHS).mean
    assert np.flatnonzero(np.isnan(mean)).tolist() == [0, 1, 11, 12, 40, 41, 65, 66]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_forecasts_as_its_model_does(kind):
    model, X, covariates = fitted(kind)
    stream, past, steps = model.stream(), slice(20), 1 if kind == "hamilton" else 3
    with pytest.raises(ValueError, match="has had 0"):
        stream.forecast()
    stream.update(X.iloc[past], rows_of(covariates, past))
    future = rows_of(covariates, slice(20, 20 + steps))
    options = {"steps": steps, "future_covariates": future, "random_state": 0}
    expected = model.forecast(X.iloc[past], covariates=rows_of(covariates, past), **options)
    for _ in range(2):  # It leaves the stream as it was.
        assert_same(stream.forecast(**options), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_reordered_models_answer_and_refit_alike(kind, tmp_path):
    model, X, covariates = fitted(kind)
    model, data = copy.deepcopy(model), {"X": X, "lengths": LENGTHS, "covariates": covariates}
    fasthmm.reorder_states(model, ORDER).save(tmp_path / "model.hmm")
    other = fasthmm.load(tmp_path / "model.hmm")
    assert other.n_parameters() == model.n_parameters()
    assert other.summary().splitlines()[:2] == model.summary().splitlines()[:2]
    assert_allclose(other.filter(**data), model.filter(**data)[:, ORDER], atol=1e-12)
    for each in (model, other):
        each.set_params(init_params="", n_iter=1).fit(X, covariates=covariates)
    assert_allclose(other.filter(**data), model.filter(**data)[:, ORDER], atol=1e-6)


def test_sparse_transitions_priors_and_names_follow():
    X = fitted("plain")[1]
    model = fasthmm.GaussianHMM(3, init_params="smc", startprob_prior=[1, 2, 3], random_state=0)
    model.transmat_ = sparse.csr_array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]])
    model.fit(X).state_names_ = ["a", "b", "c"]
    other = fasthmm.reorder_states(model, [1, 0, 2])
    assert other.state_names_.tolist() == ["b", "a", "c"]
    assert_array_equal(other.startprob_prior, [2, 1, 3])
    assert_allclose(other.filter(X), model.filter(X)[:, [1, 0, 2]], atol=1e-12)
    assert other.summary().splitlines()[:2] == model.summary().splitlines()[:2]


def test_what_cannot_be_reordered():
    model, X, _ = fitted("plain")
    for order in ([0, 1], [0, 1, 1], [0.0, 1.0, 2.0], None):
        with pytest.raises(ValueError, match="each of 0 to 2 once"):
            fasthmm.reorder_states(model, order)
    with pytest.raises(ValueError, match="posterior"):
        fasthmm.reorder_states(fasthmm.VariationalGaussianHMM(3), ORDER)
    with pytest.raises(ValueError, match="left-to-right"):
        fasthmm.reorder_states(fasthmm.left_to_right(fasthmm.GaussianHMM(3)).fit(X), ORDER)

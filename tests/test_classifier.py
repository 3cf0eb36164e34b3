"""One model for each class, against Bayes' rule and on real speech."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import fasthmm
from fasthmm import HMMClassifier
from tests.normal.helpers import DATA
from tests.workflows import KINDS, LENGTHS, unfitted

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("kind", KINDS)
def test_bayes_rule(kind):
    model, X, covariates = unfitted(kind)
    data = {"lengths": LENGTHS, "covariates": covariates}
    classifier = HMMClassifier(model).fit(X, ["b", "a", "b"], **data)
    scores = np.array([each.score_sequences(X, **data) for each in classifier.models_]).T
    expected = softmax(scores + np.log([1 / 3, 2 / 3]), axis=1)
    assert_allclose(classifier.predict_proba(X, **data), expected, atol=1e-12)
    assert classifier.predict(X, **data).tolist() == ["b", "a", "b"]
    pieces = [slice(0, 40), slice(40, 65), slice(65, 100)]
    others = None if covariates is None else [covariates[rows] for rows in pieces]
    again = HMMClassifier(clone(model).set_params(n_jobs=1))
    again.fit([X[rows] for rows in pieces], ["b", "a", "b"], covariates=others)
    assert_array_equal(again.predict_log_proba(X, **data), classifier.predict_log_proba(X, **data))


def test_each_class_is_fitted_to_its_own_rows():
    X = np.array([[1, 3], [9, 11], [2, 2]])
    classifier = HMMClassifier(fasthmm.PoissonHMM(1), class_prior="uniform").fit(X, [0, 1, 0])
    assert_allclose([each.lambdas_.item() for each in classifier.models_], [2, 10])
    assert_array_equal(classifier.class_prior_, [0.5, 0.5])
    assert classifier.set_params(class_prior=[0, 1]).fit(X, [0, 1, 0]).predict(X).all()


@pytest.mark.parametrize("symbols", ["abc", [0, 1, 2]])
@pytest.mark.parametrize("kind", [fasthmm.CategoricalHMM, fasthmm.VariationalCategoricalHMM])
def test_a_symbol_that_a_class_lacks_does_not_rule_it_out(kind, symbols):
    a, b, c = symbols
    classifier = HMMClassifier(kind(1)).fit([[a, b, a], [c, b, c, c]], [0, 1])
    assert classifier.predict([[a] * 9 + [c], [c] * 9 + [a]]).tolist() == [0, 1]


def test_sequences_of_named_rows():
    X = [[{"a": 1, "b": 9}, {"b": 8, "a": 2}], [{"a": 9, "b": 1}]]
    classifier = HMMClassifier(fasthmm.PoissonHMM(1)).fit(X, [0, 1])
    assert classifier.predict([[{"b": 1, "a": 8}], [{"b": 8, "a": 1}]]).tolist() == [1, 0]


def test_a_clone_keeps_starting_values():
    model = fasthmm.GaussianHMM(2, init_params="smc")
    model.transmat_ = np.eye(2)
    assert_array_equal(clone(HMMClassifier(model)).model.transmat_, np.eye(2))


def test_refusals():
    classifier = HMMClassifier(fasthmm.PoissonHMM(1))
    with pytest.raises(NotFittedError):
        classifier.predict([[1]])
    with pytest.raises(ValueError, match="3 labels, but X has 2"):
        classifier.fit([[1], [2]], [0, 1, 1])
    with pytest.raises(ValueError, match="list of sequences"):
        classifier.fit(pd.DataFrame({"x": [1, 2]}), [0, 1])
    with pytest.raises(ValueError, match="varies within 7"):
        classifier.fit([1, 2, 3], [0, 1, 1], groups=[7, 8, 7])


@pytest.mark.skipif(not DATA.exists(), reason="the shared data is absent")
def test_japanese_vowels():
    train, test = (pd.read_csv(DATA / f"japanese_vowels_{part}.csv") for part in ("train", "test"))
    classifier = HMMClassifier(fasthmm.left_to_right(fasthmm.GaussianHMM(5, random_state=0)))
    classifier.fit(train.drop(columns="speaker"), train["speaker"], groups="seq")
    accuracy = classifier.score(test.drop(columns="speaker"), test["speaker"], groups="seq")
    assert round(370 * accuracy) >= 360


@pytest.mark.parametrize("lack", [None, np.nan, ""])
def test_a_missing_class_is_refused(lack):
    classifier = fasthmm.HMMClassifier(fasthmm.PoissonHMM(1))
    with pytest.raises(ValueError, match="y lacks a class at position 1"):
        classifier.fit([[1, 2], [3], [9, 8]], np.array(["a", lack, "b"], object))

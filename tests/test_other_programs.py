"""fasthmm within programs that were written for hmmlearn or scikit-learn."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from hmmlearn import hmm, stats, vhmm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils import estimator_html_repr, get_tags
from sklearn.utils.estimator_checks import estimator_checks_generator

import fasthmm
from fasthmm.emissions import Gaussian, Independent, Poisson
from tests.compat.threads import one_thread  # noqa: F401
from tests.test_faults import ALL, KINDS, data

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.usefixtures("one_thread"),
]


def run(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


REPLACED = """
import importlib.util, pickle, sys
import numpy as np, pytest, fasthmm
fasthmm.replace_hmmlearn()
fasthmm.replace_hmmlearn()
import hmmlearn.hmm
from hmmlearn.base import _BaseHMM
from hmmlearn.stats import log_multivariate_normal_density
assert hmmlearn.hmm is fasthmm.hmm and _BaseHMM is fasthmm.base.BaseHMM
assert importlib.util.find_spec("hmmlearn") and hmmlearn.__version__ == "0.3.3"
with pytest.raises(ModuleNotFoundError):
    import hmmlearn._hmmc
with open(sys.argv[1], "rb") as file:
    cases = pickle.load(file)
for name, model, X, score, posteriors in cases:
    assert type(model) is getattr(fasthmm, name)
    model.save(sys.argv[1] + ".hmm")
    for each in model, pickle.loads(pickle.dumps(model)), fasthmm.load(sys.argv[1] + ".hmm"):
        assert each.score(X) == pytest.approx(score, rel=1e-10)
        assert np.allclose(each.predict_proba(X), posteriors, rtol=0, atol=1e-10)
        assert each.monitor_.iter and each.sample(3)[0].shape == (3, X.shape[1])
    assert model.set_params(init_params="").fit(X).score(X) > score - 0.1
"""


def test_imports_and_pickles_of_hmmlearn_become_fasthmms(tmp_path):
    cases = []
    for family in ALL:
        name, X = family.__name__, data(family)
        theirs = getattr(vhmm if "Variational" in name else hmm, name)(2, random_state=0).fit(X)
        cases.append((name, theirs, X, theirs.score(X), theirs.predict_proba(X)))
    assert len(cases) == 7
    (tmp_path / "models").write_bytes(pickle.dumps(cases))
    run(REPLACED, tmp_path / "models")


def test_it_is_too_late_once_hmmlearn_has_been_imported():
    with pytest.raises(RuntimeError, match="imported already"):
        fasthmm.replace_hmmlearn()
    assert sys.modules["hmmlearn.hmm"] is hmm is not fasthmm.hmm


def test_a_subclass_keeps_its_own_attributes_from_a_pickle():
    theirs = hmm.GaussianHMM(2, random_state=0).fit(X := data(fasthmm.GaussianHMM))
    ours = object.__new__(type("Sub", (fasthmm.GaussianHMM,), {}))
    ours.__setstate__(vars(theirs) | {"note": "mine"})
    assert (ours.note, ours.min_covar) == ("mine", 1e-3)
    assert ours.score(X) == pytest.approx(theirs.score(X), rel=1e-10)


@pytest.mark.parametrize("kind", KINDS)
def test_the_normal_density_is_hmmlearns(kind):
    rng = np.random.default_rng(0)
    X, means, roots = rng.normal(size=(9, 3)), rng.normal(size=(2, 3)), rng.normal(size=(2, 3, 5))
    full = roots @ roots.mT
    covars = {"full": full, "tied": full[0], "diag": full[:, 0] ** 2, "spherical": full[:, 0, 0]}
    arguments = X, means, covars[kind], kind
    expected = stats.log_multivariate_normal_density(*arguments)
    assert_allclose(fasthmm.stats.log_multivariate_normal_density(*arguments), expected, rtol=1e-11)
    with pytest.raises(ValueError, match="2 columns"):
        fasthmm.stats.log_multivariate_normal_density(X[:, :2], *arguments[1:])


def test_a_row_of_symbols_and_a_column_of_lengths():
    X = np.array([0, 0, 1, 2, 2, 1, 0, 2])
    model = fasthmm.CategoricalHMM(2, random_state=0, n_init=1).fit(X)
    assert_array_equal(model.predict_proba(X[None]), model.predict_proba(X))
    assert model.score(X, np.array([[3], [5]])) == model.score(X, [3, 5])
    with pytest.raises(ValueError, match="one column"):
        model.score(X.reshape(2, 4))
    with pytest.raises(ValueError, match="column"):
        model.stream().update(X[:2])


@pytest.mark.parametrize("y", [[0, 1, 1, 0], [1, 2, 2, 1], list("abba"), np.ones(4, bool)])
def test_labels_in_the_place_of_lengths_are_named(y):
    with pytest.raises(ValueError, match=r"scikit-learn's y.*states="):
        fasthmm.GaussianHMM().fit([0.1, 0.5, 0.2, 0.9], y)


@pytest.mark.parametrize("family", ALL)
def test_the_width_and_the_tag(family):
    model, X = family(2, n_init=1, n_iter=2, random_state=0), data(family)
    assert get_tags(model).input_tags.allow_nan and not hasattr(model, "n_features_in_")
    assert model.fit(X).n_features_in_ == X.shape[1]


def test_a_notebook_shows_a_model_before_and_after_its_fit():
    assert "HMM" in estimator_html_repr(fasthmm.HMM())
    frame = pd.DataFrame({"a": [0.1, 0.4, 0.3], "b": [1, 0, 4]})
    model = fasthmm.HMM(1, Independent({"a": Gaussian(), "b": Poisson()})).fit(frame)
    assert model.n_features_in_ == 2 and "HMM" in estimator_html_repr(model)


def test_requests_for_metadata_are_saved(tmp_path):
    model = fasthmm.PoissonHMM().fit([1, 2, 3])
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(lengths=True, states="known").save(tmp_path / "model")
    requests = fasthmm.load(tmp_path / "model").get_metadata_routing().fit.requests
    assert requests == model.get_metadata_routing().fit.requests and requests["states"] == "known"


class WithoutY(fasthmm.GaussianHMM):
    """The checks pass a `y` even to estimators that need none, where `lengths` belongs."""

    def fit(self, X, y=None, sample_weight=None):
        return super().fit(X, sample_weight=sample_weight)

    def partial_fit(self, X, y=None):
        return super().partial_fit(X)

    def score(self, X, y=None):
        return super().score(X)


BY_SEQUENCE = "a weight belongs to a sequence, not to a row"
IN_ORDER = "a row's state depends on its neighbours, and score_samples returns a pair"
WORDING = "the input is refused, but not in scikit-learn's words"
CANNOT_APPLY = {
    "check_sample_weights_pandas_series": BY_SEQUENCE,
    "check_sample_weights_not_an_array": BY_SEQUENCE,
    "check_sample_weights_list": BY_SEQUENCE,
    "check_sample_weights_shape": BY_SEQUENCE,
    "check_sample_weights_not_overwritten": BY_SEQUENCE,
    "check_sample_weight_equivalence_on_dense_data": BY_SEQUENCE,
    "check_all_zero_sample_weights_error": BY_SEQUENCE,
    "check_methods_sample_order_invariance": IN_ORDER,
    "check_methods_subset_invariance": IN_ORDER,
    "check_fit1d": "a 1-D array is one column",
    "check_fit2d_predict1d": WORDING,
    "check_complex_data": WORDING,
    "check_estimators_empty_data_messages": WORDING,
    "check_n_features_in_after_fitting": WORDING,
    "check_dtype_object": "a dict among numbers raises ValueError, like all bad input",
}
CHECKS = list(estimator_checks_generator(WithoutY(2, n_init=1, n_iter=3, random_state=0)))


@pytest.mark.parametrize(("model", "check"), CHECKS, ids=[each.func.__name__ for _, each in CHECKS])
def test_scikit_learns_checks(model, check):
    if reason := CANNOT_APPLY.get(check.func.__name__):
        with pytest.raises((AssertionError, IndexError, TypeError, ValueError)):
            check(model)
        pytest.skip(reason)
    check(model)

"""`from_hmmlearn`, and the helpers of `utils`."""

import numpy as np
import pytest
from hmmlearn import hmm, vhmm
from numpy.testing import assert_allclose, assert_array_equal

import fasthmm
from fasthmm.utils import fill_covars, log_normalize, normalize
from tests.compat.threads import one_thread  # noqa: F401
from tests.test_faults import ALL, KINDS, data

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.usefixtures("one_thread"),
]
CASES = [
    pytest.param(family, settings, id=f"{family.__name__}{list(settings.values())}")
    for family in ALL
    for settings in (
        [{"covariance_type": kind} for kind in KINDS]
        if hasattr(family(), "covariance_type")
        else [{}]
    )
]


@pytest.mark.parametrize(("family", "settings"), CASES)
def test_a_converted_model_answers_alike_and_fits_on(family, settings):
    name, X = family.__name__, data(family)
    settings = settings | ({"n_mix": 2} if name == "GMMHMM" else {})
    theirs = getattr(vhmm if "Variational" in name else hmm, name)(2, random_state=0, **settings)
    ours = fasthmm.from_hmmlearn(theirs.fit(X))
    assert type(ours) is family
    assert ours.score(X[:50]) == pytest.approx(theirs.score(X[:50]), rel=1e-10)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-10)
    assert ours.sample(3)[0].shape == (3, X.shape[1])
    assert not np.shares_memory(ours.transmat_, theirs.transmat_)
    for setting in "min_covar", "covars_prior":
        assert getattr(ours, setting, None) is None
    ours.set_params(init_params="").fit(X)
    assert ours.score(X) > theirs.score(X) - 0.1


def test_settings_that_were_chosen_carry_over():
    ours = fasthmm.from_hmmlearn(hmm.GaussianHMM(3, min_covar=0.5, covars_prior=2.0, n_iter=7))
    assert (ours.n_components, ours.min_covar, ours.covars_prior, ours.n_iter) == (3, 0.5, 2.0, 7)


@pytest.mark.parametrize("model", [None, fasthmm.GaussianHMM(), type("Sub", (hmm.GMMHMM,), {})()])
def test_what_is_not_hmmlearns_own_is_refused(model):
    with pytest.raises(ValueError, match=type(model).__name__):
        fasthmm.from_hmmlearn(model)


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_normalizing_along_any_axis(axis):
    table = np.array([[1.0, 0, 3], [0, 0, 0]])
    expected = [[1, 0, 1], [0, 0, 0]] if axis == 0 else table / 4
    with np.errstate(divide="ignore"):
        logs = np.log(table) - 5000
    normalize(table, axis)
    log_normalize(logs, axis)
    assert_allclose(table, expected)
    assert_allclose(np.exp(logs), expected)


def test_spherical_variances_fill_one_matrix_a_state():
    for variances in [1, 2], [[1, 1, 1], [2, 2, 2]]:
        assert_array_equal(fill_covars(variances, "spherical", 2, 3), [np.eye(3), 2 * np.eye(3)])

"""Edits between calls, failed fits, and the user's own error settings."""

import pickle
import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning, NotFittedError

import fasthmm
from fasthmm import base, hmm, vhmm

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

STATES = np.repeat([0, 1, 0, 1], 30)
_NOISE = np.random.default_rng(0).normal(size=(120, 2))
X = _NOISE @ [[1, 0.8], [0, 0.6]] + 4 * STATES[:, None]
QUICK = {"random_state": 0, "n_init": 1, "n_iter": 5}


class Hooked(hmm.GaussianHMM):
    def _do_mstep(self, stats):
        super()._do_mstep(stats)


@pytest.mark.parametrize("kind", [hmm.GaussianHMM, vhmm.VariationalGaussianHMM, Hooked])
def test_a_warning_that_is_made_an_error_leaves_the_model_as_it_was(kind):
    model = kind(2, **QUICK).fit(X).set_params(n_iter=1)
    score, history = model.score(X), list(model.monitor_.history)
    with warnings.catch_warnings(action="error"), pytest.raises(ConvergenceWarning):
        model.fit(X + 9)
    assert model.score(X) == score
    assert list(model.monitor_.history) == history


def test_a_failed_fit_leaves_a_counted_model_converged():
    model = hmm.GaussianHMM(2).fit(X, states=STATES)
    with pytest.raises(ValueError, match="random_state"):
        model.set_params(random_state="seed").fit(X)
    assert model.monitor_.converged


@pytest.mark.parametrize("kind", [hmm.GaussianHMM, hmm.GMMHMM, vhmm.VariationalGaussianHMM, Hooked])
def test_a_refit_warns_of_just_the_edits_that_it_overwrites(kind, caplog):
    model = pickle.loads(pickle.dumps(kind(2, **QUICK).fit(X))).fit(X)
    assert not caplog.messages
    model.transmat_ = [[0.5, 0.5], [0.5, 0.5]]
    model.means_[0] += 1
    model.fit(X)
    assert sorted(message.split()[0] for message in caplog.messages) == ["means_", "transmat_"]


def test_online_steps_are_no_edits(caplog):
    hmm.GaussianHMM(2, **QUICK).partial_fit(X).partial_fit(X).fit(X)
    assert not caplog.messages


def test_a_variational_refit_says_that_it_starts_from_the_posterior(caplog):
    model = vhmm.VariationalGaussianHMM(2, **QUICK).fit(X).set_params(init_params="")
    model.transmat_posterior_ += 1
    model.means_ += 1
    model.fit(X)
    assert not caplog.messages
    model.covars_ = 2 * model.covars_
    model.fit(X)
    assert caplog.messages == [
        "covars_ is set, but will be overwritten: the fit starts from scale_posterior_"
    ]


@pytest.mark.parametrize("kind", [hmm.GaussianHMM, vhmm.VariationalGaussianHMM])
def test_another_covariance_type_never_misreads_the_covariances(kind):
    model = kind(2, "tied", **QUICK).fit(X)
    score, covars = model.score(X), model.covars_
    with pytest.raises(ValueError, match="covariance_type='diag' cannot"):
        model.set_params(covariance_type="diag").score(X)
    for able in "full", "tied":
        assert model.set_params(covariance_type=able).score(X) == pytest.approx(score, rel=1e-12)
        assert np.array_equal(model.covars_, covars)


def test_none_unsets_the_covariances():
    model = hmm.GaussianHMM(2, **QUICK).fit(X)
    model.covars_ = None
    assert not hasattr(model, "covars_")
    with pytest.raises(NotFittedError, match="lacks covars_"):
        model.score(X)


def test_harmless_underflow_is_no_error_under_strict_settings():
    rng = np.random.default_rng(0)
    counts = rng.multinomial(6, np.array([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]])[STATES])
    counts *= 1 + 50 * STATES[:, None]

    def results():
        model = hmm.PoissonHMM(2, random_state=0).fit(counts).partial_fit(counts)
        shares = hmm.MultinomialHMM(2, random_state=0).fit(counts).emissionprob_
        return shares, model.forecast(counts, steps=2).mean, model.pseudo_residuals(counts)

    with np.errstate(all="raise"):
        strict = results()
    np.testing.assert_equal(strict, results())


def test_the_variational_base_is_where_hmmlearn_has_it():
    assert isinstance(fasthmm.VariationalGaussianHMM(), base.VariationalBaseHMM)

    class Own(base.VariationalBaseHMM):
        pass

    with pytest.raises(NotImplementedError, match="Own has no variational family"):
        Own(2).fit(X)


def test_fit_alone_warns_of_a_spare_state():
    cycle, spare = np.tile([0, 1, 2], 200), base.SpareStateWarning
    model = hmm.CategoricalHMM(5, random_state=0)

    class OwnStart(hmm.CategoricalHMM):
        def _init(self, X, lengths=None):
            super()._init(X, lengths)

    with warnings.catch_warnings(action="error", category=spare):
        with pytest.raises(spare, match=r"n_components=5.*select_n_components"):
            model.fit(cycle)
        assert not hasattr(model, "transmat_")
        assert fasthmm.select_n_components(model, cycle, candidates=[3, 5]).model.n_components == 3
        model.partial_fit(cycle)
        OwnStart(5, random_state=0).fit(cycle)
        hmm.CategoricalHMM(3, random_state=0).fit(cycle)

"""Settings, edits and covariates that must not pass unnoticed."""

import numpy as np
import pytest
from numpy.random import default_rng
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fasthmm
from fasthmm import HMM, GaussianHMM
from fasthmm.emissions import Gamma, Gaussian, Independent, Poisson, StudentT, VonMises
from tests.saved_models import MODELS, data, fitted

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

PATH = (default_rng(0).random(1000) > 0.95).cumsum() % 2
X = default_rng(1).normal(3.0 * PATH)
WIND = default_rng(2).normal(size=1000)


def reloaded(model, tmp_path):
    model.save(tmp_path / "model")
    return fasthmm.load(tmp_path / "model")


def test_the_letters_of_hmmlearn_in_hmm():
    model = HMM(2, Gaussian(), params="stmc", init_params="stmc", random_state=0).fit(X)
    expected = GaussianHMM(2, random_state=0).fit(X)
    assert_array_equal(model.emission_.means, expected.means_)
    assert model.n_parameters() == 7


def test_a_letter_frees_its_parameter_in_every_part():
    parts = {0: Gaussian(covars=[[2], [2]]), 1: StudentT(dofs=[5, 5]), 2: Poisson()}
    table = np.c_[X, X[::-1], default_rng(0).poisson(1 + 5 * PATH)]
    model = HMM(2, Independent(parts), params="stml", random_state=0).fit(table)
    assert_array_equal(model.emission_[0].covars, 2)
    assert_array_equal(model.emission_[1].dofs, 5)
    assert_allclose(model.emission_[0].means, [[0], [3]], atol=0.2)
    assert_allclose(model.emission_[2].lambdas, [[1], [6]], atol=0.3)
    assert model.n_parameters() == 9


def test_a_letter_initialises_only_its_parameter():
    model = HMM(2, Gaussian(means=[[-1], [5]]), random_state=0).fit(X)
    covars = model.emission_.covars
    model.set_params(init_params="m", n_iter=0).fit(X)
    assert_array_equal(model.emission_.means, [[-1], [5]])
    assert_array_equal(model.emission_.covars, covars)


@pytest.mark.parametrize("setting", ["params", "init_params"])
def test_letters_that_mean_nothing(setting):
    with pytest.raises(ValueError, match=rf"^{setting} has 'wx'.* 'm' \(means\), 'c' \(covars\)$"):
        HMM(2, Gaussian(), **{setting: "stxw"}).fit(X)
    with pytest.raises(ValueError, match=r"has 'm'.* Gamma .* 'e' \(all of the emissions\)$"):
        HMM(2, Gamma(), **{setting: "stm"}).partial_fit(np.exp(X))


def test_a_model_with_such_letters_still_loads_and_serves(tmp_path):
    model = HMM(2, Gaussian(), random_state=0).fit(X).set_params(params="stex")
    assert reloaded(model, tmp_path).aic(X) == 14 - 2 * model.score(X)


@pytest.mark.parametrize("extra", [np.ones(1000), 2 * WIND + 1, np.zeros(1000)])
def test_covariates_that_add_nothing_are_not_counted(extra, tmp_path):
    wider = np.c_[WIND, extra]
    model = HMM(2, Gaussian(), random_state=0).fit(X, covariates=wider)
    assert model.n_parameters() == reloaded(model, tmp_path).n_parameters() == 9
    assert "Separation" not in model.summary()
    model.set_params(init_params="")
    assert model.fit(X, covariates=np.c_[WIND, WIND**2]).n_parameters() == 11
    assert model.fit(X, covariates=np.c_[WIND > 0, WIND <= 0]).n_parameters() == 9
    assert model.fit(X, covariates=np.ones((1000, 2))).n_parameters() == 7


def test_a_summary_notices_edits_and_online_steps(tmp_path):
    model = GaussianHMM(2, random_state=0).fit(X)
    assert "converged" in model.summary()
    model.means_[0] += 1
    for each in model, reloaded(model, tmp_path):
        assert "log-likelihood" not in each.summary()
        assert "Edited since: means." in each.summary()
    assert model.partial_fit(X).summary().splitlines()[1:3] == [
        "The parameters come from 1 step of partial_fit.",
        "",
    ]
    assert "converged" in model.fit(X).summary()
    assert "Edited" not in GaussianHMM(2, random_state=0).partial_fit(60 * PATH + X).summary()


def test_a_summary_shows_no_matrix_that_edited_coefficients_have_outdated():
    model = HMM(2, Gaussian(), random_state=0).fit(X, covariates=WIND)
    assert "expected dwell" in model.summary()
    model.transition_coefs_[0, 1, 0] = 5
    assert "expected dwell" not in model.summary()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("cause", ["a flag", "a threshold", "a steep slope"])
def test_a_summary_flags_separation(cause, seed, tmp_path):
    rng, path = default_rng(seed), [0]
    covariate = rng.random(1000) < 0.3 if cause == "a flag" else rng.normal(size=1000)
    leaving = {
        "a flag": 0.3 * covariate,
        "a threshold": covariate > 1,
        "a steep slope": 1 / (1 + np.exp(6 - 6 * covariate)),
    }[cause]
    for t in range(1, 1000):
        path.append(int(rng.random() > 0.1 if path[-1] else rng.random() < leaving[t]))
    x = rng.normal(5.0 * np.array(path))
    model = reloaded(HMM(2, Gaussian(), random_state=seed).fit(x, covariates=covariate), tmp_path)
    is_separated = cause != "a steep slope"
    assert_array_equal(model.separated_, [[False, is_separated], [False, False]])
    assert ("Separation in the transitions from 0 to 1." in model.summary()) == is_separated


def test_separation_of_staying_from_all_other_moves():
    rng = default_rng(0)
    flag = rng.random(1500) < 0.2
    path = ((flag | (rng.random(1500) < 0.2)) * rng.integers(1, 3, 1500)).cumsum() % 3
    model = HMM(3, Gaussian(), random_state=0).fit(rng.normal(8.0 * path), covariates=flag)
    assert_array_equal(model.separated_, ~np.eye(3, dtype=bool))


def compass(means, concentration=5.0):
    size = len(means)
    model = HMM(size, VonMises(np.c_[means], np.full((size, 1), concentration)))
    model.startprob_, model.transmat_ = np.full(size, 1 / size), 0.8 * np.eye(size) + 0.2 / size
    return model


def test_residuals_of_one_direction():
    residuals = compass([np.pi]).pseudo_residuals([np.pi, -np.pi, np.pi - 1, 1 - np.pi])
    expected = stats.norm.ppf(stats.vonmises.cdf([0, 0, -1, 1], 5))
    assert_allclose(residuals[:, 0], expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["forecast", "ordinary"])
@pytest.mark.parametrize("turn", [1.0, 3.0, -2.5])
def test_residuals_and_quantiles_of_angles_do_not_depend_on_where_north_is(kind, turn):
    model, turned = compass([0.0, 2.0]), compass([turn, 2.0 + turn])
    angles = model.sample(2000, random_state=0)[0]
    others = (angles + turn) % (2 * np.pi)
    residuals = model.pseudo_residuals(angles, kind=kind)
    assert_allclose(turned.pseudo_residuals(others, kind=kind), residuals, atol=1e-6)
    assert stats.kstest(residuals[:, 0], "norm").pvalue > 0.01
    ahead, other = model.forecast(angles, steps=3), turned.forecast(others, steps=3)
    spread = ahead.quantiles - ahead.mean[:, None]
    assert_allclose(other.quantiles - other.mean[:, None], spread, atol=1e-6)
    following = np.append(angles, ahead.quantiles[0, 0])
    assert model.pseudo_residuals(following)[-1, 0] == pytest.approx(stats.norm.ppf(0.05))


def arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, dict | tuple | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from arrays_in(each)
    elif isinstance(value, fasthmm.emissions.Emission):
        yield from arrays_in(vars(value))


@pytest.mark.parametrize("name", MODELS)
def test_no_result_shares_memory_with_the_model(name):
    model, (rows, more) = fitted(name), data(name)
    results = [model.sample(len(rows), **more), model.stream().probabilities]
    for method in "score_samples", "decode", "filter", "sample_posterior":
        results.append(getattr(model, method)(rows, **more))
    if not more:
        results += [model.forecast(rows, steps=2), model.get_stationary_distribution()]
    results.append(getattr(model, "symbols_", None))
    for result in arrays_in(results):
        for own in arrays_in(vars(model)):
            assert not (result.flags.writeable and np.may_share_memory(result, own))


@pytest.mark.parametrize("n_iter", [0, 3])
def test_a_variational_fit_leaves_no_attribute_that_is_another(n_iter):
    priors = {"transmat_prior": np.ones((2, 2)), "means_prior": np.ones((2, 1))}
    priors |= {"startprob_prior": np.ones(2), "beta_prior": np.ones(2), "dof_prior": np.ones(2)}
    model = fasthmm.VariationalGaussianHMM(2, n_iter=n_iter, random_state=0, **priors).fit(X)
    arrays = list(arrays_in(vars(model)))
    assert sum(np.may_share_memory(one, other) for one in arrays for other in arrays) == len(arrays)

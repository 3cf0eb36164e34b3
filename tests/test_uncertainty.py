"""Standard errors and intervals, against published values, closed forms and plain differences."""

import copy
import warnings

import dask.bag
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fasthmm
from fasthmm import HMM, emissions
from fasthmm._model.observations import Observations
from fasthmm.base import BaseHMM, UncertaintyWarning
from fasthmm.emissions import Bernoulli, Gamma, Gaussian, Independent, Regression, VonMises
from tests.families import CASES
from tests.test_transition_results import DATA, needs_data

pytestmark = pytest.mark.filterwarnings("error::fasthmm.base.UncertaintyWarning")


def regimes(n_rows=600, seed=0):
    model = HMM(2, Gaussian([[0.0], [3.0]], [[1.0], [2.0]]))
    model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
    return model.sample(n_rows, seed)


def gaussian(X, lengths=None, **settings):
    return fasthmm.GaussianHMM(2, random_state=0, **settings).fit(X, lengths)


def earthquakes():
    return pd.read_csv(DATA / "earthquakes.csv")["count"]


@needs_data
def test_earthquakes():
    X = earthquakes()
    result = fasthmm.PoissonHMM(2, random_state=0).fit(X).uncertainty(X)
    assert_allclose(result.standard_errors["lambdas"].ravel(), [0.71718, 1.38245], 0.005)
    assert_allclose(result.standard_errors["transmat"], [[0.037623] * 2, [0.063609] * 2], 0.005)
    assert result.on_boundary["startprob"].all()
    assert np.isnan(result.standard_errors["startprob"]).all()

    result = fasthmm.PoissonHMM(3, random_state=0).fit(X).uncertainty(X)
    assert np.argwhere(result.on_boundary["transmat"]).tolist() == [[2, 0]]
    assert_array_equal(np.isnan(result.intervals()["transmat"][0]), result.on_boundary["transmat"])


@needs_data
def test_elk():
    elk = pd.read_csv(DATA / "elk.csv")
    X, lengths = elk[["step_km", "angle"]], elk.groupby("ID", sort=False).size()
    water = (elk["dist_water"] - elk["dist_water"].mean()) / elk["dist_water"].std()
    water = water.to_frame()
    family = Independent({"step_km": Gamma(zero_mass=True), "angle": VonMises()})
    model = HMM(2, family, random_state=0).fit(X, lengths, covariates=water)
    result = model.uncertainty(X, lengths, covariates=water)
    ends = {name: np.hstack(pair) for name, pair in result.intervals().items()}
    assert_allclose(ends["step_km.means"], [[0.29362, 0.42225], [2.60406, 4.27889]], 0.003)
    assert_allclose(ends["step_km.sds"], [[0.30191, 0.46444], [3.43431, 5.41046]], 0.003)
    assert_allclose(ends["step_km.zero_mass"], [[0.000280, 0.014003], [np.nan] * 2], 0.01)
    expected = [[[0, 0], [0.29839, 0.25668]], [[0.44562, 0.46298], [0, 0]]]
    assert_allclose(result.standard_errors["transition_coefs"], expected, 0.005)
    assert {"transition_coefs[0, 1, dist_water]", "angle.means[1, angle]"} <= set(result.names)

    def shares(model):
        return [model.get_stationary_distribution([w])[0] for w in (-1, 0, 4)]

    share = result.of(shares)
    assert (share.lower > 0).all() and (share.upper < 1).all()
    assert (share.lower < share.estimate).all() and (share.estimate < share.upper).all()


@needs_data
def test_response_times():
    speed = pd.read_csv(DATA / "speed.csv")
    X, lengths = speed[["rt", "corr"]], speed.groupby("series").size()
    pay = speed["Pacc"].shift(fill_value=0)
    model = HMM(2, Independent({"rt": Gaussian(), "corr": Bernoulli()}), random_state=0)
    result = model.fit(X, lengths, covariates=pay).uncertainty(X, lengths, covariates=pay)
    assert model.score(X, lengths, covariates=pay) == pytest.approx(-248.972202, abs=1e-3)

    def published(model):
        values = model.emission_.values()
        odds = values["corr.probs"] / (1 - values["corr.probs"])
        return np.hstack([values["rt.means"], values["rt.covars"] ** 0.5, np.log(odds)])

    expected = [[0.01729, 0.01464, 0.1488], [0.01562, 0.01095, 0.2240]]
    assert_allclose(result.of(published).standard_error, expected, 0.01)
    errors = result.standard_errors["transition_coefs"][[0, 1], [1, 0]]
    assert_allclose(errors, [[0.8421, 2.6212], [0.9934, 3.1562]], 0.01)


@needs_data
def test_response_times_on_the_pay_off():
    speed = pd.read_csv(DATA / "speed.csv")
    X, lengths = speed[["rt", "corr"]], speed.groupby("series").size()
    pay = speed[["Pacc"]].assign(before=speed["Pacc"].shift(fill_value=0))
    parts = {"rt": Regression(Gaussian(), ["Pacc"]), "corr": Regression(Bernoulli(), ["Pacc"])}
    model = HMM(2, Independent(parts), random_state=0).fit(X, lengths, covariates=pay)
    result = model.uncertainty(X, lengths, covariates=pay)
    errors = result.standard_errors
    assert_allclose(errors["rt.coefficients"][:, 0], [[0.02641, 0.11652], [0.05251, 0.09395]], 0.01)
    assert_allclose(errors["corr.coefficients"][:, 0], [[0.2487, 1.1615], [0.5926, 1.1957]], 0.01)
    expected = [[0.7804, 2.4696], [0.9855, 3.1166]]
    assert_allclose(errors["transition_coefs"][[0, 1], [1, 0]], expected, 0.01)
    assert "rt.coefficients[1, 0, Pacc]" in result.names
    for method in "sandwich", "bootstrap":
        options = {"covariates": pay, "method": method, "n_replicates": 60, "random_state": 0}
        other = model.uncertainty(X, lengths, **options).standard_errors["rt.coefficients"]
        assert (abs(np.log2(other / errors["rt.coefficients"])) < 1).all()

    zero = [[[np.nan, 0]]]
    model.set_params(fixed={"rt.coefficients": zero, "corr.coefficients": zero})
    score = model.fit(X, lengths, covariates=pay).score(X, lengths, covariates=pay)
    assert score == pytest.approx(-248.972202, abs=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_the_covariance_inverts_the_curvature_of_the_score(name):
    """Along a column of the covariance, the log-likelihood falls by half its squared length."""
    case = CASES[name]
    X, lengths = case.draw(1500, gaps=name != "multinomial")[0], [50] * 30
    model = case.model(init_params="", tol=1e-7).fit(X, lengths)
    result = model.uncertainty(X, lengths)
    coordinates = result._coordinates
    for seed in range(3):
        direction = np.random.default_rng(seed).normal(size=result._root.shape[1])
        point = result._root @ direction / np.linalg.norm(direction) * 0.02
        up, down = (model._with_model(coordinates.at(each * point)) for each in (1, -1))
        fall = 2 * model.score(X, lengths) - up.score(X, lengths) - down.score(X, lengths)
        assert fall == pytest.approx(0.02**2, rel=0.01)
    for parameter, (lower, upper) in result.intervals().items():
        known, estimate = ~result.on_boundary[parameter], result.estimates[parameter]
        assert (lower[known] < estimate[known]).all() and (estimate[known] < upper[known]).all()


@pytest.mark.parametrize("method", ["hessian", "sandwich", "bootstrap"])
def test_known_states_give_the_textbook_errors(method):
    X, states = regimes(3000)
    model = fasthmm.GaussianHMM(2).fit(X, states=states)
    result = model.uncertainty(X, states=states, method=method, n_replicates=400, random_state=0)
    errors, counts, variances = result.standard_errors, np.bincount(states), model.covars_.ravel()
    tolerance = 1e-3 if method == "hessian" else 0.2
    assert errors["covars"].shape == model.covars_.shape
    assert_allclose(errors["means"].ravel(), np.sqrt(variances / counts), tolerance)
    assert_allclose(errors["covars"].ravel(), variances * np.sqrt(2 / counts), tolerance)
    binomial = np.sqrt(model.transmat_.prod(axis=1) / np.bincount(states[:-1]))
    assert_allclose(errors["transmat"][:, 0], binomial, tolerance)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1e-12), (0, 1e12), (1e6, 1), ("mean", 1e-9)])
def test_units_do_not_matter(origin, unit):
    X = regimes()[0]
    model = gaussian(X)
    expected = model.uncertainty(X).standard_errors
    origin = -model.means_[0, 0] if origin == "mean" else origin
    model.means_, model.covars_ = (model.means_ + origin) * unit, model.covars_ * unit**2
    errors = model.uncertainty((X + origin) * unit).standard_errors
    for name, power in ("means", 1), ("covars", 2), ("transmat", 0):
        assert_allclose(errors[name] / unit**power, expected[name], 1e-3)


def driven():
    z = np.random.default_rng(0).normal(size=(1500, 1))
    truth = HMM(2, Gaussian([[0.0], [3.0]], [[1.0], [1.0]]))
    truth.startprob_, truth.transition_coefs_ = [1, 0], [[[0, 0], [-2, 1]], [[-1, -1], [0, 0]]]
    return truth.sample(len(z), 0, covariates=z)[0], z


def slope_errors(X, z, **options):
    model = HMM(2, Gaussian(), random_state=0).fit(X, covariates=z)
    return model.uncertainty(X, covariates=z, **options).standard_errors["transition_coefs"][
        ..., 1:
    ]


def test_a_covariate_far_from_zero_is_identified():
    X, z = driven()
    assert_allclose(slope_errors(X, z + 2000), slope_errors(X, z), 0.01)


def test_collinear_covariates_are_named():
    X, z = driven()
    other = np.random.default_rng(1).normal(size=z.shape)
    with pytest.warns(UncertaintyWarning, match=r"not identify transition_coefs\[0, 1, 0\]"):
        errors = slope_errors(X, np.hstack([z, 3 * z, other]))
    assert np.isnan(errors[[0, 1], [1, 0], :2]).all()
    assert_allclose(errors[..., 2], slope_errors(X, np.hstack([z, other]))[..., 1], 0.01)


def test_twin_states_have_no_errors():
    X = np.random.default_rng(0).poisson(4, 300)
    model = fasthmm.PoissonHMM(2)
    model.startprob_, model.transmat_ = [0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]]
    model.lambdas_ = np.full((2, 1), X.mean())
    with pytest.warns(UncertaintyWarning):
        assert np.isnan(model.uncertainty(X).standard_errors["transmat"]).all()


@pytest.mark.parametrize("seed", range(4))
def test_a_curved_ridge_is_found_and_what_is_constant_on_it_has_an_error(seed):
    X = (np.random.default_rng(seed).random((400, 1)) < 0.3).astype(int)
    model = HMM(2, Bernoulli([[0.1], [0.8]]), init_params="st", params="se").fit(X, [1] * 400)
    with pytest.warns(UncertaintyWarning, match=r"not identify startprob\[0\]"):
        result = model.uncertainty(X, [1] * 400)
    assert result.unidentified["probs"].all() and np.isnan(result.covariance).all()
    chance = result.of(lambda m: [m.startprob_ @ m.emission_.probs[:, 0], m.startprob_[0]])
    assert_allclose(chance.standard_error, [X.std() / 20, np.nan], 0.01)


@pytest.mark.parametrize("method", ["hessian", "sandwich", "bootstrap"])
def test_a_model_off_its_maximum_says_so(method):
    X = regimes()[0]
    model = gaussian(X)
    model.means_[1] += 0.4
    with pytest.warns(UncertaintyWarning, match=r"not at a maximum.*means\[1, 0\]"):
        result = model.uncertainty(X, method=method)
    assert not result.at_maximum and np.isnan(result.standard_errors["means"]).all()
    assert np.isnan(result.of(lambda m: m.means_[0, 0]).lower) and "not at a max" in str(result)


@pytest.mark.parametrize("seed", range(5))
def test_stopping_at_tol_changes_no_error(seed):
    X = regimes(300, seed)[0] + np.random.default_rng(seed).normal(size=(300, 1))
    rough, fine = (gaussian(X, tol=tol).uncertainty(X).standard_errors for tol in (1e-4, 1e-10))
    for name in rough:
        assert_allclose(rough[name], fine[name], 0.02, err_msg=name)


def test_presets_have_no_error_and_floors_are_boundaries():
    X = regimes()[0]
    model = fasthmm.GaussianHMM(2, init_params="mc", params="tmc", min_covar=1.5, random_state=0)
    model.startprob_, model.transmat_ = [0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]]
    result = model.fit(X).uncertainty(X)
    assert_array_equal(result.standard_errors["startprob"], 0)
    assert_array_equal(result.intervals()["startprob"], [[0.5, 0.5]] * 2)
    assert_array_equal(result.on_boundary["covars"], model.covars_ == 1.5)
    assert result.on_boundary["covars"].sum() == 1
    assert np.isnan(result.of(lambda m: m.covars_.min()).standard_error)
    assert result.of(lambda m: m.startprob_[0])[1:] == (0, 0.5, 0.5)


@pytest.mark.parametrize("kind", ["diag", "full", "spherical"])
def test_a_collapsed_state_has_no_tiny_interval(kind):
    X = np.r_[np.full(30, 2.0), np.random.default_rng(0).normal(5, 1, 100)]
    covars = {"diag": [[0.1], [1]], "full": [[[0.1]], [[1]]], "spherical": [0.1, 1]}[kind]
    model = HMM(2, Gaussian([[2.0], [5.0]], covars, kind), n_init=1).fit(X)
    errors = model.uncertainty(X).standard_errors
    assert_allclose(errors["means"].ravel(), [np.nan, X[30:].std() / 10], 0.01)


def test_separation_is_a_boundary():
    z = np.random.default_rng(0).normal(size=400)
    states = np.random.default_rng(1).integers(2, size=400)
    for t in range(1, 400):
        states[t] = states[t] if states[t - 1] else z[t] > 0
    X = np.random.default_rng(2).normal(10 * states)
    with warnings.catch_warnings(action="ignore"):
        model = HMM(2, Gaussian(), random_state=0).fit(X, covariates=z)
    result = model.uncertainty(X, covariates=z)
    assert result.on_boundary["transition_coefs"][0, 1].all()
    assert (result.standard_errors["transition_coefs"][1, 0] < 0.2).all()


def test_sparse_and_structural_zeros():
    matrix = np.array([[0.8, 0.2, 0], [0, 0.8, 0.2], [0.2, 0, 0.8]])
    errors = []
    for form in np.array, sparse.csr_array:
        model = CASES["poisson"].model(init_params="")
        model.transmat_ = form(matrix)
        X = model.sample(500, 0)[0]
        result = model.fit(X).uncertainty(X)
        errors.append(result.standard_errors["transmat"])
        assert "transmat[2, 0]" in result.names and "transmat[0, 2]" not in result.names
    assert_array_equal(errors[0] > 0, matrix > 0)
    assert_allclose(errors[1].toarray(), errors[0], 1e-3)


@pytest.mark.parametrize("name", ["student-diag", "negative-binomial"])
def test_limits_of_a_family_give_no_error(name):
    """Normal data takes a t's degrees of freedom up, and even counts a dispersion to zero."""
    rng, limit = np.random.default_rng(0), "dofs" if "student" in name else "dispersions"
    X = rng.uniform(0, 1, 400) if "student" in name else rng.binomial(10, 0.5, 400)
    result = HMM(1, CASES[name].blank()).fit(X).uncertainty(X)
    assert result.on_boundary[limit].all() and np.isnan(result.standard_errors[limit]).all()
    location = next(each for key, each in result.standard_errors.items() if each.any())
    assert 0.9 < location.item() / (X.std() / 20) < 1.6


def test_functions_and_tables():
    X = pd.DataFrame(CASES["gaussian-full"].draw(500)[0], columns=["x", "y"])
    result = fasthmm.GaussianHMM(3, "full", random_state=0).fit(X).uncertainty(X)
    lower, upper = result.intervals(0.9)["transmat"]
    dwell = result.of(lambda m: 1 / (1 - m.transmat_.diagonal()), 0.9)
    assert_allclose(dwell.lower, 1 / (1 - lower.diagonal()), 0.02)
    assert_allclose(dwell.upper, 1 / (1 - upper.diagonal()), 0.02)
    rows = [result.names.index(name) for name in ("means[0, y]", "means[2, x]")]
    gap = result.of(lambda m: m.means_[0, 1] - m.means_[2, 0]).standard_error
    assert gap**2 == pytest.approx([1, -1] @ result.covariance[np.ix_(rows, rows)] @ [1, -1])
    assert result.of(lambda m: np.linalg.det(m.covars_[0]), 1 - 1e-12).lower > 0
    frame = result.to_frame()
    assert (
        frame.loc["covars[1, x, y]", "standard error"] == result.standard_errors["covars"][1, 0, 1]
    )
    assert "covars[1, y, x]" not in frame.index and "means[2, y]" in str(result)
    assert frame.loc["startprob[0]", "note"] == "boundary"


@pytest.mark.parametrize("lengths", [None, [40] * 100])
def test_the_sandwich_sees_overdispersion(lengths):
    X = np.random.default_rng(0).negative_binomial(2, 0.2, 4000)
    model = fasthmm.PoissonHMM(1).fit(X, lengths)
    robust = model.uncertainty(X, lengths, method="sandwich").standard_errors["lambdas"]
    assert robust.item() == pytest.approx(X.std() / 4000**0.5, rel=0.15)
    assert robust > 2 * model.uncertainty(X, lengths).standard_errors["lambdas"]


def test_the_sandwich_of_a_state_in_one_sequence_is_not_tiny():
    X = np.random.default_rng(0).poisson(np.repeat([3] * 39 + [30], 20))
    model = fasthmm.PoissonHMM(2, random_state=0).fit(X, [20] * 40)
    errors = model.uncertainty(X, [20] * 40, method="sandwich").standard_errors["lambdas"]
    assert errors[1, 0] > 0.9 * (30 / 20) ** 0.5


@pytest.mark.parametrize("method", ["sandwich", "bootstrap"])
@pytest.mark.parametrize(
    "name", ["autoregressive", "independent", "multinomial", "categorical", "von-mises"]
)
def test_the_methods_agree_on_a_true_model(name, method):
    X = CASES[name].draw(2000, gaps=True)[0]
    model = CASES[name].model(init_params="").fit(X, [1200, 800])
    options = {"method": method, "n_replicates": 60, "random_state": 0}
    plain, other = (model.uncertainty(X, [1200, 800], **each) for each in ({}, options))
    for parameter in model.emission_.values():
        ratios = other.standard_errors[parameter] / plain.standard_errors[parameter]
        assert 0.8 < np.nanmedian(ratios) < 1.25 and np.nanmax(ratios) < 2, parameter


def test_the_bootstrap_keeps_covariates():
    X, z = driven()
    drawn = slope_errors(X, z, method="bootstrap", n_replicates=100, random_state=0)
    assert_allclose(drawn, slope_errors(X, z), 0.25)


def test_threads_change_nothing_and_the_model_stays():
    X = regimes(9000)[0]
    model, results = gaussian(X), []
    before = copy.deepcopy(model)
    for model.n_jobs in 1, 2:
        result = model.uncertainty(X, method="bootstrap", n_replicates=30, random_state=0)
        results.append([*result.of(lambda m: m.means_[0, 0]), *result.standard_errors["means"][1]])
    assert results[0] == results[1]
    assert model.score(X) == before.score(X) and model.monitor_.iter == before.monitor_.iter


def test_weights_count_as_repeats_and_bags_as_sequences():
    X = regimes()[0]
    pieces = np.split(X, 6)
    model = fasthmm.GaussianHMM(2, random_state=0).fit(pieces)
    errors = model.uncertainty(pieces).standard_errors["means"]
    weighted = model.uncertainty(pieces, sample_weight=[4] * 6).standard_errors["means"]
    assert_allclose(weighted, errors / 2, 1e-3)
    with dask.config.set(scheduler="synchronous"):
        bag = dask.bag.from_sequence(pieces, npartitions=2)
        assert_allclose(model.uncertainty(bag).standard_errors["means"], errors, 1e-4)


def test_a_hessian_takes_about_one_e_step_for_each_parameter(monkeypatch):
    X = CASES["gaussian-diag"].draw(3000)[0]
    model, calls, expect = HMM(3, Gaussian(), random_state=0).fit(X), [], Observations.expect
    monkeypatch.setattr(Observations, "expect", lambda *a: calls.append(1) or expect(*a))
    model.uncertainty(X)
    assert len(calls) <= model.n_parameters() + 3


def test_refusals():
    X = regimes()[0]
    model = gaussian(X)
    for options, message in [
        ({"method": "jackknife"}, "method must be one of"),
        ({"n_replicates": 1}, "n_replicates"),
        ({"covariates": X}, "takes no covariates"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.uncertainty(X, **options)
    with pytest.raises(ValueError, match="level must lie between"):
        model.uncertainty(X).intervals(95)
    with pytest.raises(ValueError, match="lacks"):
        HMM(2, emissions.Poisson()).uncertainty([1, 2])
    with pytest.raises(ValueError, match="maximum-likelihood"):
        fasthmm.VariationalGaussianHMM(2).uncertainty(X)
    with pytest.raises(ValueError, match="CustomEmission"):
        BaseHMM(2).uncertainty(X)
    with warnings.catch_warnings(action="ignore"), pytest.raises(ValueError, match="too short"):
        fasthmm.GaussianHMM(1).fit(X[:8]).uncertainty(X[:8], method="sandwich")

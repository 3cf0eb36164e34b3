"""Regression within states: against SciPy, path enumeration, statsmodels and published fits."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from sklearn.base import clone

import fasthmm
from fasthmm import HMM
from fasthmm._fit.em import EM, Run
from fasthmm.emissions import (
    Bernoulli,
    Gamma,
    Gaussian,
    Independent,
    NegativeBinomial,
    Poisson,
    Regression,
    StudentT,
    VonMises,
)
from fasthmm.transitions import Logit
from tests import families, oracles
from tests.families import MATRICES, START, TRANSMAT, VARIANCES, model_of
from tests.normal.helpers import shared
from tests.test_gradients import assert_fishers_identity, assert_is_gradient, directions, moved

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
with_and_without_gaps = pytest.mark.parametrize("gaps", [False, True], ids=["complete", "gaps"])


COEFFICIENTS = np.array(
    [
        [[0.0, 0.9, -0.2], [1.0, -0.5, 0.3]],
        [[2.0, -0.6, 0.1], [-1.0, 0.4, 0.0]],
        [[3.0, 0.3, 0.4], [2.5, 0.0, -0.5]],
    ]
)
DOFS = np.array([3.0, 4.0, 6.0])
# Each family, with the inverse of its link and the density of the plain family.
CASES = {
    "gaussian": (Gaussian(covars=VARIANCES / 4), None, families.gaussian),
    "spherical": (Gaussian(None, VARIANCES[:, 0] / 4, "spherical"), None, families.gaussian),
    "full": (Gaussian(None, MATRICES / 4, "full"), None, families.gaussian),
    "tied": (Gaussian(None, MATRICES[0] / 4, "tied"), None, families.gaussian),
    "student": (StudentT(None, VARIANCES / 8, DOFS), None, families.student),
    "student-full": (StudentT(None, MATRICES / 8, DOFS, "full"), None, families.student),
    "poisson": (Poisson(), np.exp, families.poisson),
    "negative-binomial": (
        NegativeBinomial(None, VARIANCES / 6),
        np.exp,
        families.negative_binomial,
    ),
    "poisson-zeros": (
        Poisson(zero_mass=VARIANCES / 8),
        np.exp,
        families.zero_inflated(families.poisson),
    ),
    "negative-binomial-zeros": (
        NegativeBinomial(None, VARIANCES / 6, VARIANCES / 8),
        np.exp,
        families.zero_inflated(families.negative_binomial),
    ),
    "gamma": (Gamma(sds=VARIANCES / 3), np.exp, families.gamma),
    "gamma-zeros": (Gamma(None, VARIANCES / 3, VARIANCES / 10), np.exp, families.gamma),
    "bernoulli": (Bernoulli(), special.expit, families.bernoulli),
}
every_family = pytest.mark.parametrize("name", CASES)


def regression(name):
    return Regression(CASES[name][0], ["a", "b"], "exposure", COEFFICIENTS)


def blank(name):
    family = regression(name)
    return family.with_values(dict.fromkeys(family.values()))


def draw(name, n_rows, gaps=False, seed=0):
    rng = np.random.default_rng(seed)
    columns = rng.normal([0, 1, 0], [1, 1, 0.2], (n_rows, 3))
    table = pd.DataFrame(columns, columns=["a", "b", "exposure"])
    X, states = model_of(regression(name)).sample(n_rows, seed, covariates=table)
    if gaps:
        X = X.astype(float)
        X[3::7] = np.nan
        if getattr(CASES[name][0], "covariance_type", "") not in ("full", "tied"):
            X[1::5, 0] = X[2::11, 1] = np.nan
    return X, table, states


def plain_at(name, row):
    """The plain family at one row of covariates."""
    family, inverse_link, _ = CASES[name]
    means = COEFFICIENTS @ [1, row.a, row.b] + row.exposure
    means = means if inverse_link is None else inverse_link(means)
    more = {"sds": family.sds * means} if isinstance(family, Gamma) else {}
    return family.replace(**{family.parameters()[0].name: means}, **more)


def task(name, gaps):
    X, table, _ = draw(name, 300, gaps)
    estimator = model_of(regression(name), init_params="")
    fit, observed = estimator._prepare(X, [100, 200], table)
    return fit.template, observed


@with_and_without_gaps
@every_family
def test_inference_equals_path_enumeration(name, gaps):
    (X, table, _), model = draw(name, 6, gaps), model_of(regression(name))
    rows = zip(table.itertuples(), X.astype(float), strict=True)
    densities = np.vstack([CASES[name][2](plain_at(name, row), x[None]) for row, x in rows])
    expected = oracles.enumerate_paths(START, TRANSMAT, densities)
    assert_allclose(model.score(X, covariates=table), expected.log_likelihood, 1e-12)
    assert_allclose(model.predict_proba(X, covariates=table), expected.posteriors, atol=1e-12)


@with_and_without_gaps
@every_family
def test_the_gradient_is_that_of_the_log_likelihood_and_of_q(name, gaps):
    model, source = task(name, gaps)
    assert_fishers_identity(model, source)
    sums, family = source.expect(model).emission, model.emission
    for parameter, change in directions(model.emission, np.random.default_rng(1)):
        family = moved(family, parameter, 0.01 * change)
    assert_is_gradient(family.q_function(sums)[1], lambda each: each.q_function(sums)[0], family)


@every_family
def test_replayed_steps_equal_plain_ones_and_never_lose(name):
    model, source = task(name, gaps=True)
    for seed in range(4):
        noise = np.random.default_rng(seed).normal(0, 0.3 + seed, COEFFICIENTS.shape)
        start = model.with_values({"coefficients": COEFFICIENTS + noise})
        em = EM(start, source, set(start.values()))
        replayed, plain = (Run(start, em, accelerated=False, n_steps=n) for n in (30, 0))
        replayed.advance(30), plain.advance(30)
        assert em.steps.recorded
        if seed < 2:  # From further off, a state is left with a few rows, which magnify rounding.
            assert_allclose(replayed.history, plain.history, 1e-9)
        assert (np.diff(plain.history) > -1e-9).all()


@every_family
def test_a_default_fit_reaches_the_truth_in_any_units(name):
    X, table, _ = draw(name, 1500, gaps=True)
    truth = model_of(regression(name), init_params="").fit(X, covariates=table)
    other = table.assign(a=table.a * 1e-9, b=table.b * 1e3 + 1e8)
    fits = [HMM(3, blank(name), random_state=0).fit(X, covariates=z) for z in (table, other)]
    scores = fits[0].score(X, covariates=table), fits[1].score(X, covariates=other)
    assert min(scores) > truth.score(X, covariates=table) - 0.05
    slopes = [fit.emission_.coefficients[..., 1:] for fit in fits]
    assert_allclose(slopes[1] * [1e-9, 1e3], slopes[0], atol=0.02)


@pytest.mark.parametrize("family", [Gaussian(), StudentT(), Poisson(), Gamma(), Bernoulli()])
@pytest.mark.parametrize("stay", [1, 30])
def test_states_that_differ_only_in_slopes(family, stay):
    rng = np.random.default_rng(stay)
    x, states = rng.normal(size=3000), rng.integers(2, size=3000 // stay).repeat(stay)
    signal = 1 + np.where(states, 1.5, -1.5) * x
    X = {
        Poisson: rng.poisson(np.exp(signal)),
        Gamma: rng.gamma(4, np.exp(signal) / 4),
        Bernoulli: rng.random(3000) < special.expit(3 * signal),
    }.get(type(family), signal + rng.normal(size=3000))
    found = HMM(2, Regression(family, [0]), random_state=0).fit(X, covariates=x)
    slopes = np.sort(found.emission_.coefficients[:, 0, 1]) / (3 if X.dtype == bool else 1)
    assert_allclose(slopes, [-1.5, 1.5], atol=0.5 if X.dtype == bool else 0.1)


@pytest.mark.parametrize("name", ["gaussian", "poisson", "negative-binomial", "gamma", "bernoulli"])
def test_one_state_and_known_states_equal_statsmodels(name):
    sm = pytest.importorskip("statsmodels.api")
    X, table, states = draw(name, 900)
    X, design = X[:, 0], sm.add_constant(table[["a", "b"]]).to_numpy()

    def expected(rows):
        y, z, offset = X[rows], design[rows], table.exposure.to_numpy()[rows]
        if name == "negative-binomial":
            model = sm.NegativeBinomial(y, z, offset=offset)
            return model.fit(model.fit(disp=0).params, "newton", disp=0).params
        kind = {
            "gaussian": sm.families.Gaussian(),
            "poisson": sm.families.Poisson(),
            "gamma": sm.families.Gamma(sm.families.links.Log()),
            "bernoulli": sm.families.Binomial(),
        }[name]
        return sm.GLM(y, z, kind, offset).fit(tol=1e-13).params

    for labels in None, states:
        model = HMM(1 if labels is None else 3, blank(name), random_state=0)
        family = model.fit(X, states=labels, covariates=table).emission_
        for k, found in enumerate(family.coefficients[:, 0]):
            found = np.append(found, family.dispersions[k]) if "negative" in name else found
            assert_allclose(
                found, expected(slice(None) if labels is None else states == k), 0, 1e-6
            )


def test_one_state_equals_statsmodels_t_regression():
    module = pytest.importorskip("statsmodels.miscmodels.tmodel")
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 2))
    y = 2 + x @ [1, -3] + rng.standard_t(4, 800)
    model = HMM(1, Regression(StudentT(), [0, 1]), tol=1e-10).fit(y, covariates=x)
    peer, family = module.TLinearModel(y, np.column_stack([np.ones(800), x])), model.emission_
    found = np.r_[family.coefficients.ravel(), family.dofs, family.dispersions[0] ** 0.5]
    assert_allclose(model.score(y, covariates=x), peer.loglike(found), 1e-12)
    assert_allclose(found, peer.fit(method="bfgs", gtol=1e-8, disp=0).params, 1e-3)


def test_response_times_reach_the_maximum_of_depmixs4():
    table, lengths = pd.read_csv(shared("speed.csv")), [168, 134, 137]
    covariates = pd.DataFrame({"Pacc": table.Pacc, "before": table.Pacc.shift()})
    parts = {"rt": Regression(Gaussian(), ["Pacc"]), "corr": Regression(Bernoulli(), ["Pacc"])}
    for seed in range(3):
        model = HMM(2, Independent(parts), transitions=Logit(on=["before"]), random_state=seed)
        model.fit(table[["rt", "corr"]], lengths, covariates=covariates)
        assert_allclose(model.score(table, lengths, covariates=covariates), -246.651297, 0, 1e-3)
        found = model.emission_["rt"].coefficients[:, 0]
        assert_allclose(found, [[5.53118, -0.12333], [6.34305, 0.08811]], 0, 2e-3)
    errors = model.uncertainty(table, lengths, covariates=covariates).standard_errors
    assert_allclose(errors["rt.coefficients"][:, 0], [[0.02641, 0.11652], [0.05251, 0.09395]], 0.01)
    assert_allclose(errors["corr.coefficients"][:, 0], [[0.2487, 1.1615], [0.5926, 1.1957]], 0.01)


def test_known_states_keep_their_digits():
    rng = np.random.default_rng(0)
    x, states, noise = rng.normal(size=400), np.arange(400) // 200, 1e-3 * rng.normal(size=400)
    model = HMM(2, Regression(Gaussian(min_covar=1e-30), 0))
    model.fit(1e7 * states + 1e5 * x + noise, states=states, covariates=x)
    lines = [np.polyfit(x[states == k], noise[states == k], 1, full=True) for k in (0, 1)]
    assert_allclose(model.emission_.covars, [line[1] / 200 for line in lines], 1e-5)


def test_a_default_floor_lies_below_the_noise_about_a_steep_line():
    x, noise = np.random.default_rng(0).normal(size=(2, 300))
    model = HMM(1, Regression(Gaussian(), 0)).fit(1e6 * x + noise, covariates=x)
    assert_allclose(model.emission_.covars, 1, 0.2)


@pytest.mark.parametrize("family", [Gaussian(), Poisson()])
def test_constant_and_collinear_covariates_add_nothing(family, tmp_path):
    X, table, _ = draw("poisson", 500)
    table = table.assign(one=3.0, twice=2 * table.a - table.b + 1)
    few, many = (
        HMM(2, Regression(family, on), random_state=0).fit(X, covariates=table[on])
        for on in (["a", "b"], ["a", "one", "b", "twice"])
    )
    many.save(tmp_path / "model.hmm")
    for model in many, fasthmm.load(tmp_path / "model.hmm"):
        assert_allclose(model.aic(X, covariates=table), few.aic(X, covariates=table), 0, 0.01)
    assert_array_equal(many.emission_.coefficients[..., 2], 0)


@every_family
def test_forecasts_and_residuals_are_those_of_the_plain_family_at_each_row(name):
    (X, table, _), model = draw(name, 40, gaps=True), model_of(regression(name))
    ahead = model.forecast(X[:36], steps=4, covariates=table[:36], future_covariates=table[36:])
    residuals = model.pseudo_residuals(X, covariates=table)
    predicted = model.filter(X, covariates=table) @ TRANSMAT
    for step, row in enumerate(table[36:].itertuples()):
        plain = model_of(plain_at(name, row))
        plain.startprob_, plain.transmat_ = (
            predicted[35 + step],
            np.tile(ahead.states[step], (3, 1)),
        )
        expected = plain.forecast(X[:1] * np.nan, steps=1)
        assert_allclose(ahead.mean[step], expected.mean[0], 1e-10)
        assert_allclose(ahead.quantiles[step], expected.quantiles[0], 1e-9)
        assert_allclose(residuals[36 + step], plain.pseudo_residuals(X[None, 36 + step])[0], 1e-8)


def test_far_residuals_are_exact():
    model = HMM(1, Regression(Gaussian(covars=[[4.0]]), 0, coefficients=[[1.0, 2.0]]))
    model.startprob_, model.transmat_ = [1.0], [[1.0]]
    assert_allclose(
        model.pseudo_residuals([1, 85, -53], covariates=[0, 2, 3]).ravel(), [0, 40, -30]
    )


@pytest.mark.parametrize("name", ["full", "student", "gamma"])
def test_samples_have_normal_residuals(name):
    X, table, _ = draw(name, 3000)
    residuals = model_of(regression(name)).pseudo_residuals(X, covariates=table)
    assert min(stats.kstest(column, "norm").pvalue for column in residuals.T) > 1e-3


@pytest.mark.parametrize("name", ["student", "negative-binomial"])
def test_streams_threads_and_long_data_agree(name):
    X, table, _ = draw(name, 60_000, gaps=True)
    model, stream = model_of(regression(name)), model_of(regression(name)).stream()
    found = [stream.update(X[t], table.iloc[t]) for t in range(3)]
    found = np.vstack([*found, stream.update(X[3:50], table[3:50])])
    assert_allclose(found, model.filter(X[:50], covariates=table[:50]), atol=1e-12)
    one, two = (
        model_of(regression(name), init_params="", n_iter=2, n_jobs=n).fit(X, covariates=table)
        for n in (1, 2)
    )
    assert_array_equal(one.emission_.coefficients, two.emission_.coefficients)
    fitted = HMM(3, blank(name), random_state=0).fit(X, covariates=table)
    assert fitted.score(X, covariates=table) > model.score(X, covariates=table)
    assert_allclose(
        model.pseudo_residuals(X, covariates=table)[-5:],
        model.pseudo_residuals(X[-500:], covariates=table[-500:])[-5:],
    )


def test_frames_categories_saving_and_fit_many(tmp_path):
    X, table, _ = draw("poisson", 600)
    frame = pd.DataFrame({"calls": X[:, 0], "rain": np.where(X[:, 1] > 2, "wet", "dry")})
    table["site"] = np.resize(["north", "south", "west"], 600)
    calls = Regression(NegativeBinomial(), ["a", "site"], offset="exposure")
    model = HMM(2, Independent({"calls": calls, "rain": Regression(Bernoulli(), "a")}))
    model.set_params(random_state=0).fit(frame, covariates=table)
    assert model.emission_["calls"].terms == ("a", "site[south]", "site[west]")
    assert model.transition_coefs_.shape == (2, 2, 2)  # The column that no family names.
    assert all(text in model.summary() for text in ("intercept", "site[west]", "offset exposure"))
    assert set(model.sample(50, 0, covariates=table[:50])[0][:, 1]) == {"dry", "wet"}
    model.save(tmp_path / "model.hmm")
    score = model.score(frame, covariates=table)
    for twin in fasthmm.load(tmp_path / "model.hmm"), pickle.loads(pickle.dumps(model)):
        assert twin.score(frame, covariates=table.iloc[:, ::-1]) == score
        assert twin.summary() == model.summary()
    for twin in fasthmm.fit_many(clone(model), [frame] * 2, covariates=[table] * 2):
        assert_allclose(twin.score(frame, covariates=table), score, 0, 0.01)


def test_ties_do_not_attract_a_state():
    rng = np.random.default_rng(0)
    x, states = rng.normal(size=1000), np.arange(1000) // 50 % 2
    y = np.where(states, 1, -1) * x + rng.normal(0, 0.6, 1000)
    y[rng.random(1000) < 0.1] = 0.0
    family = HMM(2, Regression(Gaussian(), 0), random_state=0).fit(y, covariates=x).emission_
    assert family.covars.min() > 0.1


def test_the_familys_settings_and_parameters_are_within_reach():
    model = HMM(2, Regression(Gaussian(), 0)).set_params(emission__family__min_covar=2.0)
    x = np.random.default_rng(0).normal(size=100)
    assert_array_equal(
        model.set_params(n_components=1).fit(x, covariates=x).emission_.covars, [[2]]
    )
    for variance in 1.0, 1.0, 1.0, 9.0:
        model.emission_.covars = np.array([[variance]])
        assert_allclose(model.score(x, covariates=x), 100 * stats.norm.logpdf(0, 0, variance**0.5))


@pytest.mark.parametrize(
    ("family", "message"),
    [
        (Regression(VonMises(), "a"), "takes one of Gaussian"),
        (Regression(Gaussian, "a"), "takes one of Gaussian"),
        (Regression(Gaussian()), "needs covariates"),
        (Regression(Gaussian(), "c"), "needs the column 'c'"),
        (Regression(Gaussian(), [0.5]), "names or positions"),
        (Regression(Gaussian(), "a", offset="site"), "'site' has labels"),
        (Regression(Poisson([1, 2]), "a"), "takes no lambdas"),
        (Regression(Poisson(lambdas_prior=1), "a"), "lambdas_prior"),
        (Regression(Poisson(), "a", coefficients=np.zeros((2, 2, 3))), "a slope for each of"),
        (Regression(Poisson(), "a", coefficients=np.zeros((2, 1, 2))), "has 2 columns"),
        (Regression(Poisson(), "a", coefficients=np.zeros(2)), "must have shape"),
        (Regression(Gaussian(covariance_type="full"), "a"), "whole or wholly missing"),
        (Regression(Bernoulli(), "a"), "0 or 1"),
    ],
)
def test_what_is_refused(family, message):
    X, table, _ = draw("poisson", 40, gaps=True)
    with pytest.raises(ValueError, match=message):
        HMM(2, family).fit(X, covariates=table.assign(site=["x", "y"] * 20))


def test_covariates_are_required_in_every_row():
    (X, table, _), model = draw("poisson", 40), model_of(regression("poisson"))
    calls = (
        model.score,
        model.fit,
        model.partial_fit,
        model.stream().update,
        lambda X: model.sample(),
    )
    for call in calls:
        with pytest.raises(ValueError, match="covariates"):
            call(X)
    table.loc[0, "a"] = np.nan
    with pytest.raises(ValueError, match="nan at row 0, column 'a'"):
        model.score(X, covariates=table)


def test_fedfunds_on_its_own_lag_equals_statsmodels():
    series = pytest.importorskip("statsmodels.tsa.regime_switching.tests.test_markov_regression")
    y, lag = np.array(series.fedfunds[1:]), np.array(series.fedfunds[:-1])
    model = HMM(2, Regression(Gaussian(), 0), stationary=True, tied={"covars": True})
    model.set_params(random_state=0).fit(y, covariates=lag)
    assert_allclose(model.score(y, covariates=lag), -264.710689, 0, 1e-3)
    expected = [[0.724468, 0.763141], [-0.098879, 1.061174]]
    assert_allclose(model.emission_.coefficients[:, 0], expected, 0, 3e-3)
    errors = model.uncertainty(y, covariates=lag).standard_errors
    assert_allclose(
        errors["coefficients"][:, 0], [[0.288667, 0.033724], [0.118384, 0.018503]], 0.01
    )
    assert_allclose(errors["covars"], 0.049606, 0.01)


@pytest.mark.parametrize("name", ["gaussian", "student", "negative-binomial", "gamma", "bernoulli"])
def test_a_tied_slope_reaches_the_constrained_maximum(name):
    X, table, path = draw(name, 600)
    X, labels = X[:, 0], np.array([[[0, 1, 2]], [[3, 1, 4]], [[5, 1, 6]]])
    given = {"covariates": table}
    if name == "bernoulli":  # Alone, one binary column separates and has no maximum.
        given["states"] = np.where(np.arange(600) % 2, path, -1)
    model = HMM(3, blank(name), tied={"coefficients": labels}, random_state=0, tol=1e-7)
    slopes = model.fit(X, **given).emission_.coefficients[:, 0, 1]
    assert np.ptp(slopes) == 0
    assert model.n_parameters() == HMM(3, blank(name), n_iter=0).fit(X, **given).n_parameters() - 2
    best, fitted = model.score(X, **given), model.emission_.coefficients
    for label, step in itertools.product(range(7), (-1e-3, 1e-3)):
        model.emission_.coefficients = fitted + step * (labels == label)
        assert model.score(X, **given) < best + 1e-6


@pytest.mark.parametrize("name", ["poisson", "negative-binomial", "bernoulli"])
def test_standard_errors_of_one_state_equal_statsmodels(name):
    sm = pytest.importorskip("statsmodels.api")
    X, table, _ = draw(name, 600)
    table = table.assign(b=1000 * table.b + 1e5)
    kind = {"poisson": sm.Poisson, "bernoulli": sm.Logit}.get(name, sm.NegativeBinomial)
    model = HMM(1, blank(name)).fit(X[:, 0], covariates=table)
    peer = kind(X[:, 0], sm.add_constant(table[["a", "b"]]), offset=table.exposure)
    start = np.concatenate(list(model.emission_.values().values()), axis=None)
    errors = model.uncertainty(X[:, 0], covariates=table).standard_errors
    found = np.concatenate([errors[each] for each in model.emission_.values()], axis=None)
    assert_allclose(found, peer.fit(start, method="newton", disp=0).bse, 1e-3)
    drawn = model.uncertainty(
        X[:, 0], covariates=table, method="bootstrap", n_replicates=100, random_state=0
    )
    assert_allclose(drawn.standard_errors["coefficients"], errors["coefficients"], 0.5)


@pytest.mark.parametrize("family", [Bernoulli(), Poisson(), NegativeBinomial()])
@pytest.mark.parametrize("farthest", [1e3, 1e6])
def test_far_covariates_do_not_stall_a_fit(family, farthest):
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=2000), np.geomspace(50, farthest, 5))
    y = rng.poisson(np.exp(1 - x))
    y = y > 2 if isinstance(family, Bernoulli) else y
    near, far = (HMM(1, Regression(family, 0)).fit(y[:n], covariates=x[:n]) for n in (2000, None))
    assert_allclose(far.emission_.coefficients, near.emission_.coefficients, 1e-4)
    assert far.monitor_.iter < 100 and (np.diff(far.monitor_.history) > -1e-9).all()


@pytest.mark.parametrize("intercept", [0.0, 25.0])  # Small counts go by a table.
@pytest.mark.parametrize("dispersion", [0.0, 1e-4, 0.3, 5.0])
def test_a_negative_binomial_without_slopes_is_the_plain_one(intercept, dispersion):
    means, dispersions = np.exp(intercept + COEFFICIENTS[..., 0] / 3), np.full((3, 2), dispersion)
    plain = model_of(NegativeBinomial(means, dispersions), init_params="")
    X, x = plain.sample(4000, 0)[0].astype(float), np.sin(np.arange(4000))
    X[::7, 0], coefficients = np.nan, np.dstack([np.log(means), 0 * means])
    family = Regression(NegativeBinomial(None, dispersions), 0, None, coefficients)
    found = []
    for estimator, covariates in (plain, None), (model_of(family, init_params=""), x):
        fit, observed = estimator._prepare(X, None, covariates)
        sums = observed.expect(fit.template)
        found.append((sums.log_likelihood, fit.template.emission.q_function(sums.emission)[1]))
    assert_allclose(found[1][0], found[0][0], 1e-10)
    if not intercept:  # Large counts enter the plain family's gradient by a quadrature.
        assert_allclose(found[1][1]["dispersions"], found[0][1]["dispersions"], 1e-4)


def test_a_cubic_in_the_calendar_year_fits_as_one_in_the_centred_year():
    rng = np.random.default_rng(0)
    years = rng.uniform(2000, 2020, 1000)
    X, scores = 0.01 * (years - 2010) ** 3 + rng.normal(size=1000), []
    for origin in (0, 2010):
        powers = (years[:, None] - origin) ** np.arange(1, 4)
        model = HMM(1, Regression(Gaussian(), on=[0, 1, 2])).fit(X, covariates=powers)
        scores.append(model.score(X, covariates=powers))
        assert model.emission_.rank == 3
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)

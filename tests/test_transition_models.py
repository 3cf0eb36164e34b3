"""Transition models as parts of an `HMM`, and the table of covariates that parts share."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import fasthmm
from fasthmm import HMM
from fasthmm.emissions import Gaussian, Independent
from fasthmm.transitions import Constant, Logit

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(4.0 * (np.cumsum(rng.random(300) < 0.3) % 2))
FRAME = pd.DataFrame(
    {
        "junk": [{}, None, 1j] * 100,
        "wind": rng.normal(size=300),
        "site": rng.choice(["n", "e", "s"], 300),
        "wet": rng.random(300) < 0.5,
    }
)
CODED = np.c_[FRAME.wind, FRAME.site == "n", FRAME.site == "s", FRAME.wet]


def fitted(transitions=None, covariates=FRAME):
    model = HMM(2, Gaussian(), transitions=transitions, random_state=0, n_init=1)
    return model.fit(X, covariates=covariates)


@pytest.mark.parametrize("on", [["wind", "site", "wet"], [1, 2, -1]])
def test_named_columns_are_coded_and_remembered(on, tmp_path):
    model, expected = fitted(Logit(on=on)), fitted(None, CODED)
    assert_allclose(model.transition_coefs_, expected.transition_coefs_, atol=1e-9)
    assert model.transitions_.terms == ("wind", "site[n]", "site[s]", "wet")
    assert "slope of site[s]" in model.summary()
    model.save(tmp_path / "model")
    north = (FRAME.site == "n").to_numpy()
    rows, score = FRAME[north], expected.score(X[north], covariates=CODED[north])
    forms = [rows, rows[["wet", "site", "wind"]], rows.astype({"site": "category"})]
    forms += [pl.DataFrame(rows.drop(columns="junk").to_dict("list")), rows.to_numpy()]
    for form in forms:
        for each in model, fasthmm.load(tmp_path / "model"):
            assert each.score(X[north], covariates=form) == pytest.approx(score, rel=1e-9)
    with pytest.raises(ValueError, match=r"levels seen in fit.*'w' at row 1, column 'site'"):
        model.score(X, covariates=FRAME.assign(site="w"))
    with pytest.raises(ValueError, match="needs one called 'wind'"):
        model.score(X, covariates=FRAME.drop(columns="wind"))


def test_declared_categories_keep_their_order_and_drop_unused_levels():
    site = pd.Categorical(FRAME.site, ["w", "s", "n", "e"])
    model = fitted(None, pd.DataFrame({"site": site}))
    assert model.covariate_levels_["site"].tolist() == ["s", "n", "e"]
    with pytest.raises(ValueError, match="299 categories"):
        fitted(None, np.arange(300).astype(str))


def test_preset_coefficients_need_their_levels():
    model = HMM(2, transitions=Logit("site", [[[0, 0], [0, 3]], [[0, 0], [0, 0]]]))
    with pytest.raises(ValueError, match="no levels in covariate_levels_"):
        model.get_stationary_distribution({"site": "s"})
    model.covariate_levels_ = {"site": ["s", "n"]}
    shares = model.get_stationary_distribution(pd.DataFrame({"site": ["s", "n"]}))
    assert_allclose(shares[:, 0], [0.5, 0.5 / (0.5 + 1 / (1 + np.exp(-3)))])


@dataclass(eq=False)
class Naming(Gaussian):
    def covariate_keys(self):
        return ("site", "wet")


def test_the_columns_that_no_family_names_drive_the_transitions():
    model, frame = HMM(2, Independent({0: Naming()})), FRAME.drop(columns="junk")
    table = model._prepare(X, None, frame)[1].covariates
    assert table.transition_names == ("wind",)
    values, names = table[:7].columns(["wet", "site"])
    assert names == ("wet", "site[n]", "site[s]")
    assert_array_equal(values, CODED[:7, [3, 1, 2]])
    assert type(model.fit(X, covariates=frame.drop(columns="wind")).transitions_) is Constant
    frame.loc[0, "site"] = None
    with pytest.raises(ValueError, match="None at row 0, column 'site'"):
        model.fit(X, covariates=frame)


def test_the_estimators_attributes_are_those_of_the_fitted_part():
    model = fitted(Logit(on="wind"))
    assert model.transmat_ is model.transitions_.transmat
    model.transitions_.transition_coefs = np.zeros((2, 2, 2))
    assert_allclose(model.get_stationary_distribution({"wind": 1}), 0.5)
    model.transition_coefs_ = [[[0, 0], [50, 0]], [[0, 0], [0, 0]]]
    assert_allclose(model.get_stationary_distribution({"wind": 1}), [1 / 3, 2 / 3])
    assert model.transitions.transition_coefs is None
    assert not hasattr(clone(model), "transitions_")


def test_a_refit_takes_new_settings_whatever_parameters_it_keeps():
    given = Logit(on=["wind"])
    model = fitted(given).set_params(transitions__on=["wet"], init_params="")
    model.set_params(emission__min_covar=25.0).fit(X, covariates=FRAME)
    assert (given.on, model.transitions_.terms) == (["wind"], ("wet",))
    assert model.emission_.covars.min() >= 25
    with pytest.raises(ValueError, match="covars mean something else"):
        model.set_params(emission__covariance_type="tied").fit(X, covariates=FRAME)
    with pytest.raises(ValueError, match="transitions must be a model"):
        fitted("logit")

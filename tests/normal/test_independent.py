"""`Independent`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone

import fasthmm
from fasthmm import emissions
from fasthmm._data import Dataset
from fasthmm.emissions import Autoregressive, Categorical, Gaussian, Independent, LogNormal
from fasthmm.emissions import _keys as columns
from tests import oracles
from tests.normal.helpers import START, TRANSMAT, preset, shared, stepped, with_gaps

NORMAL = Gaussian(np.array([[-5.0], [-2]]), np.array([[1.0], [2]]))
POSITIVE = LogNormal(np.array([[0.0], [1]]), np.array([[0.25], [1]]))
LAGGED = Autoregressive(
    2, np.zeros((2, 1)), np.reshape([0.5, 0.2, -0.6, 0], (2, 2, 1, 1)), np.ones((2, 1, 1))
)


def frame(n_rows=600):
    rng, states = np.random.default_rng(0), np.arange(n_rows) // 30 % 2
    moods = np.array(["calm", "restless", "wild"])[states + rng.integers(0, 2, n_rows)]
    return pd.DataFrame(
        {"mood": moods, "size": rng.lognormal(states), "x": rng.normal(3 * states - 5)}
    )


def test_the_density_is_the_product_of_what_was_seen():
    X = with_gaps(frame(40)[["size", "x"]].to_numpy(), np.random.default_rng(0), 0.3)
    table = np.nan_to_num(stats.lognorm.logpdf(X[:, :1], [0.5, 1], scale=np.exp([0, 1])))
    table += np.nan_to_num(stats.norm.logpdf(X[:, 1:], [-5, -2], np.sqrt([1, 2])))
    expected = oracles.textbook(START, TRANSMAT, table).log_likelihood[0]
    named = pd.DataFrame(X, columns=["size", "x"])
    for parts in (
        {1: NORMAL, 0: POSITIVE},
        {"size": POSITIVE, "x": NORMAL},
        {"x": NORMAL, 0: POSITIVE},
    ):
        assert_allclose(preset(Independent(parts)).score(X), expected)
        assert_allclose(preset(Independent(parts)).score(named), expected)
    by_name = preset(Independent({"x": NORMAL, "size": POSITIVE}))
    for data in (named, pl.DataFrame(named.to_dict("list")), [named.assign(id="a")], X[:, ::-1]):
        assert_allclose(by_name.score(data), expected)


def test_groups_of_columns_step_as_one_diagonal_gaussian():
    rng = np.random.default_rng(0)
    means, covars = rng.normal(size=(2, 4)), rng.uniform(1, 2, (2, 4))
    X = with_gaps(preset(Gaussian(means, covars)).sample(20_000, 0)[0], rng)
    parts = {key: Gaussian(means[:, key], covars[:, key]) for key in [(3, 0, 1), (2,)]}
    split, whole = (stepped(preset(f), X, 5) for f in (Independent(parts), Gaussian(means, covars)))
    assert_allclose(split.emission_.mean(), whole.emission_.means)
    assert_allclose(split.emission_.cdf(X[:5]), whole.emission_.cdf(X[:5]))
    assert_allclose(split.emission_.values()["3,0,1.covars"], whole.emission_.covars[:, [3, 0, 1]])
    assert split.n_parameters() == whole.n_parameters()


def test_a_fit_on_mixed_columns_keeps_their_order():
    X = frame().assign(day=pd.date_range("2020", periods=600))
    X.loc[::9, "mood"] = None
    family = Independent({"x": Gaussian(), "mood": Categorical(), "size": LogNormal()})
    model = clone(fasthmm.HMM(2, family, random_state=0)).fit(X)
    fitted, rows = model.emission_, model.sample(50)[0]
    assert_allclose(np.sort(fitted["x"].means.ravel()), [-5, -2], atol=0.2)
    assert_array_equal(fitted.mean()[:, 2:], fitted["x"].means)
    assert_array_equal(fitted.discrete, [True, False, False])
    assert set(rows[:, 0]) <= {"calm", "restless", "wild"} and (rows[:, 1] > 0).all()
    assert model.score(X[X.columns[::-1]]) == model.score(X)
    assert model.score(rows) == model.score(pd.DataFrame(rows, columns=["mood", "size", "x"]))
    assert family["x"].means is None


def test_parameters_by_prefixed_name():
    family = Independent({"x": NORMAL, "size": POSITIVE})
    names = ["x.means", "x.covars", "size.means", "size.covars"]
    assert [parameter.name for parameter in family.parameters()] == list(family.values()) == names
    changed = family.with_values({"size.means": None, "means": None})
    assert changed["size"].means is None and changed["x"].means is NORMAL.means
    assert_array_equal(family.take_states(np.array([1, 0]))["x"].means, NORMAL.means[::-1])


def test_columns_are_split_once_for_a_fit_and_not_kept(monkeypatch):
    calls, select = [], Dataset.select_columns
    monkeypatch.setattr(Dataset, "select_columns", lambda *given: calls.append(1) or select(*given))
    before = set(columns._remembered)
    stepped(preset(Independent({"x": NORMAL, "size": POSITIVE})), frame(), 8)
    assert len(calls) == 2 and set(columns._remembered) <= before


def test_a_part_with_lags():
    family, rng = Independent({1: LAGGED, 0: NORMAL}), np.random.default_rng(0)
    X = preset(family).sample(30, 0)[0]
    centres = np.column_stack([X[1:-1, 1], X[:-2, 1]]) @ LAGGED.coefficients[:, :, 0, 0].T
    table = stats.norm.logpdf(X[2:, 1:], centres) + stats.norm.logpdf(
        X[2:, :1], [-5, -2], [1, 2**0.5]
    )
    X[0, 0] = 1e200  # Impossible, but only conditioned on.
    assert_allclose(
        preset(family).score(X), oracles.textbook(START, TRANSMAT, table).log_likelihood
    )
    following = family.given(X[-3:-1])
    assert_allclose(following.mean()[:, 1], centres[-1])
    assert_allclose(following.mean()[:, 0], [-5, -2])
    paths = family.simulate(np.zeros((4000, 2), int), X[-3:-1], rng)
    assert_allclose(paths[:, 0].mean(axis=0), [-5, centres[-1, 0]], atol=0.06)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "takes a dict from columns to families"),
        ({"x": Gaussian}, "takes a dict from columns to families"),
        ({-1: Gaussian()}, "but is -1"),
        ({"y": Gaussian()}, r"key 'y', but X's columns are \['size', 'x'\]"),
        ({0: Gaussian()}, "column 'x' has none"),
        ({0: Gaussian(), (0, 1): Gaussian()}, "column 0 has 2"),
        ({"size": Gaussian(), 0: Gaussian()}, "column 'size' has 2"),
        ({("size", "x"): NORMAL}, "in the part for 'size,x': the family takes 1 columns"),
        ({"size": Gaussian(), "x": LogNormal()}, "positive numbers.*row 0, column 'x'"),
        ({"x": Categorical(min_count=2)}, "in the part for 'x'.*whole numbers"),
    ],
)
def test_bad_parts(parts, message):
    with pytest.raises(ValueError, match=message):
        fasthmm.HMM(2, Independent(parts)).fit(frame()[["size", "x"]])


def test_columns_that_could_be_misread_are_refused():
    X, parts = frame()[["size", "x"]], {"x": Gaussian(), "size": LogNormal()}
    with pytest.raises(ValueError, match="have no names"):
        fasthmm.HMM(1, Independent(parts)).fit(X.to_numpy())
    model = fasthmm.HMM(1, Independent(parts, ["size", "x"])).fit(X.to_numpy())
    assert_allclose(model.emission_["x"].means, X.x.mean())
    assert model.score(X[["x", "size"]]) == model.score(X.to_numpy())
    with pytest.raises(ValueError, match="is a position, but X has a column called 0"):
        preset(Independent({0: NORMAL, 1: NORMAL})).score(X.set_axis([1, 0], axis=1))


def test_published_response_times():
    table = pd.read_csv(shared("speed.csv"))
    normal = Gaussian([[5.52], [6.39]], [[0.202**2], [0.24**2]])
    family = Independent({"rt": normal, "corr": emissions.Bernoulli([[0.528], [0.902]])})
    model = preset(family, [0, 1], [[0.899, 0.101], [0.084, 0.916]])
    assert_allclose(
        model.score(table, table.groupby("series").size()), -296.115107102, atol=1e-8, rtol=0
    )

"""Families in plain NumPy. The coherence suite covers one that is written correctly."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fasthmm
from fasthmm import HMM
from tests.families import CASES, Exponential, model_of

X = CASES["custom"].draw(60)[0]


def with_methods(**methods):
    return type("Mine", (Exponential,), methods)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("log_density", lambda X: np.zeros(len(X)), "Mine.log_density must have shape"),
        ("log_density", lambda X: np.full((len(X), 2), np.nan), "is nan in state 0 for the row"),
        ("log_density", lambda X: np.full((len(X), 2), np.inf), "is inf in state 0"),
        ("statistics", lambda X, weights: {"rows": np.nan}, "'rows' from Mine.statistics"),
        ("estimate", lambda sums: {"rate": 1}, r"must return a dict of \['rates'\]"),
        (
            "estimate",
            lambda sums: {"rates": np.ones(2)},
            "rates from Mine.estimate must have shape",
        ),
        ("estimate", lambda sums: {"rates": -sums["rows"]}, "Mine.estimate: rates_ must be"),
        ("initial", lambda X: {"rates": np.zeros(2)}, "Mine.initial: rates_ must be"),
    ],
)
def test_a_faulty_method_is_named(method, result, message):
    model = HMM(2, with_methods(**{method: staticmethod(result)})(), random_state=0)
    with pytest.raises(ValueError, match=message):
        model.fit(X)
    assert not hasattr(model, "emission_")


def test_support_and_gaps_are_refused_by_place():
    model, spoiled = model_of(with_methods(handles_gaps=False)(np.ones((3, 2)))), X.copy()
    spoiled[4] = np.nan
    assert_allclose(model.score(spoiled), -np.nansum(spoiled))
    spoiled[7, 1] = -1
    with pytest.raises(ValueError, match=r"Mine supports, but has -1\.0 at row 7, column 1"):
        model.score(spoiled)
    spoiled[7, 1] = np.nan
    with pytest.raises(ValueError, match=r"does not handle gaps.* row 7"):
        model.score(spoiled)


def test_blocks_are_bounded_and_hold_each_row_once():
    sizes = []

    def statistics(self, X, weights):
        sizes.append(len(X))
        return Exponential.statistics(self, X, weights)

    family = with_methods(statistics=statistics)(CASES["custom"].family.rates)
    model_of(family, init_params="", n_iter=1).partial_fit(np.tile(X, (10_000, 1)))
    assert sum(sizes) == 600_000
    assert max(sizes) < 100_000


def test_a_file_loads_if_the_class_is_named(tmp_path):
    model = HMM(2, Exponential(), random_state=0).fit(X)
    model.save(tmp_path / "model")
    assert fasthmm.load(tmp_path / "model", classes=[Exponential]).score(X) == model.score(X)

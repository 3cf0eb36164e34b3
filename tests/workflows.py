"""Small fitted models of every kind, with the data of three sequences."""

import warnings
from functools import cache

import numpy as np
import pandas as pd

import fasthmm
from fasthmm import emissions, transitions

LENGTHS = [40, 25, 35]
_rng = np.random.default_rng(0)
_path = np.arange(100) // 7 % 3
TABLE = pd.DataFrame(
    {
        "y": _rng.normal(4.0 * _path),
        "word": np.array(list("abcd"))[_path + _rng.integers(2, size=100)],
        "wind": _rng.normal(size=100),
        "time": _rng.uniform(0.5, 1.5, 100).cumsum(),
    }
)
_normal = emissions.Gaussian()
_allowed = np.array([[0, 1, 0], [0, 0, 1], [1, 1, 0]], bool)
# The family, other settings, and the columns of X and of the covariates.
KINDS = {
    "plain": (_normal, {}, ["y"], None),
    "symbols": (emissions.Categorical(), {}, ["word"], None),
    "independent": (
        emissions.Independent({"y": _normal, "word": emissions.Categorical()}),
        {"stationary": True},
        ["y", "word"],
        None,
    ),
    "logit": (_normal, {}, ["y"], ["wind"]),
    "regression": (emissions.Regression(_normal, on=["wind"]), {}, ["y"], ["wind"]),
    "autoregressive": (emissions.Autoregressive(2), {}, ["y"], None),
    "hamilton": (emissions.Autoregressive(1, form="mean"), {}, ["y"], None),
    "continuous": (
        _normal,
        {"transitions": transitions.ContinuousTime(allowed=_allowed)},
        ["y"],
        ["time"],
    ),
    "semi-Markov": (
        _normal,
        {"transitions": transitions.SemiMarkov(emissions.Poisson())},
        ["y"],
        None,
    ),
    "constrained": (
        emissions.Gaussian(means_prior=[[0], [4], [9]], means_weight=1),
        {
            "fixed": {"means": [[0.0], [np.nan], [np.nan]]},
            "tied": {"covars": [0, 0, -1]},
            "transmat_prior": 1 + np.arange(9).reshape(3, 3),
        },
        ["y"],
        None,
    ),
}


def unfitted(kind):
    """The model, its X and its covariates."""
    family, settings, columns, others = KINDS[kind]
    model = fasthmm.HMM(3, family, random_state=0, n_init=1, n_iter=10, **settings)
    return model, TABLE[columns], others and TABLE[others]


@cache
def fitted(kind):
    model, X, covariates = unfitted(kind)
    with warnings.catch_warnings(action="ignore"):
        return model.fit(X, LENGTHS, covariates=covariates), X, covariates


def rows_of(table, rows):
    return None if table is None else table.iloc[rows]

"""Small models with data, and their log-densities worked out by SciPy."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

import fasthmm
from tests import oracles


def gaussian(start, transmat, means, variances=1.0):
    model = fasthmm.GaussianHMM(len(start), "diag")
    model.startprob_, model.transmat_ = np.array(start, float), transmat
    model.means_ = np.array(means, float).reshape(len(start), -1)
    model.covars_ = np.broadcast_to(variances, model.means_.shape).copy()
    return model


def categorical(start, transmat, emissionprob):
    model = fasthmm.CategoricalHMM(len(start))
    model.startprob_, model.transmat_ = np.array(start, float), transmat
    model.emissionprob_ = np.array(emissionprob, float)
    return model


def poisson(start, transmat, rates):
    model = fasthmm.PoissonHMM(len(start))
    model.startprob_, model.transmat_ = np.array(start, float), transmat
    model.lambdas_ = np.array(rates, float).reshape(len(start), -1)
    return model


def distribution(model):
    """Of a numeric model's columns, for values of shape (T, 1, columns)."""
    if hasattr(model, "lambdas_"):
        return stats.poisson(model.lambdas_)
    return stats.norm(model.means_, np.sqrt(np.diagonal(model.covars_, 0, 1, 2)))


def log_emission(model, X):
    values = np.nan_to_num(X)[:, None]
    if hasattr(model, "emissionprob_"):
        logs = oracles.log(model.emissionprob_.T[values[:, 0, 0].astype(int)])[:, :, None]
    else:
        family = distribution(model)
        logs = family.logpmf(values) if hasattr(model, "lambdas_") else family.logpdf(values)
    return np.where(np.isnan(X)[:, None], 0.0, logs).sum(axis=2)


class Case(NamedTuple):
    model: object
    X: np.ndarray
    lengths: list | None = None

    def enumerate(self, X=None):
        """All paths through one sequence."""
        densities = log_emission(self.model, self.X if X is None else X)
        return oracles.enumerate_paths(self.model.startprob_, self.model.transmat_, densities)

    def sequences(self):
        return [self.X[rows] for rows in oracles.sequence_slices(len(self.X), self.lengths)]

    def all_paths(self):
        """Each possible path through all sequences, with log p(X, path)."""
        parts = [self.enumerate(X) for X in self.sequences()]
        choices = [zip(part.paths.tolist(), part.log_probs, strict=True) for part in parts]
        joined = (zip(*choice, strict=True) for choice in itertools.product(*choices))
        found = {tuple(itertools.chain(*paths)): sum(logs) for paths, logs in joined}
        return {path: log_prob for path, log_prob in found.items() if log_prob > -np.inf}

    def textbook(self):
        model, densities = self.model, log_emission(self.model, self.X)
        return oracles.textbook(model.startprob_, model.transmat_, densities, self.lengths)


def column(*values):
    return np.array(values, float)[:, None]


MIXING = np.array([[0.7, 0.2, 0.1], [0.3, 0.5, 0.2], [0.25, 0.15, 0.6]])
ONWARD = np.array([[0.9, 0.1], [0.0, 1.0]])
RING = sparse.csr_array([[0.6, 0.4, 0.0], [0.0, 0.3, 0.7], [0.8, 0.0, 0.2]])
START = [0.5, 0.3, 0.2]
SYMBOLS = [[0.5, 0.5, 0.0], [0.1, 0.2, 0.7], [0.3, 0.0, 0.7]]
PLANE = np.array([[0.1, 1], [2, np.nan], [np.nan, np.nan], [-1, 0.5], [1.4, 2.2], [0.3, -0.4]])

CASES = {
    "gaps": Case(gaussian(START, MIXING, [[0, 0], [1, 2], [-1, 1]], [1.0, 2.0]), PLANE),
    "sequences": Case(gaussian(START, MIXING, [0, 1, 2]), column(0, 2, 1, 1.5, -1, 3), [2, 1, 3]),
    "symbols": Case(categorical(START, MIXING, SYMBOLS), column(0, 2, np.nan, 1, 2, 2)),
    "sparse": Case(categorical([1, 0, 0], RING, SYMBOLS), column(0, 2, 2, 0, 1, 1), [4, 2]),
    "counts": Case(poisson(START, RING, [1, 4, 9]), column(0, 3, np.nan, 12, 3, 1)),
    # State 0 falls behind by far more than float64 can hold, and then wins.
    "comeback": Case(gaussian([1, 0], ONWARD, [0, 40]), column(0, 40, 40, 40, 0, 0, 0, 20)),
    "outlier": Case(gaussian([1, 0], ONWARD, [0, 3]), column(0, 450, 0, -448, 1, 2)),
    "one row": Case(gaussian(START, MIXING, [0, 1, 2]), column(0.7)),
    "one state": Case(gaussian([1], np.ones((1, 1)), [0]), column(0.7, -1, 2)),
}
NUMERIC = [name for name, case in CASES.items() if not hasattr(case.model, "emissionprob_")]


def long_case(name, n_rows=5000):
    """Enough rows for the engine's lanes and chunk boundaries."""
    rng = np.random.default_rng(0)
    if name == "onward":
        X = rng.normal(size=(n_rows, 1))
        X[n_rows // 10 : n_rows // 3] += 4  # Leads by thousands of nats, and is overtaken.
        X[-n_rows // 10 :] += 4
        return Case(gaussian([1, 0], ONWARD, [0, 4]), X)
    model = categorical(START, RING, SYMBOLS) if name == "symbols" else CASES["gaps"].model
    X = model.sample(n_rows, random_state=rng)[0].astype(float)
    X[rng.random(X.shape) < 0.05] = np.nan
    return Case(model, X)


LONG = ["onward", "symbols", "plane"]

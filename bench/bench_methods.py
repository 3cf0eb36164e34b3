"""Every kind of model and of input through every method, beside a plain Gaussian model.

No other library has most of these, so a cell's "plain calls" is its time over the plain model's.
"""

from functools import cache

import numpy as np
import pytest
from sklearn.base import clone

from bench.timing import Call, best_times
from fasthmm import HMM
from fasthmm.emissions import Autoregressive, Gaussian, Poisson, Regression
from fasthmm.transitions import ContinuousTime, Logit, SemiMarkov

N_STATES, LENGTH = 3, 250
KINDS = {  # The family, and the estimator's other settings.
    "plain": (Gaussian(), {}),
    "tied": (Gaussian(), {"tied": {"covars": True}}),
    "regression": (Regression(Gaussian(), on=[0]), {}),
    "Poisson regression": (Regression(Poisson(), on=[0]), {}),
    "extra zeros": (Poisson(zero_mass=True), {}),
    "Hamilton": (Autoregressive(order=2, form="mean"), {}),
    "logit": (Gaussian(), {"transitions": Logit(on=[0])}),
    "stationary logit": (Gaussian(), {"transitions": Logit(on=[0]), "stationary": True}),
    "continuous time": (Gaussian(), {"transitions": ContinuousTime(time=0)}),
    "semi-Markov": (Gaussian(), {"transitions": SemiMarkov(Poisson())}),
    "groups": (Gaussian(), {}),
    "mask of states": (Gaussian(), {}),
    "transcripts": (Gaussian(), {}),
}
METHODS = {
    "fit": lambda model, X, **data: clone(model).fit(X, **data),
    "score": HMM.score,
    "predict": HMM.predict,
    "predict_proba": HMM.predict_proba,
    "uncertainty": HMM.uncertainty,
    "filter": HMM.filter,
    "one_step_forecasts": HMM.one_step_forecasts,
    "pseudo_residuals": HMM.pseudo_residuals,
    "sample_posterior": HMM.sample_posterior,
    "sample": lambda model, X, **data: model.sample(len(X), **data),
}
CELLS = [
    (kind, method)
    for kind in list(KINDS)[1:]
    for method in list(METHODS)[: {"transcripts": 5, "groups": -1, "mask of states": -1}.get(kind)]
]


@cache
def fitted(kind, n_rows):
    """A model, its observations, and the other arguments of its methods."""
    rng, (family, settings) = np.random.default_rng(0), KINDS[kind]
    n_sequences = n_rows // LENGTH
    visits = rng.integers(1, N_STATES, n_rows).cumsum() % N_STATES
    path = visits.repeat(1 + rng.poisson(12, n_rows))[:n_rows]
    covariates = np.column_stack([rng.normal(size=n_rows), rng.exponential(size=n_rows).cumsum()])
    X = 3 * path + rng.normal(size=n_rows) + 0.5 * covariates[:, 0] * ("regression" in kind)
    if kind in ("Poisson regression", "extra zeros"):
        X = rng.poisson(np.exp(1 + X / 10 + 0.7 * path)) * (
            rng.random(n_rows) > 0.1 * ("zeros" in kind)
        )
    data = {"lengths": np.full(n_sequences, LENGTH)}
    if "regression" in kind or "logit" in kind or kind == "continuous time":
        data["covariates"] = covariates[:, int(kind == "continuous time"), None]
    if kind == "groups":  # The sequences take turns, as in a table that is sorted by date.
        X, data = X.reshape(-1, LENGTH).T.ravel(), {"groups": np.arange(n_rows) % n_sequences}
    if kind == "mask of states":
        data["states"] = np.eye(N_STATES, dtype=bool)[path] | (rng.random((n_rows, 1)) < 0.9)
    if kind == "transcripts":
        paths = path.reshape(-1, LENGTH)
        data["transcripts"] = [own[np.diff(own, prepend=-1) != 0] for own in paths]
    model = HMM(N_STATES, family, random_state=0, **settings)
    return model.fit(X[:, None], **data), X[:, None], data


def call(kind, method, n_rows):
    model, X, data = fitted(kind, n_rows)
    timed = Call(lambda: METHODS[method](model, X, **data))
    timed.run()  # Compiling is not on the clock.
    return timed


@pytest.mark.parametrize(("kind", "method"), CELLS)
@pytest.mark.parametrize("n_rows", [500, 100_000])
def test_methods(record, kind, method, n_rows):
    """Each kind of model or input in each method, against a plain Gaussian model"""
    calls = {name: call(name, method, n_rows) for name in (kind, "plain")}
    own, plain = best_times(calls, rounds=2).values()
    case = f"{method}; {kind}, {n_rows:,} rows"
    record({"case": case, "seconds": {"fasthmm": own}, "plain calls": round(own / plain, 1)})

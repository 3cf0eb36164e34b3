import numpy as np
import pytest

import fasthmm
from bench.timing import Call, best_times

QUERIES = {
    "score_sequences": lambda model, X: model.score_sequences(X),
    "filter": lambda model, X: model.filter(X),
    "stream, one block": lambda model, X: model.stream().update(X),
    "forecast, 10 steps": lambda model, X: model.forecast(X, steps=10),
    "sample_posterior, 10 paths": lambda model, X: model.sample_posterior(X, n_paths=10),
    "decode_nbest, 10 paths": lambda model, X: model.decode_nbest(X, n=10),
    "pseudo_residuals": lambda model, X: model.pseudo_residuals(X),
    "pseudo_residuals, ordinary": lambda model, X: model.pseudo_residuals(X, kind="ordinary"),
}
N_UPDATES = 2000


def make_model(family, n_states):
    rng = np.random.default_rng(0)
    model = getattr(fasthmm, family + "HMM")(n_states, random_state=0)
    model.startprob_ = np.full(n_states, 1 / n_states)
    model.transmat_ = 0.8 * np.eye(n_states) + 0.2 * rng.dirichlet(np.ones(n_states), n_states)
    levels = 1.0 + 2 * np.arange(n_states)[:, None]
    if family == "Categorical":
        model.emissionprob_ = rng.dirichlet(np.ones(27), n_states)
    elif family == "Poisson":
        model.lambdas_ = levels
    else:
        model.means_, model.covars_ = levels, np.ones((n_states, 1))
    return model


@pytest.mark.parametrize(("n_states", "n_rows"), [(3, 300), (8, 200_000)])
@pytest.mark.parametrize("query", QUERIES)
def test_queries(record, query, n_states, n_rows):
    """Queries on a Gaussian model, beside score and predict_proba"""
    model = make_model("Gaussian", n_states)
    X = model.sample(n_rows)[0]
    calls = {
        "fasthmm": Call(lambda: QUERIES[query](model, X)),
        "score": Call(lambda: model.score(X)),
        "predict_proba": Call(lambda: model.predict_proba(X)),
    }
    for call in calls.values():
        call.run()  # Compiling is not on the clock.
    record({"case": f"{query}; {n_states} states, {n_rows:,} rows", "seconds": best_times(calls)})


@pytest.mark.parametrize("n_states", [3, 32])
@pytest.mark.parametrize("family", ["Categorical", "Poisson", "Gaussian"])
def test_stream(record, family, n_states):
    """One update of a stream, beside three NumPy calls on densities that exist already"""
    model = make_model(family, n_states)
    X = model.sample(N_UPDATES)[0]
    values, stream = X[:, 0].tolist(), model.stream()
    np.testing.assert_allclose([stream.update(x) for x in values], model.filter(X), atol=1e-10)
    densities, transmat = np.linspace(0.1, 1, n_states), model.transmat_

    def updates():
        for value in values:
            stream.update(value)

    def three_calls():
        belief = model.startprob_
        for _ in values:
            belief = (belief @ transmat) * densities
            belief /= belief.sum()

    calls = {"fasthmm": updates, "NumPy": three_calls}
    seconds = best_times({name: Call(run, scale=1 / N_UPDATES) for name, run in calls.items()})
    record({"case": f"{family}, {n_states} states", "seconds": seconds})

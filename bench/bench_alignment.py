import numba
import numpy as np
import pytest

import fasthmm
from bench.timing import Call, best_times


@numba.njit(cache=False)
def plain_alignment(X, means, variances, log_start, log_transmat, states):
    """One sequence, as it is usually written: a table of densities, then back-pointers."""
    n_rows, size = len(X), len(states)
    table, constants = np.empty((n_rows, len(means))), np.log(2 * np.pi * variances).sum(axis=1)
    precisions = 1 / variances
    for t in range(n_rows):
        for k in range(len(means)):
            total = constants[k]
            for d in range(X.shape[1]):
                total += (X[t, d] - means[k, d]) ** 2 * precisions[k, d]
            table[t, k] = -0.5 * total
    scores, advanced = np.full(size, -np.inf), np.zeros((n_rows, size), np.bool_)
    scores[0] = log_start[states[0]] + table[0, states[0]]
    for t in range(1, n_rows):
        for n in range(size - 1, -1, -1):
            state = states[n]
            stay = scores[n] + log_transmat[state, state]
            enter = scores[n - 1] + log_transmat[states[n - 1], state] if n else -np.inf
            advanced[t, n] = enter > stay
            scores[n] = max(stay, enter) + table[t, state]
    path, n = np.empty(n_rows, np.int64), size - 1
    for t in range(n_rows - 1, -1, -1):
        path[t] = states[n]
        n -= advanced[t, n]
    return path


@pytest.mark.parametrize(
    ("states", "size", "columns"), [(40, 30, 1), (40, 100, 13), (120, 300, 13)]
)
def test_alignment(record, states, size, columns):
    """Forced alignment of 200 sequences, against a plain Numba loop"""
    rng = np.random.default_rng(0)
    model = fasthmm.GaussianHMM(states)
    means, variances = rng.normal(size=(states, columns)), np.ones((states, columns))
    model.means_, model.covars_ = means, variances
    model.startprob_ = np.full(states, 1 / states)
    model.transmat_ = 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.ones(states), states)
    transcripts = [rng.integers(1, states, size).cumsum() % states for _ in range(200)]
    X = [rng.normal(means[each.repeat(rng.geometric(0.2, size))]) for each in transcripts]
    parameters = means, variances, np.log(model.startprob_), np.log(model.transmat_)

    def plain():
        pairs = zip(X, transcripts, strict=True)
        return np.concatenate([plain_alignment(rows, *parameters, each) for rows, each in pairs])

    def aligned(n_jobs):
        model.n_jobs = n_jobs
        return model.predict(X, transcripts=transcripts)

    path = aligned(None)
    assert np.array_equal(path, plain())
    calls = {"fasthmm": lambda: aligned(None), "fasthmm, one thread": lambda: aligned(1)}
    seconds = best_times({name: Call(call) for name, call in (calls | {"loop": plain}).items()})
    case = f"{states} states, transcripts of {size}, {columns} columns"
    record({"case": case, "steps": len(path), "seconds": seconds})

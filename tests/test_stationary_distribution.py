import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from fasthmm.transitions._stationary import stationary_distribution

LAYOUTS = pytest.mark.parametrize("layout", [np.array, sparse.csr_array])


def in_fractions(matrix):
    """π of an irreducible chain by Gauss-Jordan in exact arithmetic."""
    n = len(matrix)
    rows = [[Fraction(matrix[i, j]) * (i != j) for i in range(n)] + [0] for j in range(n)]
    for i in range(n):
        rows[i][i] = -sum(row[i] for row in rows)
    rows[-1] = [Fraction(1)] * (n + 1)
    for k in range(n):
        rows[k] = [value / rows[k][k] for value in rows[k]]
        for i in set(range(n)) - {k}:
            rows[i] = [a - rows[i][k] * b for a, b in zip(rows[i], rows[k], strict=True)]
    return np.array([float(row[-1]) for row in rows])


def averaged(matrix, start):
    lazy = (matrix + np.eye(len(matrix))) / 2
    for _ in range(60):
        lazy = lazy @ lazy
        lazy /= lazy.sum(axis=1, keepdims=True)
    return start @ lazy


def birth_and_death(up, down):
    moves = sparse.diags_array([down, up], offsets=[-1, 1])
    return (moves + sparse.diags_array(1 - moves.sum(axis=1))).tocsr()


@LAYOUTS
@pytest.mark.parametrize("seed", range(5))
def test_sticky_chains_keep_every_digit(layout, seed):
    matrix = 10 ** np.random.default_rng(seed).uniform(-60, -1, (6, 6)) * (1 - np.eye(6))
    matrix += np.diag(1 - matrix.sum(axis=1))
    assert_allclose(stationary_distribution(layout(matrix)), in_fractions(matrix), rtol=1e-14)


@LAYOUTS
@pytest.mark.parametrize("n_states", [1, 2, 3, 7, 20, 70])
def test_any_pattern_gives_the_long_run_average(layout, n_states):
    rng = np.random.default_rng(n_states)
    for density in [0, 0.2, 0.5, 1, 2, 100] * 3:
        matrix = rng.random((n_states,) * 2) * (rng.random((n_states,) * 2) < density / n_states)
        matrix[np.arange(n_states), rng.integers(n_states, size=n_states)] += 1
        matrix /= matrix.sum(axis=1, keepdims=True)
        start = rng.dirichlet(np.ones(n_states))
        for given in (start, np.eye(n_states)[0], None):
            expected = averaged(matrix, np.full(n_states, 1 / n_states) if given is None else given)
            assert_allclose(stationary_distribution(layout(matrix), given), expected, atol=1e-13)


def test_two_wells_beyond_the_range_of_floats():
    up = np.repeat([0.1, 0.4], 5000)
    shares = stationary_distribution(birth_and_death(up, up[::-1]))
    assert_allclose(shares[:100], 0.375 * 0.25 ** np.arange(100), rtol=1e-11)
    assert_allclose(shares[:-101:-1], shares[:100], rtol=1e-11)


def test_a_gambler_is_ruined_in_proportion():
    up = np.append(0.0, np.full(9999, 0.3))
    matrix = birth_and_death(up, up[::-1])
    shares = stationary_distribution(matrix, np.eye(1, 10_001, 2500)[0])
    assert_allclose(shares[[0, -1]], [0.75, 0.25], rtol=1e-11)


@pytest.mark.parametrize("kind", ["shuffled band", "band with resets", "scattered"])
def test_large_sparse_chains_stay_sparse(kind):
    rng, states = np.random.default_rng(0), np.arange(10_000)
    targets = (states[:, None] + [-1, 0, 1, 2]) % 10_000
    if kind == "band with resets":
        targets[:, 0] = 0
    elif kind == "scattered":
        targets[:, :2] = rng.integers(10_000, size=(10_000, 2))
    names = rng.permutation(10_000)
    values = rng.dirichlet(np.full(4, 5.0), 10_000).ravel()
    matrix = sparse.csr_array((values, (names.repeat(4), names[targets].ravel())))
    stationary_distribution(sparse.csr_array(np.full((2, 2), 0.5)))  # Compiles.
    tracemalloc.start()
    shares = stationary_distribution(matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2e7
    assert shares.sum() == pytest.approx(1, abs=1e-13)
    assert_allclose(shares @ matrix, shares, rtol=1e-12, atol=1e-300)

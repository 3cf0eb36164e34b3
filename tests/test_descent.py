"""The optimiser behind the M-steps that have no closed form."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import rosen, rosen_der
from threadpoolctl import threadpool_limits

from fasthmm.transitions._descent import apply_inverse_hessian, descend


@pytest.mark.parametrize("n_pairs", [1, 3, 7])
def test_the_two_loops_multiply_by_the_matrix_of_bfgs(n_pairs):
    rng, memory, size = np.random.default_rng(0), 3, 5
    steps = rng.normal(size=(n_pairs, size))
    changes, vector = steps * rng.uniform(1, 9, size), rng.normal(size=size)
    matrix = np.eye(size) * (steps[-1] @ changes[-1]) / (changes[-1] @ changes[-1])
    kept = np.empty((2, memory, size))
    for pair in range(n_pairs)[-memory:]:
        kept[:, pair % memory] = step, change = steps[pair], changes[pair]
        left = np.eye(size) - np.outer(step, change) / (step @ change)
        matrix = left @ matrix @ left.T + np.outer(step, step) / (step @ change)
    expected = matrix @ vector
    apply_inverse_hessian(*kept, n_pairs, np.empty((2, memory)), vector)
    assert_allclose(vector, expected, rtol=1e-12)


def test_it_follows_a_curved_valley():
    assert_allclose(descend(lambda x: (rosen(x) - 9, rosen_der(x)), 10, 1e-8), 1, atol=1e-6)


@pytest.mark.parametrize("beyond", [np.inf, np.nan])
def test_it_backs_away_from_where_the_loss_is_undefined(beyond):
    def loss(x):
        return (x[0] * (x[0] - 0.02) if x[0] < 0.05 else beyond), 2 * x - 0.02

    assert_allclose(descend(loss, 1, 1e-10), 0.01)


def test_no_gain_is_none():
    assert descend(lambda x: (x @ x, 2 * x), 3, 1e-8) is None
    assert descend(lambda x: (x @ x, 2 * x + 1), 3, 1e-8) is None  # A slope that misleads.


def test_the_bits_do_not_depend_on_the_threads_of_blas():
    rng, points = np.random.default_rng(0), []
    curvature, pull = rng.uniform(1, 30, 20_000), rng.normal(size=20_000) / 100

    def loss(x):
        return (x * (curvature * x / 2 - pull)).sum(), curvature * x - pull

    for limit in (1, 2):
        with threadpool_limits(limit):
            points.append(descend(loss, len(pull), 1e-9))
    assert_array_equal(*points)
    assert_allclose(points[0], pull / curvature, atol=1e-7)

"""The small kernels against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fasthmm._engine import Window
from fasthmm._engine.threads import keep_going
from fasthmm._engine.workspace import Workspace
from fasthmm._kernels import checks, likelihoods
from fasthmm._kernels.semirings import SCALED, WIDE
from fasthmm._model import discrete
from fasthmm._simd import layout
from fasthmm._simd.elementary import log
from fasthmm._simd.jit import kernel
from fasthmm._simd.vectors import LANES, load, store

EPSILON = np.finfo(float).eps


@kernel
def vector_log(values, out):
    for t in range(len(values)):
        store(out, log(load(values, t)), t)


def test_exp_is_right_to_two_units_in_the_last_place():
    rng = np.random.default_rng(0)
    logs = -np.exp(rng.uniform(-40, np.log(708), (501, 2, LANES)))
    logs[0, 0, :3] = 0, -np.inf, -800
    out = np.empty_like(logs)
    likelihoods.exponentiate(SCALED, logs, likelihoods.NO_SHIFTS, out)
    assert_allclose(out, np.exp(logs), rtol=2 * EPSILON)
    assert out[0, 0, 0] == 1


def test_wide_numbers_reach_far_below_float64():
    logs = -np.exp(np.random.default_rng(0).uniform(0, 12, (100, 1, LANES)))
    out = np.empty((100, 2, LANES))
    likelihoods.exponentiate(WIDE, logs, likelihoods.NO_SHIFTS, out)
    assert_allclose(np.log(out[:, 0]) + out[:, 1] * np.log(2), logs[:, 0], rtol=4 * EPSILON)


def test_log_is_right_to_two_units_in_the_last_place():
    rng = np.random.default_rng(0)
    values = np.exp(rng.uniform(-744, 709, (1000, LANES)))
    values[500:] = 1 + rng.normal(size=(500, LANES)) * 10 ** rng.uniform(-15, -1, (500, LANES))
    values[0, :4] = 0, 1, 5e-324, np.nan
    out = np.empty_like(values)
    vector_log(values, out)
    with np.errstate(divide="ignore"):
        assert_allclose(out, np.log(values), rtol=2 * EPSILON)


def test_kernels_leave_the_floating_point_mode_alone():
    likelihoods.exponentiate(SCALED, logs := np.zeros((1, 1, LANES)), likelihoods.NO_SHIFTS, logs)
    assert np.float64(1e-300) * 1e-20 > 0


@pytest.mark.parametrize("shape", [(1, 1), (4, 3), (5, 7), (2, 40), (16, 16), (17, 19), (25, 43)])
def test_outer_products(shape):
    rng = np.random.default_rng(0)
    left, right = (rng.random((140, width, LANES)) for width in shape)
    window = Window(np.array([0, 1]), np.zeros(LANES + 1, int), 131, 4, 5, Workspace(), keep_going)
    window.add_outer_products(left, right, out := np.ones(shape))
    assert_allclose(out, 1 + np.einsum("til,tjl->ij", left[4:135], right[4:135]), rtol=1e-13)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32, np.float64])
@pytest.mark.parametrize("width", [1, 9])
@pytest.mark.parametrize("order", ["C", "F", "strided"])
@pytest.mark.parametrize("n_own", [5, 301])
def test_gather_and_scatter(dtype, width, order, n_own):
    def arranged(values):
        return values.repeat(2, axis=1)[:, ::2] if order == "strided" else values.copy(order)

    shape = (n_own * LANES - 2, width)
    table = arranged(np.random.default_rng(0).integers(100, size=shape).astype(dtype))
    cuts = np.minimum(np.arange(LANES + 1) * n_own, len(table))
    for shift, n_steps in [(0, 2), (-2, n_own + 4), (-9, 3), (n_own, 3), (0, n_own)]:
        rows = np.arange(n_steps)[:, None] + shift + cuts[:-1]
        rows[(rows < 0) | (rows >= len(table))] = 0
        layout.gather(table, cuts, shift, lanes := np.empty((n_steps, width, LANES)))
        assert_array_equal(lanes, table[rows].transpose(0, 2, 1))
    layout.scatter(lanes, cuts, back := arranged(np.zeros_like(table)))
    assert_array_equal(back, table)


@pytest.mark.parametrize("size", [1, LANES, 3 * LANES + 1])
def test_ranges(size):
    values = np.random.default_rng(size).normal(size=size) * 100
    whole = values.astype(np.int16)
    assert checks.integer_range(whole) == (False, whole.min(), whole.max())
    assert checks.float_range(values) == (False, values.min(), values.max())
    assert checks.float_range(np.append(np.nan, values)) == (True, values.min(), values.max())


def test_dirichlet_modes():
    old = np.array([[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0.1, 0.1, 0.8]])
    counts = np.array([[3.0, 1, 9], [0, 0, 0], [0.1, 0.3, 0]])
    assert_allclose(
        discrete.estimate(old, counts, np.ones(1)), [[0.75, 0.25, 0], old[1], [0.25, 0.75, 0]]
    )
    assert_allclose(
        discrete.estimate(old, counts, np.full(9, 2.0))[:2], [[4 / 6, 2 / 6, 0], [1 / 3] * 3]
    )
    assert_allclose(discrete.estimate(old, counts, np.full(1, 0.5))[2], [0.25, 0.75, 0])


def test_draws_invert_the_distribution_function():
    probabilities = np.array([[0, 0.2, 0, 0.8, 0], [0.1, 0.2, 0.3, 0.3, 0.1]])
    rows = np.arange(2000) % 2
    uniforms = np.random.default_rng(1).random(2000)
    expected = (probabilities.cumsum(axis=1)[rows] <= uniforms[:, None]).sum(axis=1)
    assert_array_equal(discrete.draw(probabilities, rows, np.random.default_rng(1)), expected)

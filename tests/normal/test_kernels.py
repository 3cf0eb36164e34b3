"""Each kernel of the normal families against a plain twin."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from fasthmm.emissions import Autoregressive, Gaussian, GaussianMixture, LogNormal, StudentT
from fasthmm.emissions._normal import floors
from fasthmm.emissions._normal.matrices import diagonalise, whiten
from fasthmm.emissions._normal.moments import Moments
from fasthmm.emissions._student.m_step import best_tails
from tests.normal.helpers import (
    KINDS,
    as_matrices,
    log_densities,
    marginal,
    matrices,
    preset,
    random_covars,
    with_gaps,
)

SIZES = pytest.mark.parametrize("size", [1, 2, 5, 8])
GAPS = pytest.mark.parametrize("share", [0, 0.3])


def sums_of(model, X):
    checked = model._model()
    return model._observe(checked, X, None).expect(checked).emission


@SIZES
@GAPS
@pytest.mark.parametrize("kind", KINDS)
def test_normal_and_lognormal_densities(kind, share, size):
    rng = np.random.default_rng(size)
    means, covars = rng.normal(size=(3, size)), random_covars(rng, kind, (3,), size)
    X, full = (
        with_gaps(rng.normal(size=(20, size)), rng, share),
        as_matrices(covars, kind, (3,), size),
    )
    expected = np.array([[marginal(x, means[k], full[k]) for k in range(3)] for x in X])
    assert_allclose(log_densities(Gaussian(means, covars, kind), X, 3), expected, atol=1e-11)
    found = log_densities(LogNormal(means, covars, kind), np.exp(X), 3)
    assert_allclose(found, expected - np.nansum(X, axis=1, keepdims=True), atol=1e-11)


@GAPS
@pytest.mark.parametrize("kind", KINDS)
def test_mixture_densities(kind, share):
    rng = np.random.default_rng(0)
    weights, means = np.array([[0.2, 0.5, 0.3], [0, 0.4, 0.6]]), rng.normal(size=(2, 3, 2))
    covars, X = random_covars(rng, kind, (2, 3), 2), with_gaps(rng.normal(size=(20, 2)), rng, share)
    X[0] = 300
    full = as_matrices(covars, kind, (2, 3), 2)
    logs = [[[marginal(x, means[k, m], full[k, m]) for m in range(3)] for k in range(2)] for x in X]
    found = log_densities(GaussianMixture(weights, means, covars, covariance_type=kind), X)
    assert_allclose(found, special.logsumexp(logs, axis=2, b=weights), atol=1e-11, rtol=1e-12)


@SIZES
@GAPS
@pytest.mark.parametrize("kind", ["diag", "full"])
def test_student_densities(kind, share, size):
    rng, nus = np.random.default_rng(size), np.array([0.7, 25])
    centres, scales = rng.normal(size=(2, size)), random_covars(rng, kind, (2,), size)
    X, full = (
        with_gaps(rng.standard_cauchy((20, size)), rng, share),
        as_matrices(scales, kind, (2,), size),
    )
    expected = [[marginal(x, centres[k], full[k], nus[k]) for k in range(2)] for x in X]
    assert_allclose(log_densities(StudentT(centres, scales, nus, kind), X), expected, atol=1e-10)


def test_a_t_with_endless_dofs_is_normal():
    X, means, covars = np.linspace(-5, 5, 9)[:, None], [[0.0], [1.0]], [[1.0], [2.0]]
    found = log_densities(StudentT(means, covars, [1e14, 1e30]), X)
    assert_allclose(found, log_densities(Gaussian(means, covars), X), atol=1e-10, rtol=0)


@pytest.mark.parametrize("kind", ["diag", "full"])
def test_overflow_is_density_zero_and_never_nan(kind):
    rng = np.random.default_rng(0)
    means, covars = np.zeros((2, 2)), 1e-10 * random_covars(rng, kind, (2,), 2)
    for family in (
        Gaussian(means, covars, kind),
        StudentT(means, covars, [3, 4], kind),
        GaussianMixture(np.ones((2, 1)), means[:, None], covars[:, None], covariance_type=kind),
        Autoregressive(1, means, np.ones((2, 1, 2, 2)), covars, kind),
    ):
        assert preset(family).score([[1e308, -1e308], [-1e308, 1e308]]) == -np.inf


@SIZES
@pytest.mark.parametrize("kind", ["diag", "full"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_moments(kind, size, offset):
    rng = np.random.default_rng(size)
    X = rng.normal(size=(30_000, size)) + offset
    # Far from the data, so that the centres are a poor guess, and wide, so that both states count.
    covars = random_covars(rng, kind, (1,), size).repeat(2, 0) * (1 + offset**2)
    model = preset(Gaussian(rng.normal(size=(2, size)), covars, kind))
    moments, weights = sums_of(model, X)["moments"], model.predict_proba(X)
    for k in range(2):
        count = weights[:, k].sum()
        scatter = count * np.atleast_2d(np.cov((X - offset).T, aweights=weights[:, k], ddof=0))
        assert_allclose(moments.count[k], count, rtol=1e-10)
        assert_allclose(
            moments.mean[k] - offset,
            weights[:, k] @ (X - offset) / count,
            atol=1e-12 + offset * 1e-15,
        )
        expected = scatter if kind == "full" else scatter.diagonal()[:, None]
        assert_allclose(moments.scatter[k], expected, atol=count * (1e-12 + offset * 1e-16), rtol=0)


def test_moments_add_up_and_scale():
    rng = np.random.default_rng(0)
    rows, weights = rng.normal(size=(2, 50, 3)), rng.random((50, 2))
    total = Moments.of_rows(rows[:, :20], weights[:20])
    total *= 0.5
    total += Moments.of_rows(rows[:, 20:], weights[20:])
    weights[:20] *= 0.5
    for k in range(2):
        assert_allclose(total.mean[k], np.average(rows[k], 0, weights[:, k]))
        assert_allclose(
            total.scatter_about(np.zeros((2, 3)))[k], rows[k].T * weights[:, k] @ rows[k]
        )


def test_whiteners():
    covars = matrices(np.random.default_rng(0), 3, 37)
    assert_allclose(whiten(covars), np.linalg.inv(np.linalg.cholesky(covars)), atol=1e-12)
    covars[1, 0, 1] += 0.1
    with pytest.raises(ValueError, match=r"covars_\[1\] must be symmetric"):
        whiten(covars)


@pytest.mark.parametrize("size", [1, 2, 3, 9, 40])
def test_eigenvectors(size):
    rng = np.random.default_rng(size)
    roots = rng.normal(size=(size, size // 2))
    graded = matrices(rng, size) * np.outer(*[np.logspace(0, 4, size)] * 2)
    for matrix in matrices(rng, size), roots @ roots.T, graded, np.eye(size), np.ones((size, size)):
        axes, work = np.empty((size, size)), np.empty((4, size))
        diagonalise(matrix.copy(), axes, work)
        assert_allclose(axes @ axes.T, np.eye(size), atol=1e-13)
        assert_allclose(axes.T * work[0] @ axes, matrix, atol=1e-13 * matrix.max(), rtol=0)


@pytest.mark.parametrize(("size", "share"), [(4, 0.4), (21, 0.1), (21, 0.5), (21, 0.9)])
def test_moments_with_gaps(size, share):
    rng = np.random.default_rng(0)
    X = with_gaps(rng.normal(size=(60, size)), rng, share)
    means, covars = 0.1 * rng.normal(size=(2, size)), matrices(rng, 2, size)
    model = preset(Gaussian(means, covars, "full"))
    found, weights = sums_of(model, X)["moments"], model.predict_proba(X)
    weights[np.isnan(X).all(axis=1)] = 0
    for k, matrix in enumerate(covars):
        first, second = np.zeros(size), np.zeros((size, size))
        for weight, row in zip(weights[:, k], X, strict=True):
            seen = ~np.isnan(row)
            gain = matrix[:, seen] @ np.linalg.inv(matrix[np.ix_(seen, seen)])
            offset = gain @ (row - means[k])[seen]
            first += weight * offset
            second += weight * (np.outer(offset, offset) + matrix - gain @ matrix[seen])
        assert_allclose(found.count[k] * (found.mean[k] - means[k]), first, atol=1e-11)
        assert_allclose(found.scatter_about(means)[k], second, atol=1e-11)


@pytest.mark.parametrize("unexplained", [1e-3, 1e-8, 1e-12])
@pytest.mark.parametrize("missing", [[0], [1], [0, 1], [0, 1, 4], [1, 6]])
def test_gaps_among_nearly_collinear_columns_cost_no_digits(unexplained, missing):
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(8, 20)) / 4
    roots[1] = roots[0] + np.sqrt(unexplained) * roots[1]
    matrix, X = roots @ roots.T, rng.normal(size=(5, 20)) @ roots.T
    X[:, missing] = np.nan
    found = log_densities(Gaussian(np.zeros((1, 8)), matrix[None], "full"), X, 1)
    assert_allclose(found[:, 0], [marginal(x, np.zeros(8), matrix) for x in X], atol=1e-10, rtol=0)


def test_resolution():
    values = np.random.default_rng(0).normal(size=(400, 2)).round(2)
    values[::7, 1] = np.nan
    distinct = [np.unique(column[column == column]) for column in values.T]
    assert_allclose(floors.resolution(values), [(x[8:] - x[:-8]).min() / 800 for x in distinct])


def test_floor_of_matrices_clips_eigenvalues():
    axes = stats.ortho_group.rvs(3, random_state=0)
    found = floors.floor_matrices((axes * [0, 0.05, 2] @ axes.T)[None], np.full((1, 3), 0.1))[0]
    assert_allclose(found, axes * [0.1, 0.1, 2] @ axes.T, atol=1e-12)
    assert_array_equal(found, found.T)


@GAPS
@pytest.mark.parametrize(
    ("true", "guess"), [(1, 3), (3, 30), (20, 6), (1e9, 50), (5, 1e12), (1e9, 3000)]
)
def test_the_gain_of_a_tail_step_is_a_close_lower_bound(true, guess, share):
    rng, one = np.random.default_rng(0), {"start": [1.0], "transmat": [[1.0]]}
    X = StudentT(np.zeros((1, 3)), np.ones((1, 3)), np.array([true])).sample(
        np.zeros(3000, int), rng
    )
    X, old = (
        with_gaps(X, rng, share),
        StudentT(np.zeros((1, 3)), np.ones((1, 3)), np.array([guess * 1.0])),
    )
    tails = sums_of(preset(old, **one), X)["tails"]
    nus, factors, gain = best_tails(tails, old.dispersions, old.dofs, True, np.array([True]))
    new = old.replace(dofs=nus, dispersions=old.dispersions * factors)
    real = preset(new, **one).score(X) - preset(old, **one).score(X)
    assert 0 < 0.8 * real < gain[0] < real + 1e-6

"""Pseudo-residuals: where each value lies in its predictive distribution, on a normal scale."""

import math
from collections.abc import Iterator

import numpy as np

from fasthmm.data.dataset import row_slices
from fasthmm.emissions.gaussian import Gaussian
from fasthmm.inference import _Arguments
from fasthmm.kernels.jit import Array, kernel
from fasthmm.queries.course import Course, log_predictions

KINDS = ("forecast", "ordinary")
_LEAST, _MOST = np.finfo(float).tiny, 1 - 2.0**-53
_FAR = 4.5  # Beyond this many deviations, a probability near 1 has lost too many digits.


def pseudo_residuals(course: Course, kind: str) -> Array:
    data = course.observed.data
    residuals = np.empty(data.values.shape)
    course.model.emission.cdf(np.zeros((1, data.n_columns)))  # Refuses before any work is done.
    tables = _given_earlier(course) if kind == "forecast" else _given_others(course)
    for first, table in tables:
        for rows in row_slices(len(table), table.shape[1] * data.n_columns):
            begin, log_weights = first + rows.start, table[rows]
            residuals[begin:][: len(log_weights)] = _residuals(course, begin, log_weights)
    return residuals


def _given_earlier(course: Course) -> Iterator[tuple[int, Array]]:
    """First rows, and from each a table of log p(state | the earlier rows)."""
    carried = None
    for part in course.parts():
        table = course.log_predictions(part, carried)
        carried = course.log_filtered_at(part.end - 1, table[-1]) if part.pauses else None
        yield part.begin + part.resumes, table[int(part.resumes) :]


def _given_others(course: Course) -> Iterator[tuple[int, Array]]:
    """First rows, and from each a table of log p(state | all other rows), up to a constant."""
    model, covariates = course.model, course.observed.covariates
    parts = course.parts(0 if covariates is None else model.n_states**2)
    carries = course.carries(parts, course.log_filtered)
    shared = np.empty(0)  # log β at the row that a part shares with the next.
    for part, carried in zip(parts[::-1], carries[::-1], strict=True):
        table = course.log_predictions(part, carried)
        densities = course.log_densities(part.begin, part.end)
        if part.pauses:
            densities[-1] = course.log_filtered_at(part.end - 1, shared)
        rows = None if covariates is None else covariates[part.begin : part.end]
        arrays = (course.whole.start, model.transitions.matrices(rows), densities)
        arguments = _Arguments(*arrays, course.bounds(part), course.whole.n_jobs)
        log_beta = log_predictions(arguments.time_reversed().problem())[0][::-1]
        if part.pauses:
            log_beta[-1] = shared
        shared = log_beta[0].copy()
        table += log_beta
        yield part.begin + part.resumes, table[int(part.resumes) :]


def _residuals(course: Course, begin: int, log_weights: Array) -> Array:
    from scipy.special import ndtri

    emission, data = course.model.emission, course.observed.data
    values = data.values[begin : begin + len(log_weights)].astype(np.float64)
    is_missing = np.isnan(values)
    values[is_missing] = 0.0
    with np.errstate(over="ignore"):
        by_state = emission.cdf(values)
        # The middle of the jump, wherever a value has a probability of its own.
        if np.any(emission.discrete):
            by_state = 0.5 * (by_state + emission.cdf(np.nextafter(values, -np.inf)))
    _normalise(log_weights, weights := np.empty(log_weights.shape))
    residuals = ndtri(np.einsum("nk,nkd->nd", weights, by_state).clip(_LEAST, _MOST))
    residuals[is_missing] = np.nan
    if isinstance(emission, Gaussian):
        rows, columns = np.nonzero(abs(residuals) > _FAR)
        if len(rows):
            means, variances = emission.means.T[columns], emission.variances().T[columns]
            with np.errstate(over="ignore"):
                scores = (values[rows, columns, None] - means) / np.sqrt(variances)
            signs = np.sign(residuals[rows, columns])
            residuals[rows, columns] = signs * _normal_tail(
                signs[:, None] * scores, log_weights[rows]
            )
    return residuals


def _normal_tail(scores: Array, log_weights: Array) -> Array:
    """The z whose upper tail is the mixture of those of `scores`, worked out in logs."""
    from scipy.special import log_ndtr, log_softmax, logsumexp, ndtri_exp

    log_tails = log_ndtr(-scores.clip(-1e150, 1e150))
    return -ndtri_exp(logsumexp(log_softmax(log_weights, axis=1) + log_tails, axis=1))


@kernel
def _normalise(log_weights: Array, weights: Array) -> None:
    for t in range(len(weights)):
        largest, total = -math.inf, 0.0
        for k in range(weights.shape[1]):
            largest = max(largest, log_weights[t, k])
        for k in range(weights.shape[1]):
            weights[t, k] = math.exp(log_weights[t, k] - largest)
            total += weights[t, k]
        for k in range(weights.shape[1]):
            weights[t, k] /= total

"""Pseudo-residuals: where each value lies in its predictive distribution, on a normal scale."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from fasthmm._data import Dataset
from fasthmm._data.dataset import row_slices
from fasthmm._engine import score, stays
from fasthmm._engine.threads import Poll, run_tasks
from fasthmm._inference import semi_markov
from fasthmm._inference.arrays import Arguments
from fasthmm._inference.filtering import ChunkedFilter, bounds_within, log_predictions
from fasthmm._model.emission import Emission
from fasthmm._simd.jit import kernel
from fasthmm._typing import Array

KINDS = ("forecast", "ordinary")

_LEAST, _MOST = np.finfo(float).tiny, 1 - 2.0**-53
_FAR = 4.5  # Beyond this many deviations, a probability near 1 has lost too many digits.


def pseudo_residuals(chunked: ChunkedFilter, kind: str) -> Array:
    """Φ⁻¹(F(xₜ)) as `(T, columns)`, with F given the earlier rows or all other rows."""
    data, n_lags = chunked.observed.data, chunked.model.emission.n_lags
    numeric = [
        (family, data.select_columns(own), own)
        for family, own, _ in chunked.model.emission.column_groups(data)
        if family.symbol_probabilities() is None
    ]
    if not numeric:
        raise ValueError("symbols have no distribution function, and so no pseudo-residuals")
    if n_lags and kind == "ordinary":
        raise ValueError(
            "autoregressive emissions have only kind='forecast', since later rows depend on a "
            "value itself and not just on its state"
        )
    residuals = np.full(data.values.shape, np.nan)

    def fill(first: int, table: Array, slices: list[slice], index: int, _: Poll) -> None:
        begin, log_weights = first + slices[index].start, table[slices[index]]
        end = begin + len(log_weights)
        for family, columns, own in numeric:
            piece = _piece(columns, max(begin - family.n_lags, 0), end)
            residuals[begin:end, own] = normal_scores(family, piece, log_weights)

    for first, table in state_tables(chunked, kind):
        slices = list(row_slices(len(table), table.shape[1] * data.n_columns))
        run_tasks(partial(fill, first, table, slices), len(slices), chunked.whole.n_jobs)
    residuals[data.bounds[:-1, None] + np.arange(n_lags)] = np.nan
    return residuals


def state_tables(chunked: ChunkedFilter, kind: str) -> Iterator[tuple[int, Array]]:
    """First rows, and from each a table of log p(state | the earlier rows, or all others)."""
    if chunked.model.transitions.has_durations:
        return _of_stays(chunked, kind)
    return _given_earlier(chunked) if kind == "forecast" else _given_others(chunked)


def _piece(data: Dataset, begin: int, end: int) -> Dataset:
    if end - begin == data.n_rows:
        return data
    bounds = bounds_within(data.bounds, begin, end)
    covariates = data.covariates and data.covariates[begin:end]
    return Dataset(data.values[begin:end], bounds, data.schema, covariates=covariates)


def _given_earlier(chunked: ChunkedFilter) -> Iterator[tuple[int, Array]]:
    """First rows, and from each a table of log p(state | the earlier rows)."""
    carried = None
    for chunk in chunked.chunks():
        table = chunked.log_predictions(chunk, carried)
        carried = chunked.log_filtered_at(chunk.end - 1, table[-1]) if chunk.pauses else None
        yield chunk.begin + chunk.resumes, table[int(chunk.resumes) :]


def _given_others(chunked: ChunkedFilter) -> Iterator[tuple[int, Array]]:
    """First rows, and from each a table of log p(state | all other rows), up to a constant."""
    model, covariates = chunked.model, chunked.observed.transition_inputs
    chunks = chunked.chunks(0 if covariates is None else model.n_states**2)
    carries = chunked.carries(chunks, chunked.log_filtered)
    shared = np.empty(0)  # log β at the row that a chunk shares with the next.
    for chunk, carried in zip(chunks[::-1], carries[::-1], strict=True):
        table = chunked.log_predictions(chunk, carried)
        densities = chunked.log_densities(chunk.begin, chunk.end)
        if chunk.pauses:
            densities[-1] = chunked.log_filtered_at(chunk.end - 1, shared)
        rows = None if covariates is None else covariates[chunk.begin : chunk.end]
        arrays = (chunked.whole.start, model.transitions.matrices(rows), densities)
        arguments = Arguments(*arrays, chunked.bounds(chunk), chunked.whole.n_jobs)
        log_beta = log_predictions(arguments.time_reversed().problem())[0][::-1]
        if chunk.pauses:
            log_beta[-1] = shared
        shared = log_beta[0].copy()
        table += log_beta
        yield chunk.begin + chunk.resumes, table[int(chunk.resumes) :]


def _of_stays(chunked: ChunkedFilter, kind: str) -> Iterator[tuple[int, Array]]:
    """Like `_given_earlier` or `_given_others`, for a semi-Markov model."""
    from scipy.special import logsumexp

    chunked.observed.possible(chunked.whole, score(chunked.whole))
    if kind == "forecast":
        yield from stays.log_predictions(chunked.whole)
        return
    aged = semi_markov.for_all_but_one_row(chunked)
    for first, table in _given_others(aged):
        yield first, logsumexp(table.reshape(len(table), aged.n_visible, -1), axis=2)


def normal_scores(family: Emission, data: Dataset, log_weights: Array) -> Array:
    """Φ⁻¹(Σₖ wₖ Fₖ(x)) for the last rows of `data`, one for each row of weights.

    Earlier rows serve as lags.
    """
    from scipy.special import ndtri

    n_before = data.n_rows - len(log_weights)
    normalise(log_weights, weights := np.empty(log_weights.shape))
    with np.errstate(all="ignore"):
        by_state = family.row_cdf(data, weights)[n_before:]
    scores = ndtri(np.einsum("nk,nkd->nd", weights, by_state).clip(_LEAST, _MOST))
    if data.has_missing:
        scores[np.isnan(data.values[n_before:])] = np.nan
    if (is_far := abs(scores) > _FAR).any():
        rows = np.flatnonzero(is_far.any(axis=1))
        with np.errstate(over="ignore"):
            by_row = family.at(data.covariates and data.covariates[rows + n_before])
            z_scores = by_row.z_scores(data.values, rows + n_before)
        if z_scores is not None:
            far = _far_scores(z_scores, np.sign(scores[rows]), log_weights[rows])
            scores[rows] = np.where(is_far[rows], far, scores[rows])
    return scores


def _far_scores(z_scores: Array, signs: Array, log_weights: Array) -> Array:
    """From the mixture's tail on the side of `signs`, worked out in logs."""
    from scipy.special import log_ndtr, log_softmax, logsumexp, ndtri_exp

    log_tails = log_ndtr(-(signs[:, None] * z_scores).clip(-1e150, 1e150))
    log_tail = logsumexp(log_softmax(log_weights, axis=1)[:, :, None] + log_tails, axis=1)
    return -signs * ndtri_exp(log_tail)


@kernel
def normalise(log_weights: Array, weights: Array) -> None:
    for t in range(len(weights)):
        largest, total = -math.inf, 0.0
        for k in range(weights.shape[1]):
            largest = max(largest, log_weights[t, k])
        for k in range(weights.shape[1]):
            weights[t, k] = math.exp(log_weights[t, k] - largest)
            total += weights[t, k]
        for k in range(weights.shape[1]):
            weights[t, k] /= total

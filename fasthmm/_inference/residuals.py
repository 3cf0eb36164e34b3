"""Pseudo-residuals: where each value lies in its predictive distribution, on a normal scale."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from fasthmm._data import Dataset
from fasthmm._data.dataset import row_slices
from fasthmm._engine.threads import Poll, run_tasks
from fasthmm._inference.arrays import Arguments
from fasthmm._inference.columns import families
from fasthmm._inference.course import Course, bounds_within, log_predictions
from fasthmm._inference.ranks import normal_scores
from fasthmm._typing import Array
from fasthmm.emissions.categorical import Categorical

KINDS = ("forecast", "ordinary")


def pseudo_residuals(course: Course, kind: str) -> Array:
    data, n_lags = course.observed.data, course.observed.n_lags
    numeric = [
        (family, data.select_columns(own), own)
        for family, own in families(course.model.emission, data)
        if not isinstance(family, Categorical)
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

    for first, table in _given_earlier(course) if kind == "forecast" else _given_others(course):
        slices = list(row_slices(len(table), table.shape[1] * data.n_columns))
        run_tasks(partial(fill, first, table, slices), len(slices), course.whole.n_jobs)
    residuals[data.bounds[:-1, None] + np.arange(n_lags)] = np.nan
    return residuals


def _piece(data: Dataset, begin: int, end: int) -> Dataset:
    if end - begin == data.n_rows:
        return data
    return Dataset(data.values[begin:end], bounds_within(data.bounds, begin, end), data.schema)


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
        arguments = Arguments(*arrays, course.bounds(part), course.whole.n_jobs)
        log_beta = log_predictions(arguments.time_reversed().problem())[0][::-1]
        if part.pauses:
            log_beta[-1] = shared
        shared = log_beta[0].copy()
        table += log_beta
        yield part.begin + part.resumes, table[int(part.resumes) :]

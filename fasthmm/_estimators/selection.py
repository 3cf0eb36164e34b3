"""Choose the number of states."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from fasthmm import _engine as engine
from fasthmm._data import checks
from fasthmm._estimators.attributes import refuse_bag
from fasthmm._fit.fit import Fit
from fasthmm._fit.search.starts import Starts, hedged
from fasthmm._model.observations import Observations
from fasthmm._typing import Array

_CRITERIA = ("bic", "aic", "heldout")
_LEAST_SEQUENCES = 2  # For each fold, if folds are to be made of whole sequences.
_STRETCHES = 4  # That each fold gets of a sequence otherwise, so that it sees every regime.
_POOLED_ROWS = 8192
_LEAST_ROWS = 2  # Of a stretch, besides those that are conditioned on.


class Selection(NamedTuple):
    """The chosen model, fitted to all the data, and one row of `table` for each candidate."""

    model: Any
    table: dict[str, Array]
    criterion: str


def select_n_components(
    model: Any,
    X: Any,
    lengths: Any = None,
    *,
    candidates: Iterable[int],
    criterion: str = "bic",
    n_folds: int = 3,
    covariates: Any = None,
) -> Selection:
    """Fit a clone of `model` with each number of states in `candidates`, and pick the best.

    "bic" and "aic" take the lowest value. "heldout" takes the highest log-likelihood of data that
    a fit has not seen, summed over `n_folds` folds. A tie goes to the fewest states.
    """
    if criterion not in _CRITERIA:
        raise ValueError(f"criterion must be 'bic', 'aic' or 'heldout', but is {criterion!r}")
    refuse_bag(X)
    sizes = _read_candidates(candidates)
    n_folds = checks.read_count(n_folds, "n_folds", 2)
    rows, best, least = [], None, np.inf
    for size in sizes:
        fitted = clone(model).set_params(n_components=size).fit(X, lengths, covariates=covariates)
        row = {
            "n_components": size,
            "log_likelihood": fitted.score(X, lengths, covariates=covariates),
            "n_parameters": fitted.n_parameters(),
            "aic": fitted.aic(X, lengths, covariates=covariates),
            "bic": fitted.bic(X, lengths, covariates=covariates),
        }
        if criterion == "heldout":
            row["heldout"] = _cross_validated(clone(fitted), X, lengths, covariates, n_folds)
        loss = -row["heldout"] if criterion == "heldout" else row[criterion]
        if best is None or loss < least:
            best, least = fitted, loss
        rows.append(row)
    table = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return Selection(best, table, criterion)


def _read_candidates(candidates: Any) -> list[int]:
    if not isinstance(candidates, Iterable):
        raise ValueError(f"candidates must be numbers of states, such as [2, 3]: {candidates!r}")
    sizes = {checks.read_count(size, f"candidates[{i}]") for i, size in enumerate(candidates)}
    if not sizes:
        raise ValueError("candidates is empty")
    return sorted(sizes)


def _cross_validated(estimator: Any, X: Any, lengths: Any, covariates: Any, n_folds: int) -> float:
    """The log-likelihood of each fold under a fit to the others, in all."""
    # Adapted to all the data, so that every fold has the same symbols and variance floor.
    whole, observed = estimator._prepare(X, lengths, covariates)
    if not isinstance(whole, Fit):
        raise ValueError("criterion='heldout' does not suit a model that overrides hooks")
    starts, stops = _stretches(observed, n_folds)
    folds, total = np.arange(len(starts)) % n_folds, 0.0
    for fold in range(n_folds):
        training, held = (
            observed.take_ranges(starts[chosen], stops[chosen])
            for chosen in (folds != fold, folds == fold)
        )
        whole.monitor._reset()
        model = replace(whole, source=training).run()
        # One event that the other folds lack must not make every candidate's score -inf.
        rng = checks.read_random_state(whole.random_state)
        neutral = Starts(whole.template, training.sample(_POOLED_ROWS, rng), rng).neutral
        estimator._keep(whole, hedged(model, neutral, whole.free, training.n_rows), observed)
        total += held.total(held.by_sequence(engine.score(held.problem(estimator._model()))))
    return total


def _stretches(observed: Observations, n_folds: int) -> tuple[Array, Array]:
    """Where the parts that are dealt to the folds begin and end: whole sequences, if many."""
    bounds, lengths = observed.data.bounds, observed.data.lengths
    counts = np.ones(len(lengths), np.int64)
    if len(lengths) < _LEAST_SEQUENCES * n_folds:
        counts = (lengths // (observed.n_lags + _LEAST_ROWS)).clip(1, _STRETCHES * n_folds)
    if counts.sum() < n_folds:
        raise ValueError(f"X has {observed.n_rows} rows, which is too few for n_folds={n_folds}")
    sequences = np.arange(len(lengths)).repeat(counts)
    ranks = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    starts = bounds[sequences] + ranks * lengths[sequences] // counts[sequences]
    return starts, np.append(starts[1:], observed.n_rows)
